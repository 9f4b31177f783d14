"""These tests follow rows with many gaps from their files to the results, and to all that reads those."""

import csv
import json
from random import Random

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import recam as library
from recam.core.formats import Recipe
from recam.core.metrics import Counts, accuracy_of
from recam.core.records import GAP, Answer, Question, Rejection
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.storage import files
from tests.helpers import colour_rows, questions, read_json, read_predictions, read_rejections, recam, write_rows
from tests.stand_in import rows

SCHOOL = ("--gap", "_", "--column", "question=article", "--column", "article=", "--column", "label=answers")
MIXED = [["a", "b"], ["same", "same"], ["it's", "x, [y]"]]


def passage(name, labels, options=None):
    text = " ".join(f"{name} has {GAP} {number}." for number in range(len(labels)))
    return {
        "id": name,
        "article": "",
        "question": text,
        "options": options or [["a", "b"]] * len(labels),
        "label": labels,
    }


def outline(gaps):
    return [(gap.gap_number, (gap.options, gap.label) if isinstance(gap, Question) else gap.reason) for gap in gaps]


def test_a_folder_with_a_json_file_for_each_passage_gives_a_prediction_for_each_gap(corpus):
    for name in ("high/1", "middle/2"):
        row = {"article": f"{name} is  _  , not  ___ . Then _ came.", "options": MIXED, "answers": ["A", "B", "B"]}
        files.write(f"{corpus.input}/{name}.json", json.dumps(row, indent=4).encode())
    finished = corpus.run(*SCHOOL)
    assert "row 0, gap 1, of" in finished.err and "options 0 and 1 are the same text" in finished.err
    assert [(row["gap_number"], row["label"], row["answer"], row["question"]) for row in corpus.predictions()[:2]] == [
        (0, 0, "a", f"high/1 is {GAP} , not ___ ."),
        (2, 1, "it's", f"Then {GAP} came."),
    ]
    assert [(row["row"], row["gap_number"]) for row in read_rejections(corpus.output)] == [(0, 1)] * 2
    assert corpus.metrics()["rows"] == {"read": 6, "scored": 4, "rejected": 2, "reused": 0}
    assert "Row 0, gap 2, of" in recam("analyze", corpus.output).out
    assert "Row 0, gap 2, of" in files.read(f"{corpus.output}/report.html").decode()
    corpus.run(*SCHOOL)
    assert not corpus.asked


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"question": f"{GAP} and {GAP}"}, f"the question holds {GAP} 2 times, and the row has options for 3 gaps"),
        ({"label": [0, 1]}, "the row has 2 labels for 3 gaps; give a list with one for each"),
        ({"label": 0}, "the row has 1 labels for 3 gaps; give a list with one for each"),
        ({"options": [["a", "b"]] * 1001}, "the row has more gaps than the limit of 1,000"),
    ],
)
def test_a_row_whose_gaps_do_not_line_up_is_rejected_whole(change, reason):
    assert outline(questions([passage("p", [0, 0, 0]) | change])) == [(None, reason)]


@pytest.mark.parametrize("writer", ["pandas csv", "pandas parquet", "numpy csv", "duckdb csv", "data shard"])
def test_tables_as_programs_save_them_give_the_same_gaps(tmp_path, writer):
    written = [passage("p", [1, 0, 1], MIXED), passage("q", [0, 1])]
    frame, path = pd.DataFrame(written), tmp_path / f"rows.{writer.split()[1]}"
    if writer == "pandas parquet":
        frame.to_parquet(path)
    elif writer == "pandas csv":
        frame.to_csv(path, index=False)
    elif writer == "numpy csv":
        pa.Table.from_pylist(written).to_pandas().to_csv(path, index=False)
    elif writer == "duckdb csv":
        duckdb.from_arrow(pa.Table.from_pylist(written)).to_csv(str(path))
    else:
        written += rows("single", 1)
        assert recam("data", "shard", write_rows(tmp_path / "in.jsonl", written), "--output", path).code == 0
    [shard] = list_shards([str(path)])
    read, expected = (
        [(gap.gap_number, isinstance(gap, Rejection) or (gap.text, gap.options, gap.label)) for gap in gaps]
        for gaps in (read_shard(shard, None), questions(written))
    )
    assert read == expected and len(read) >= 5


def test_labels_from_1_are_doubted_in_a_list_too(local_corpus):
    local_corpus.write("a.jsonl", [passage("p", [1, 2, 1])])
    assert "--label-format from-1" in local_corpus.run(code=2).err


def test_one_gap_can_be_held_moved_and_accepted_among_plain_rows(local_corpus):
    corpus, plain = local_corpus, rows("r", 70)

    def published():
        return sorted((row["id"], row["gap_number"], row["label"]) for row in corpus.predictions() if row["id"] < "r")

    first = [passage("p", [0, 0, 0], MIXED), passage("q", [0, 0])]
    corpus.write("a.jsonl", [*plain[:40], *first, *plain[40:]])
    corpus.run("--min-accuracy", "0.5")
    before = published()
    assert before == [("p", 0, 0), ("p", 2, 0), ("q", 0, 0), ("q", 1, 0)]
    assert "would lose" not in corpus.run("--dry-run").out

    changed = [*plain[:40], passage("p", [0, 0, 1], MIXED), first[1], *plain[40:]]
    corpus.write("a.jsonl", changed)
    assert "would lose" not in corpus.run("--dry-run").out
    corpus.run("--min-accuracy", "0.5", code=3)
    assert (corpus.held(), corpus.asked, published()) == (1, [], before)

    corpus.write("a.jsonl", [*rows("s", 5), *changed])
    corpus.run("--min-accuracy", "0.5", code=3)
    assert (corpus.held(), published()) == (1, [before[0], *before[2:]])

    files.move(f"{corpus.input}/a.jsonl", f"{corpus.input}/b.jsonl")
    corpus.run("--min-accuracy", "0.5", code=3)
    assert (corpus.held(), corpus.asked, published()) == (1, [], [before[0], *before[2:]])
    corpus.run("--accept")
    assert published() == [before[0], ("p", 2, 1), *before[2:]]
    assert corpus.metrics()["rows"] == {"read": 80, "scored": 79, "rejected": 1, "reused": 79}


def test_mending_one_gap_loses_none_of_the_others_and_answers_them_again(local_corpus):
    local_corpus.write("a.json", [passage("p", [0, 0, 0], MIXED)])
    local_corpus.run()
    local_corpus.write("a.json", [passage("p", [0, 0, 0], [MIXED[0], ["same", "other"], MIXED[2]])])
    local_corpus.run()
    assert local_corpus.published() == local_corpus.asked == ["p"] * 3 and not local_corpus.record()["lost"]


@pytest.mark.parametrize(
    ("label", "message"),
    [([0, 1], "more gaps than its 2"), (0, "more gaps than its 1"), ([0] * 4, "No scored row fits")],
)
def test_a_later_list_must_have_a_label_for_each_gap(local_corpus, tmp_path, label, message):
    local_corpus.write("a.jsonl", [passage("p", [None] * 3)])
    local_corpus.run()
    labels = write_rows(tmp_path / "labels.jsonl", [{"id": "p", "label": label}])
    finished = recam("evaluate", local_corpus.output, "--labels", labels)
    assert finished.code == 2 and message in finished.err


def test_a_later_label_may_be_a_word_in_brackets_or_stand_alone_for_a_list(local_corpus, tmp_path):
    plain = rows("r", 1)[0] | {"options": ["[sic]", "b"]}
    local_corpus.write("a.jsonl", [plain, passage("p", [None]), passage("q", [None] * 2)])
    local_corpus.run()
    labels = write_rows(tmp_path / "labels.jsonl", [{"label": label} for label in ("[sic]", 0, None)])
    [subtask] = recam("evaluate", local_corpus.output, "--labels", labels, "--json").json["subtasks"].values()
    assert (subtask["labelled"], subtask["correct"]) == (2, 2)


LATER = {
    "by id, in lists": [
        {"id": "p", "label": ["A", "A", "B"]},
        {"id": "bad", "label": [0, 0]},
        {"id": "q", "label": [0, 1]},
    ],
    "by line": [{"label": [0, 0, 1]}, {"label": [0, 0]}, {"label": ["a", "b"]}],
    "by row and gap": [
        {"row": row, "gap_number": gap, "label": label}
        for row, gap, label in [(0, 0, 0), (0, 2, 1), (2, 0, 0), (2, 1, 1)]
    ],
}


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("form", LATER)
def test_labels_may_come_later(local_corpus, tmp_path, form, kind):
    unlabelled = [
        passage("p", [None] * 3, MIXED),
        passage("bad", [None] * 2) | {"question": "?"},
        passage("q", [None] * 2),
    ]
    local_corpus.write("a.jsonl", unlabelled)
    local_corpus.run()
    labels = tmp_path / f"labels.{kind}"
    if kind == "csv":
        with labels.open("w", newline="") as file:
            csv.writer(file).writerows([LATER[form][0], *(line.values() for line in LATER[form])])
    else:
        write_rows(labels, LATER[form])
    [subtask] = recam("evaluate", local_corpus.output, "--labels", labels, "--json").json["subtasks"].values()
    assert (subtask["labelled"], subtask["correct"]) == (4, 2)


def test_gaps_that_are_right_or_wrong_together_count_as_one_row_in_intervals_and_tests(scored, tmp_path):
    def by_gap(right_passages):
        def answer(question):
            choice = int(question.row >= right_passages)
            return Answer(choice, (0.25, 0.75) if choice else (0.75, 0.25), "test", False)

        return answer

    def figures(gaps):
        shards = {"a.jsonl": [passage(f"p{row}", [0] * gaps) | {"subtask": row % 2} for row in range(20)]}
        a, b = (scored(tmp_path / f"{gaps}-{right}", shards, answer=by_gap(right)) for right in (10, 14))
        metrics, compared = read_json(f"{a}/metrics.json"), recam("compare", a, b, "--json").json
        assert recam("evaluate", a, "--json").json["overall"] == metrics["overall"]
        assert metrics["overall"]["labelled"] == compared["overall"]["rows"] == 20 * gaps
        table = recam("compare", a, b, "--format", "text", "--json").json["systems"]
        intervals = [metrics["overall"], metrics["subtasks"]["0"], compared["overall"], compared["overall"]["b"]]
        intervals += [table[0]["overall"], recam("analyze", a, "--json").json["overall"]]
        p_values = compared["overall"]["p_value"], table[1]["subtasks"]["0"]["p_value"]
        return [figure["ci95"] for figure in intervals], p_values

    assert figures(10) == figures(1)
    assert figures(1)[0][0] == accuracy_of(10, 20)["ci95"]


@pytest.mark.parametrize("passages", [1, 2, 10, 40])
def test_intervals_cover_the_true_accuracy_when_passages_differ_in_difficulty(passages):
    random, covered, naive = Random(0), 0, 0
    for _ in range(200):
        counts = Counts()
        for _ in range(passages):
            ease = random.betavariate(3.2, 0.8)
            right = [random.random() < ease for _ in range(random.randint(5, 20))]
            for is_right in right:
                counts.record("1", 0, 0 if is_right else 1)
            counts.record_gaps("1", len(right), sum(right))
        low, high = accuracy_of(counts.correct["1"], counts.labelled["1"], counts.design_effect())["ci95"]
        covered += low <= 0.8 <= high
        low, high = accuracy_of(counts.correct["1"], counts.labelled["1"])["ci95"]
        naive += low <= 0.8 <= high
    assert covered >= 182 and naive <= 175


def test_python_and_the_commands_for_one_question_take_many_gaps(roberta, tmp_path):
    good = passage("p", [0, 1])
    predictor = library.load(model=roberta, precision="fp32")  # as `explain` computes, on any CPU
    predictions = predictor.predict([good, *rows("r", 1)])
    assert [prediction.gap_number for prediction in predictions] == [0, 1, None]
    frame = predictor.predict(pd.DataFrame([passage("q", [0, 0, 0], MIXED), good], index=[7, 8]))
    assert list(frame.index) == [7, 7, 7, 8, 8] and list(frame.gap_number) == [0, 1, 2, 0, 1]
    assert list(frame.rejected.notna()) == [False, True, False, False, False]
    assert predictor.predict(pa.Table.from_pylist([good]))["answer"].to_pylist() == [
        prediction.answer for prediction in predictions[:2]
    ]

    asked = (write_rows(tmp_path / "rows.jsonl", [passage("first", [0, 0]), good]), "--row", 1, "--model", roberta)
    assert "Row 1 has gaps 0 to 1. Choose one with --gap-number." in recam("predict", *asked).err
    for command in (("predict", "--precision", "fp32"), ("explain",)):
        probabilities = recam(*command, *asked, "--gap-number", 1, "--json").json["probabilities"]
        assert probabilities == pytest.approx(predictions[1].probabilities, abs=1e-4)


def test_the_organisers_format_is_refused(local_corpus, tmp_path):
    local_corpus.write("task1.jsonl", [passage("p", [0, 0])])
    local_corpus.run()
    finished = recam("submission", local_corpus.output, "--output", tmp_path / "answers.zip")
    assert finished.code == 2 and "many gaps" in finished.err


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_mlm_takes_the_recipe_measured_on_cloth_only_for_many_gaps_and_flags_overrule_it(roberta, tmp_path):
    def recipe(name, rows, *flags):
        train = write_rows(tmp_path / f"{name}.jsonl", rows)
        trained = recam("train", "mlm", "--model", roberta, "--train", train, "--output", tmp_path / name, *flags)
        assert trained.code == 0, trained.err
        return Recipe(**read_json(tmp_path / name / "system.json")["recipe"])

    passages = [passage(f"p{row}", [0, 0, 1], MIXED) for row in range(3)]
    measured = Recipe(loss="options", top_layers=8, dropout=False, warmup=0.1, schedule="linear", clip_norm=1)
    assert recipe("many", passages) == recipe("many", passages) == measured
    assert recipe("flags", passages, "--top-layers", "all") == measured.model_copy(update={"top_layers": None})
    assert recipe("one", [*colour_rows(3), passage("listed", [0])]) == Recipe()


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_best_trains_and_scores_on_many_gaps(roberta, tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [passage(f"p{row}", [0, 0, 1], MIXED) for row in range(12)])
    trained = recam("train", "--preset", "best", "--model", roberta, "--train", train, "--output", tmp_path / "best")
    assert trained.code == 0, trained.err
    assert read_json(tmp_path / "best/system.json")["rows"]["train"] == 4
    new = write_rows(tmp_path / "new.jsonl", [passage("p0", [0, 0, 1], MIXED), passage("new", [0, 1])])
    metrics = recam("score", new, "--system", tmp_path / "best", "--output", tmp_path / "out", "--json").json
    assert (metrics["rows"]["scored"], metrics["rows"]["seen"]) == (4, 2)
    assert [row["gap_number"] for row in read_predictions(tmp_path / "out")] == [0, 2, 0, 1]
    refused = recam(
        "train", "classifier", "--context", "none", "--model", roberta, "--train", train, "--output", tmp_path / "other"
    )
    assert refused.code == 2 and "classifier takes one gap in a row" in refused.err
