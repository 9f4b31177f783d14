import pytest

from recam.storage import files
from tests.helpers import colour_rows, read_json, recam, write_rows

pytestmark = pytest.mark.usefixtures("local_ray")


def counts(result, *names):
    return [tuple(count[name] for name in names) for count in result["counts"]]


def test_scoring_gives_the_same_answers_at_each_count_and_leaves_only_its_results(roberta, bucket):
    rows, output = write_rows(f"{bucket}/rows.jsonl", colour_rows(70)), f"{bucket}/scale"
    command = ("scale", rows, "--output", output, "--model", roberta, "--workers", "2, 1", "--precision", "fp32")
    finished = recam(*command, "--repeats", 1, "--hourly-price", 2)
    assert finished.code == 0 and "Efficiency" in finished.out, finished.err
    result = read_json(f"{output}/scale.json")
    assert counts(result, "workers", "rows", "agreement") == [(1, 70, None), (2, 70, 1)]
    assert (result["complete"], result["simulated"], result["hardware"]["threads"]) == (True, False, 1)
    assert sorted(files.basename(file.uri) for file in files.walk(output)) == ["scale.json", "scale.png"]
    assert files.read(f"{output}/scale.png").startswith(b"\x89PNG")
    assert "holds an experiment already" in recam(*command).err


def test_a_simulation_may_have_more_workers_than_cores_and_says_what_it_is(tmp_path):
    flags = ("--workers", 3, "--repeats", 1, "--simulate", 1000, "--grow", "--rows", 40)
    assert "A simulation of scoring on a growing corpus" in recam("scale", "--output", tmp_path, *flags).out
    assert counts(read_json(tmp_path / "scale.json"), "workers", "rows") == [(3, 120)]


def test_training_takes_a_batch_for_the_most_workers_and_reaches_the_same_answers(roberta, tmp_path):
    flags = ("--workers", "1,2", "--repeats", 1, "--train", "--rows", 12, "--precision", "fp32", "--json")
    result = recam("scale", "--output", tmp_path, "--model", roberta, *flags).json
    assert result["settings"]["recipe"]["batch_size"] == 4
    assert counts(result, "workers", "rows", "agreement") == [(1, 12, None), (2, 12, 1)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 1,4096", "can give at most"),
        ("--workers 1,two", "numbers from 1"),
        ("--workers 1,2 --grow --rows 3", "needs 6 usable rows, and has 4"),
        ("--workers 1,2 --train --batch-size 1", "cannot share a batch of 1"),
        ("--simulate 0", "greater than 0"),
        ("--simulate 10", "Leave out --model"),
        ("--workers 1,2 --rows 1", "Raise --rows"),
    ],
)
def test_an_experiment_that_cannot_run_is_refused_before_its_first_run(roberta, tmp_path, flags, message):
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(4))
    finished = recam("scale", rows, "--output", tmp_path / "out", "--model", roberta, *flags.split())
    assert finished.code == 2 and message in finished.err
    assert not list(files.walk(str(tmp_path / "out")))


def test_the_benchmark_runs_the_cascade_and_its_peer_through_ray(roberta, pegasus):
    flags = ("--only", "cascade", "--random-weights", "--rows", 6, "--rounds", 1, "--precision", "fp32", "--json")
    result = recam("bench", "--model", roberta, "--summarizer", pegasus, "--device", "cpu", *flags).json
    ours, alone, peer = result["works"]["cascade"]["contenders"]
    names = ["recam through Ray", "recam without Ray", "Transformers through Ray"]
    assert [contender["name"] for contender in (ours, alone, peer)] == names
    assert ours["same_answers"] == 1 and peer["same_answers"] >= 5 / 6
