"""These tests cover the folder of generated questions, with a stand-in that makes one question of each passage."""

import itertools
import shutil
from contextlib import nullcontext

import pytest

from recam.core.records import GAP, Passage, Question
from recam.inputs.shards import list_shards
from recam.inputs.slices import SliceReader, read_shard
from recam.preparation import generate
from recam.storage import files
from tests.helpers import recam, write_rows
from tests.stand_in import dying


@pytest.fixture
def run(roberta, monkeypatch):
    def run_tasks(tasks, worker, *_):
        [config] = worker.args
        for part, _ in tasks:
            made = [
                Question(row.text, GAP, ("a", f"seed{config.options.seed}"), 0) if isinstance(row, Passage) else row
                for piece in SliceReader().read_passages(part)
                for row in piece
            ]
            config.folder.write(part, made)

    monkeypatch.setattr(generate, "run_tasks", run_tasks)
    monkeypatch.setattr(generate, "place", lambda _: None)
    for name in ("preparation.generate.shared_paths", "cluster.job_context.JobContext.connected"):
        monkeypatch.setattr(f"recam.{name}", lambda *_: nullcontext())
    return lambda folder, *flags: recam(
        "data", "generate", f"{folder}/in", "--output", f"{folder}/out", "--model", roberta, *flags
    )


def passages(folder, name, count):
    return write_rows(f"{folder}/in/{name}.jsonl", [{}] + [{"article": f"{name} {number}"} for number in range(count)])


def made(folder):
    rows = (row for shard in list_shards([f"{folder}/out"]) for row in read_shard(shard, None))
    return sorted((row.passage, row.options[1]) for row in rows), len(files.walk(f"{folder}/out/.rejected"))


@pytest.mark.parametrize("left", [0, 60])
def test_an_input_that_is_emptied_or_cut_keeps_its_questions(run, folder, left):
    passages(folder, "b", 2)
    uri = passages(folder, "a", 5)
    run(folder)
    before = made(folder)
    files.write(uri, files.read(uri)[:left])
    refused = run(folder)
    assert refused.code == 2 and f"5 questions from {uri}" in refused.err and made(folder) == before
    assert run(folder, "--overwrite").code == 0 and len(made(folder)[0]) < 7
    assert recam("rollback", f"{folder}/out").code == 0 and made(folder) == before


def test_a_rollback_leaves_no_question_of_the_later_settings(run, folder):
    passages(folder, "a", 3)
    run(folder)
    before = made(folder)
    run(folder, "--seed", 1, "--overwrite")
    later = passages(folder, "b", 2)
    assert run(folder, "--seed", 1).code == 0 and recam("rollback", f"{folder}/out").code == 0
    files.delete(later)
    assert made(folder) == before and run(folder).code == 0


@pytest.mark.slow
def test_whenever_it_dies_the_next_command_reads_the_old_questions_or_the_new(run, tmp_path):
    passages(tmp_path, "a", 40)
    run(tmp_path, "--seed", 1)
    new = made(tmp_path)
    for changes in itertools.count():
        shutil.rmtree(tmp_path / "out")
        run(tmp_path)
        old = made(tmp_path)
        with dying(changes) as process:
            run(tmp_path, "--seed", 1, "--overwrite")
        assert made(tmp_path) in (old, new) and old != new
        assert run(tmp_path, "--seed", 1, "--overwrite").code == 0 and made(tmp_path) == new
        if not process.died:
            break
    assert changes > 10
