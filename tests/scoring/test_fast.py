"""--fast through the job, `recam.load` and `score_dataset`."""

from collections import Counter
from itertools import islice
from random import Random
from statistics import fmean
from unittest import mock

import pandas as pd
import pytest
import ray

import recam as library
from recam.core.errors import RecamError, ShardError
from recam.core.records import Answer
from recam.experiments.bench import random_models
from recam.experiments.bench.workload import made_up_rows
from recam.inputs.slices import cut
from recam.scoring import sampling
from recam.scoring.slice_tasks import OpenSlice
from recam.systems.chain import Scorer
from tests.helpers import COLOURS, read_json, read_predictions, recam, write_rows
from tests.tiny import SAMPLE

pytestmark = pytest.mark.usefixtures("local_ray")
AGREEMENT = ("--fast", "--agreement", "90%")  # which 29 rows can show
WORDS = " ".join(row["article"] for row in SAMPLE).split()


def rows(count, seed, buried=False):
    """A passage names its answer near its start, or at its end behind a start that names any option."""
    random, made = Random(seed), []
    for number in range(count):
        label, filler = random.randrange(5), random.choices([word for word in WORDS if word not in COLOURS], k=100)
        first = COLOURS[random.randrange(5) if buried else label]
        words = [*filler, COLOURS[label]] if random.random() < 0.2 else [first, *filler, COLOURS[label]]
        question = f"Ferry {seed} {number} is @placeholder."
        made.append({"article": " ".join(words), "question": question, "options": COLOURS, "label": label})
    return made


@pytest.fixture
def reader(monkeypatch, worker_in_process):
    """Replaces the model by one that answers the last colour which it has read. It has no int8."""

    def answer(_scorer, system, questions, int8=False):
        def read(question):
            words = question.passage.split()[: (system.stages[0].max_tokens or 1000) // 4]
            named = [COLOURS.index(word) for word in words if word in COLOURS]
            chosen, sure = (named[-1], 0.96) if named else (0, 0.21)
            probabilities = tuple(sure if option == chosen else (1 - sure) / 4 for option in range(5))
            return Answer(chosen, probabilities, "mlm", False, work=len(words))

        return list(map(read, questions))

    monkeypatch.setattr(Scorer, "answer", answer)
    monkeypatch.setattr(Scorer, "has_int8", lambda *_: False)


@pytest.fixture(scope="module")
def sure_model(roberta, tmp_path_factory):
    """A random model with a favourite word, and rows of which most have that word as an option."""
    given = random_models.with_real_coverage(list(islice(made_up_rows(), 300)))
    folder = tmp_path_factory.mktemp("sure")
    random_models.write_masked_lm(read_json(roberta / "config.json") | {"max_position_embeddings": 514}, given, folder)
    return folder, [{"article": row.passage, "question": row.text, "options": list(row.options)} for row in given]


@pytest.fixture
def night(tmp_path, roberta):
    def run(name, new_rows, *flags, code=0):
        write_rows(tmp_path / "in" / name, new_rows)
        finished = recam("nightly", tmp_path / "in", "--output", tmp_path / "out", "--model", roberta, *flags)
        assert finished.code == code, finished.err
        return finished

    return run


def last_record(output):
    return read_json(max((output / "history").iterdir()))


def steps_of(output, name):
    return Counter(row["decided_by"] for row in read_predictions(output) if row["source"].endswith(name))


def test_nights_learn_keep_and_drop_thresholds_and_never_publish_under_refuted_ones(reader, night, tmp_path):
    output = tmp_path / "out"
    printed = night("1.jsonl", rows(300, 1), *AGREEMENT).out
    fast = read_json(output / "metrics.json")["fast"]
    assert (fast["status"], fast["learnt_on"], fast["audit"]["agreed"]) == ("learnt", 87, 29)
    assert steps_of(output, "1.jsonl")["mlm:short"] > 200 and steps_of(output, "1.jsonl")["mlm"] > 30
    for text in (printed, (output / "report.html").read_text()):
        assert "100.00% of 29 rows got the exact pass" in text and "(95% interval 88.30% to 100.00%)" in text
        assert f"{fast['audit']['work']:.0%} of the exact pass" in text
    assert last_record(output)["fast"] == fast
    documents = [read_json(output / "run.json"), read_json(output / "metrics.json"), last_record(output)]
    assert [document["format_version"] for document in documents] == [2, 2, 2]

    night("2.jsonl", rows(100, 2), *AGREEMENT)
    assert last_record(output)["fast"]["status"] == "kept" and "mlm:short" in steps_of(output, "2.jsonl")
    assert "too few to promise 90%" in night("3.jsonl", rows(20, 3), *AGREEMENT).out
    assert steps_of(output, "3.jsonl") == {"mlm": 20}

    assert "An audit refuted" in night("4.jsonl", rows(300, 4, buried=True), *AGREEMENT).out
    assert last_record(output)["fast"]["status"] == "no_saving" and steps_of(output, "4.jsonl") == {"mlm": 300}
    assert all(row["prediction"] == row["label"] for row in read_predictions(output))

    night("5.jsonl", [], *AGREEMENT)
    assert "fast" not in last_record(output) and "fast" in read_json(output / "metrics.json")
    assert "agreement was 0.9, is None" in night("5.jsonl", [], code=2).err


def test_a_run_that_is_resumed_keeps_its_plan_though_few_rows_are_left(reader, night, tmp_path):
    commit, left = OpenSlice.commit, iter(range(4))

    def commit_a_few(opened, shared):
        if next(left, None) is None:
            raise RecamError("The cluster is gone.")
        commit(opened, shared)

    with mock.patch.object(OpenSlice, "commit", commit_a_few):
        night("1.jsonl", rows(300, 1), *AGREEMENT, code=1)
    with mock.patch.object(sampling, "SampleWorker", side_effect=AssertionError):
        night("1.jsonl", rows(300, 1), *AGREEMENT)
    assert read_json(tmp_path / "out/metrics.json")["rows"]["reused"] > 0
    assert "mlm:short" in {row["decided_by"] for row in read_predictions(tmp_path / "out")[-20:]}


def test_a_lost_sample_costs_speed_and_no_row(reader, night, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling.SampleWorker, "process", lambda *_: [])
    assert "could not read the sample" in night("1.jsonl", rows(300, 1), *AGREEMENT).out
    assert steps_of(tmp_path / "out", "1.jsonl") == {"mlm": 300}


def test_an_abstention_is_always_the_exact_passes(reader, night, tmp_path):
    unsure = [{**row, "article": "word " * 100} for row in rows(30, 2)]
    night("1.jsonl", rows(270, 1) + unsure, *AGREEMENT, "--min-confidence", "50%")
    assert steps_of(tmp_path / "out", "1.jsonl")[None] == 30 < steps_of(tmp_path / "out", "1.jsonl")["mlm:short"]


def test_a_shard_that_could_not_be_read_is_audited_when_it_can_be(reader, night, tmp_path, monkeypatch):
    write_rows(tmp_path / "in/buried.jsonl", rows(100, 2, buried=True))

    def cut_all_but_one(shard, *others):
        if "buried" in shard.uri:
            raise ShardError(shard.uri, "it is forbidden")
        return cut(shard, *others)

    with mock.patch("recam.scoring.slice_tasks.cut", cut_all_but_one):
        night("1.jsonl", rows(300, 1), *AGREEMENT, code=2)
    assert "An audit refuted" in night("1.jsonl", rows(300, 1), *AGREEMENT).out
    assert steps_of(tmp_path / "out", "buried.jsonl") == {"mlm": 100}


def test_a_changed_shard_is_audited_on_its_new_rows_and_a_rollback_keeps_the_account(reader, night, tmp_path):
    given, output = rows(1000, 1), tmp_path / "out"
    night("1.jsonl", given, *AGREEMENT)
    given[::10] = rows(100, 2, buried=True)
    night("1.jsonl", given, *AGREEMENT)
    fast = last_record(output)["fast"]
    assert (fast["rows"], fast["refuted"]["rows"]) == (100, 29)
    assert all(row["prediction"] == row["label"] for row in read_predictions(output))
    assert "fast" in recam("rollback", output, "--json").json["metrics"]

    night("1.jsonl", given, *AGREEMENT, "--accept")

    [plan] = (output / "fast").iterdir()
    plan.write_text("{")
    assert "too few" in night("1.jsonl", given + rows(100, 3), *AGREEMENT).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--agreement", "99%"), "Add --fast"), (("--fast", "--agreement", "100%"), "leave out --fast")],
)
def test_a_promise_that_cannot_be_kept_is_refused(night, flags, message):
    assert message in night("1.jsonl", rows(1, 1), *flags, code=2).err


def test_any_number_of_workers_gives_the_same_answers_and_they_keep_the_promise(sure_model, tmp_path):
    roberta, given = sure_model
    corpus = write_rows(tmp_path / "rows.jsonl", [*given, {"question": "No gap."}])

    def score(workers):
        output = tmp_path / str(workers)
        metrics = library.score(
            corpus, output, model=roberta, precision="fp32", fast=True, agreement=0.9, workers=workers
        )
        return metrics["fast"], [(row["prediction"], row["decided_by"]) for row in read_predictions(output)]

    (plan, answers), other = score(1), score(2)
    assert (plan, answers) == other and plan["status"] == "learnt"
    exact = library.load(model=roberta, precision="fp32").predict(given)
    assert fmean(answer == one.prediction for (answer, _), one in zip(answers, exact, strict=True)) >= 0.9
    assert sum(step == "mlm:short" for _, step in answers) > 200


def test_a_predictor_learns_from_the_callers_rows(reader, roberta):
    def steps(sample):
        predictor = library.load(model=roberta, fast=True, agreement="90%", sample=sample)
        return {row.decided_by for row in predictor.predict(rows(40, 2))}

    assert steps(rows(60, 1)) == steps(pd.DataFrame(rows(60, 1))) == {"mlm", "mlm:short"}
    assert steps(rows(60, 1, buried=True)) == {"mlm"}
    misleading = next(
        row for row in rows(9, 1, buried=True) if row["article"].split()[0] in set(COLOURS) - {COLOURS[row["label"]]}
    )
    assert steps(rows(200, 1) + [misleading] * 50) == {"mlm"}
    with mock.patch("recam.inference.fast.log") as log:
        assert steps(rows(28, 1) * 3) == {"mlm"}
    assert "a sample of 29 different usable rows" in log.warning.call_args.args[1]
    for options, message in [
        ({"fast": True}, "Give a few hundred"),
        ({"sample": rows(1, 1)}, "Add fast=True"),
        ({"fast": True, "sample": "rows.jsonl"}, "list of dicts"),
        ({"fast": True, "sample": [{"question": "No gap."}]}, "cannot be used"),
    ]:
        with pytest.raises(library.UsageError, match=message):
            library.load(model=roberta, **options)


def test_a_dataset_learns_from_its_own_rows(sure_model):
    roberta, given = sure_model
    options = {"model": roberta, "precision": "fp32"}
    scored = library.score_dataset(ray.data.from_items(given), fast=True, agreement=0.9, **options).take_all()
    exact = {
        row["question"]: one.answer for row, one in zip(given, library.load(**options).predict(given), strict=True)
    }
    assert len(scored) == 300 and fmean(row["answer"] == exact[row["question"]] for row in scored) >= 0.9
    assert sum(row["decided_by"] == "mlm:short" for row in scored) > 200
