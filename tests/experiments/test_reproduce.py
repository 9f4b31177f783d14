"""Test what a reproduction trains, scores and counts, with stand-ins for the two jobs."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from recam.core.options import ScoreOptions
from recam.core.records import Answer
from recam.experiments import reproduce
from recam.inputs import official
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.scoring.job import score_as_step
from tests.helpers import colour_rows, recam, write_rows
from tests.stand_in import score_slices

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(tmp_path, monkeypatch, roberta, bert, t5, pegasus, vectors):
    """Replace training and scoring with stand-ins that note their jobs, and return a way to run `recam reproduce`.

    Each system answers `green`, which is right, where it was trained on the subtask, and else on even rows only.
    """
    lab = SimpleNamespace(trained=[], scored=[], data=tmp_path / "data")
    for number, file in enumerate(official.FILES):
        rows = [{**row, "label": None if file.split == "test" else row["label"]} for row in colour_rows(4, number)]
        write_rows(lab.data / file.path, rows)

    def train(job):
        lab.trained.append(job)
        return {"stages": [{"name": job.system, "kept_step": int(job.system != "t5")}]}

    def score(job):
        def answer(row):
            word = "green" if f"-{row.subtask}-on-" in job.output or row.row % 2 == 0 else "red"
            return Answer(row.options.index(word), (0.2,) * 5, "top5" if row.row else "classifier", False)

        lab.scored.append(job)
        with mock.patch("recam.scoring.pool.score_shards", lambda _, *run: ([], score_slices(*run[:2], answer))):
            score_as_step(ScoreOptions(job.inputs, job.output, model=str(roberta)))

    monkeypatch.setattr(reproduce, "train", train)
    monkeypatch.setattr(reproduce, "score_as_step", score)
    monkeypatch.setattr("recam.cluster.job_context.JobContext.connected", lambda verbose: nullcontext())
    models = ("--model", roberta, "--bert-model", bert, "--t5-model", t5, "--vectors", vectors)
    lab.command = ("reproduce", "--data", lab.data, "--output", tmp_path / "out", *models)
    lab.run = lambda *flags: recam(*lab.command, "--summarizer", pegasus, *flags)
    return lab


def accuracies(table):
    return {row["name"]: [figure.get("accuracy") for figure in row["figures"].values()] for row in table["rows"]}


def names(uris):
    return {Path(uri).stem.split("_")[2] for uri in uris}


def test_every_row_is_there_and_each_system_is_trained_and_scored_once(lab):
    result = lab.run("--json", "--workers", 8).json
    assert [table["split"] for table in result["tables"]] == ["dev", "dev", "dev", "dev", "trial", "dev"]
    first, second, contexts, *_ = map(accuracies, result["tables"])
    assert (first["cascade"], first["top5"], first["top5-untrained"]) == ([1, 1], [0.75, 0.75], [0.25, 0.25])
    assert result["tables"][0]["rows"][-1]["figures"]["1"]["calibration_error"] == 0.8
    assert (second["cascade"], len(first), len(contexts)) == ([1, 1, 0.5, 0.5], 7, 5)
    assert [figure["paper"] for figure in result["tables"][1]["rows"][1]["figures"].values()] == [
        0.8622,
        0.871,
        0.8244,
        0.7856,
    ]
    for jobs in (lab.trained, lab.scored):
        assert len({job.output for job in jobs}) == len(jobs)
        assert len({(job.summary_cache, job.embedding_cache) for job in jobs}) == 1
    assert len(lab.trained) == 16 and {job.execution.workers for job in lab.trained if job.system == "cascade"} == {2}
    for job in lab.trained:
        folders = {job.output, f"{job.output}/classifier"}
        scored = {uri for run in lab.scored if folders & {*run.system, run.model} for uri in run.inputs}
        assert result["trained_on"] == "train" and names(job.train) == {"train"}
        assert scored and scored <= set(job.dev)


def test_without_train_files_the_trial_files_are_trained_on_and_never_scored(lab):
    (lab.data / "training_data/Task_2_train.jsonl").unlink()
    out = lab.run("--only", "mlp, t5").out
    assert "trained on the trial files" in out and "not run, since the trial files are trained on" in out
    assert "OURS IS ON DEV, in place of test" in out and "cascade" not in out
    assert "starting weights were kept: t5" in out
    assert [job.system for job in lab.trained] == ["t5", "t5", "mlp", "mlp"]
    assert names(uri for job in lab.scored for uri in job.inputs) == {"dev"}


def test_departures_from_the_preset_and_the_official_files_are_named(lab):
    out = lab.run("--only", "t5", "--epochs", 2, "--top-layers", "all", "--holdout", 0).out
    assert "--holdout 0" in out and {job.recipe.holdout for job in lab.trained} == {0}
    assert "--t5-model" in out and "--epochs 2" in out and "--top-layers all" in out
    assert "differ from the official files: Task_1_Imperceptibility.jsonl" in out


def test_subtasks_1_and_2_also_get_a_figure_together(lab):
    write_rows(lab.data / "training_data/Task_2_dev.jsonl", colour_rows(1, seed=99))
    [row] = lab.run("--only", "top5-untrained", "--json").json["tables"][0]["rows"]
    assert [(figure["correct"], figure["labelled"]) for figure in row["figures"].values()] == [(1, 4), (0, 1)]
    assert (row["overall"]["accuracy"], row["overall"]["labelled"]) == (0.2, 5)
    [crossed] = lab.run("--only", "cascade", "--json").json["tables"][1]["rows"]
    assert (len(crossed["figures"]), crossed["overall"]["labelled"], crossed["overall"]["accuracy"]) == (4, 5, 1)
    assert "1 and 2 20.00%" in " ".join(lab.run("--only", "top5-untrained").out.split())
    assert "1 and 2" not in lab.run("--only", "top5-untrained", "--subtasks", "1").out


def test_only_the_subtasks_that_are_asked_for_are_trained_and_scored(lab):
    first, second = lab.run("--only", "cascade", "--subtasks", "1", "--json").json["tables"]
    assert accuracies(first) == accuracies(second) == {"cascade": [1]}
    assert len(lab.trained) == 1 and [Path(uri).stem for job in lab.scored for uri in job.inputs] == ["Task_1_dev"]
    [crossing] = lab.run("--only", "cascade", "--subtasks", "3-1", "--json").json["tables"]
    assert accuracies(crossing) == {"cascade": [0.5]}
    assert [Path(uri).stem for uri in lab.scored[-1].inputs] == ["Task_1_dev", "Task_2_dev"]  # so that none is gone


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--subtasks", "1,3"), "No subtask is called '3'"),
        (("--subtasks", "3-1", "--only", "t5"), "No row of --only has a figure"),
        (("--holdout", 0, "--only", "best"), "Give a --holdout above 0"),
    ],
)
def test_flags_that_leave_nothing_to_measure_are_refused(lab, flags, message):
    assert message in lab.run(*flags).err and not lab.trained


def test_a_stage_that_is_scored_alone_reads_what_its_preset_trained_it_to(lab):
    assert recam(*lab.command, "--preset", "large", "--only", "classifier,top5-cosine", "--subtasks", 1).code == 0
    assert [(*job.system, job.context, job.max_tokens) for job in lab.scored] == [
        ("classifier", "none", 128),
        ("top5-cosine", "passage", 128),
    ]


def test_only_a_row_that_reads_summaries_is_given_the_summarizer_and_its_prompt(lab):
    assert lab.run("--only", "context-none,context-summary", "--prompt", "In short: {passage}").code == 0
    assert [(job.context, bool(job.summarizer), job.prompt) for job in lab.scored] == [
        ("none", False, None),
        ("summary", True, "In short: {passage}"),
    ]


def test_the_prompt_is_printed_as_it_is_typed(lab):
    prompt = r"In short:\n\n{passage}"
    assert f"--prompt '{prompt}'" in lab.run("--only", "context-summary", "--prompt", prompt).out


def test_linked_files_give_the_same_figures(lab, tmp_path):
    (tmp_path / "links").mkdir()
    for file in official.FILES:
        (tmp_path / "links" / file.name).symlink_to(lab.data / file.path)
    table = lab.run("--data", tmp_path / "links", "--only", "t5", "--json").json["tables"][0]
    assert accuracies(table) == {"t5": [1, 1]}


def test_with_labels_the_test_files_are_scored(lab, tmp_path):
    for subtask, seed in (("1", 7), ("2", 8)):
        lines = [f"{row},{fields['label']}\n" for row, fields in enumerate(colour_rows(4, seed))]
        (tmp_path / f"subtask{subtask}.csv").write_text("".join(lines))
    table = lab.run("--only", "cascade", "--labels", tmp_path, "--json").json["tables"][1]
    assert (table["split"], accuracies(table)) == ("test", {"cascade": [1, 1, 0.5, 0.5]})
    (tmp_path / "subtask2.csv").write_text("".join(lines[:3]))
    assert "do not fit the test file at row 3" in lab.run("--labels", tmp_path).err


def test_a_model_that_cannot_be_had_stops_it_before_any_training(lab, tmp_path):
    assert "needs spaCy and its vectors" in lab.run("--vectors", tmp_path / "none").err
    assert "holds no config.json" in lab.run("--bert-model", tmp_path).err
    assert not lab.trained


def test_two_folds_score_each_dev_row_once_and_never_after_training_on_it(lab):
    def passages(uris):
        return [row.passage for shard in list_shards(uris) for row in read_shard(shard, None)]

    for subtask in "12":
        write_rows(lab.data / f"training_data/Task_{subtask}_dev.jsonl", colour_rows(12, 20 + int(subtask)))
    result = lab.run("--only", "cascade", "--folds", "--seed", "0,1", "--json").json
    figures = result["tables"][1]["rows"][0]["figures"]
    assert [(figure["labelled"], len(figure["runs"]), figure["deviation"]) for figure in figures.values()] == [
        (12, 4, 0)
    ] * 4
    assert sorted(job.recipe.seed for job in lab.trained) == [0] * 4 + [1] * 4
    for job in lab.trained:
        [scored] = [run.inputs for run in lab.scored if run.system == [job.output]]
        assert set(scored) <= set(job.dev) and set(passages(scored)).isdisjoint(passages(job.train))
        assert len(passages(job.train[1:])) + len(passages([scored[int(job.output[-1]) - 1]])) == 12
    out = lab.run("--only", "cascade", "--folds", "--seed", "0,1").out
    assert "on dev, in two folds" in out and "mean of 2 seeds" in out
