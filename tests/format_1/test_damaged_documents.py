"""A stored document that has lost any one key gives a result or one line, and never a traceback."""

import copy
import json
import shutil

import pytest

from recam.core.errors import UsageError
from recam.outputs import trained
from recam.report.training import print_ensemble, print_training
from tests.helpers import recam
from tests.stand_in import rows

QUESTION = ["--passage", "Rain.", "--question", "A @placeholder.", "--option", "red", "--option", "blue"]

pytestmark = pytest.mark.slow


def each_without_a_key(path):
    """Rewrite a JSON file without each of its keys in turn, and yield after each write."""

    def places(value, above):
        if isinstance(value, dict):
            for key, child in value.items():
                yield [*above, key]
                yield from places(child, [*above, key])
        elif isinstance(value, list) and value:
            yield from places(value[0], [*above, 0])

    whole = json.loads(path.read_text())
    for *above, key in places(whole, []):
        part = damaged = copy.deepcopy(whole)
        for step in above:
            part = part[step]
        del part[key]
        path.write_text(json.dumps(damaged))
        yield


def assert_no_traceback(*arguments):
    finished = recam(*arguments)
    assert finished.code == 0 or (finished.code == 2 and "Error: " in finished.err)
    return finished.code


@pytest.mark.parametrize("name", ["run.json", "metrics.json", "history/*.json"])
def test_of_results(unpacked, tmp_path, name):
    results = shutil.copytree(unpacked / "results/flags", tmp_path / "results")
    codes = {
        assert_no_traceback(command, results)
        for _ in each_without_a_key(next(results.glob(name)))
        for command in ("report", "evaluate")
    }
    assert (2 in codes) == (name != "history/*.json")  # nothing depends on a record


@pytest.mark.parametrize("name", ["cascade", "best"])
def test_of_a_trained_system(unpacked, tmp_path, name):
    system, refusals = shutil.copytree(unpacked / "trained" / name, tmp_path / name), 0
    for _ in each_without_a_key(system / "system.json"):
        try:
            trained.open_system(str(system))
            (print_ensemble if name == "best" else print_training)(trained.read_if_same_settings(str(system), {}))
        except UsageError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize("name", ["system.json", "tokenizer.json", "config.json"])
def test_that_has_no_keys_at_all(unpacked, tmp_path, name):
    system = shutil.copytree(unpacked / "trained/electra", tmp_path / "system")
    (system / name).write_text('{"format_version": 1}')
    assert assert_no_traceback("predict", "--system", system, *QUESTION) == 2


@pytest.mark.parametrize("name", ["log.json", "0*.json"])
def test_of_the_log(local_corpus, tmp_path, name):
    for count in (1, 2):
        local_corpus.write("a.jsonl", rows("a", count))
        local_corpus.run()
    codes = set()
    for _ in each_without_a_key(max(tmp_path.glob(f"out/data/{name}"))):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        codes.add(assert_no_traceback("rollback", shutil.copytree(tmp_path / "out", tmp_path / "copy")))
    assert 2 in codes
