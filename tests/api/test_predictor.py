import inspect
import subprocess
import sys
from dataclasses import fields

import pandas as pd
import pyarrow as pa
import pytest

import recam
from recam.cli import commands
from recam.core.records import ANSWER_COLUMNS
from tests import helpers
from tests.helpers import colour_rows, load_stage, questions
from tests.stand_in import told

ROWS = colour_rows(6)


@pytest.fixture(scope="module")
def predictor(roberta):
    return recam.load(model=roberta, precision="fp32")


def test_predictions_are_the_models_own_in_order(predictor, roberta):
    stage = load_stage("mlm", roberta)
    for row, got, expected in zip(
        ROWS, predictor.predict(iter(ROWS)), stage.answer(stage.read(questions(ROWS))), strict=True
    ):
        assert got.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
        assert (got.answer, got.decided_by) == (row["options"][expected.prediction], "mlm")
    assert predictor.predict([]) == [] and tuple(field.name for field in fields(recam.Prediction)) == ANSWER_COLUMNS


def test_rows_may_come_from_pandas_or_hold_tuples(predictor, tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "rows.parquet")
    frame = pd.read_parquet(tmp_path / "rows.parquet")
    assert predictor.predict(frame.to_dict("records")) == predictor.predict(ROWS)
    assert predictor.predict(
        [{**row, "options": tuple(row["options"]), "label": pd.NA} for row in ROWS]
    ) == predictor.predict(ROWS)
    with pytest.raises(recam.UsageError, match="takes a list of dicts"):
        predictor.predict(ROWS[0])


def test_a_frame_or_a_table_comes_back_with_its_columns_and_the_answers(predictor, roberta):
    rows = [
        {"body": row["article"], "cloze": row["question"].replace("@placeholder", "___"), "answer": row["options"]}
        for row in [*ROWS, {**ROWS[0], "question": "No gap."}]
    ]
    named = {"article": "body", "question": "cloze", "options": "answer"}
    mapped = recam.load(model=roberta, precision="fp32", column=named, gap="___")
    frame = pd.DataFrame(rows, index=[9, 9, 7, 6, 5, 4, 3]).assign(mine=[object()] * 7)
    answered, expected = mapped.predict(frame, prefix="r_"), predictor.predict(ROWS)
    pd.testing.assert_frame_equal(answered[frame.columns], frame)
    assert answered.r_prediction.tolist() == [*(prediction.prediction for prediction in expected), pd.NA]
    assert answered.r_rejected.notna().tolist() == [False] * 6 + [True]
    table = mapped.predict(pa.Table.from_pylist(rows), prefix="r_")
    assert (
        table["r_answer"].to_pylist() == [*(prediction.answer for prediction in expected), None]
        and "body" in table.column_names
    )
    assert len(mapped.predict(frame[:0], prefix="r_")) == 0
    with pytest.raises(recam.UsageError, match="already has a column 'answer'"):
        mapped.predict(frame)
    with pytest.raises(recam.UsageError, match=r"columns 'body', 'cloze'.* none for article, question, options"):
        predictor.predict(frame, prefix="r_")
    with pytest.raises(recam.UsageError, match=r"cannot be a DataFrame. That is no name, path or URI"):
        recam.score(frame, "out")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**ROWS[0], "question": "No gap."}, "0 times"),
        ("text", "no dict"),
        ({**ROWS[0], "question": "ferry " * 200 + "@placeholder"}, "model takes"),
    ],
)
def test_a_question_that_cannot_be_used_is_named(predictor, row, reason):
    with pytest.raises(recam.UsageError, match=f"^Question 1 cannot be used: .*{reason}"):
        predictor.predict([ROWS[0], row])


def test_an_unsure_predictor_abstains(roberta):
    [prediction] = recam.load(model=roberta, min_confidence=1).predict(ROWS[:1])
    assert (prediction.prediction, prediction.answer, len(prediction.probabilities)) == (None, None, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_token": 5}, "no option called 'max_token'. Choose from .*max_tokens"),
        ({"context": "sumary"}, "context cannot be 'sumary'.*'summary'"),
        ({"min_confidence": 95}, "min_confidence cannot be 95"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"system": "best"}, "recam train --preset best"),
        ({"system": "mml"}, r"neither a system \(mlm, "),
    ],
)
def test_a_wrong_option_gets_the_valid_choices(roberta, options, message):
    with pytest.raises(recam.UsageError, match=message):
        recam.load(model=roberta, **options)


@pytest.mark.parametrize(
    ("name", "first"),
    [("score", ["inputs", "output", "system"]), ("summarize", ["inputs", "output"]), ("train", ["system"])],
)
def test_a_functions_signature_has_every_flag_of_its_command(name, first):
    keywords = inspect.signature(getattr(recam, name)).parameters
    assert {flag.name for flag in commands().commands[name].params} - {"json", "config"} == keywords.keys() - {
        "nightly"
    }
    assert [
        parameter.name for parameter in keywords.values() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ] == first


@pytest.mark.slow
def test_the_command_gives_the_same_answer_and_never_imports_ray(predictor, roberta):
    row = ROWS[0]
    flags = ["--passage", row["article"], "--question", row["question"], "--model", roberta, "--precision", "fp32"]
    flags += [part for option in row["options"] for part in ("--option", option)]
    [expected] = predictor.predict([row])
    assert helpers.recam("predict", *flags, "--json").json["probabilities"] == list(expected.probabilities)
    command = [sys.executable, "-X", "importtime", "-m", "recam", "predict", *flags]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "torch" in imported and "ray" not in imported
    assert [line.split()[0] for line in finished.stdout.splitlines() if "answer" in line] == [expected.answer]


def test_inputs_may_be_a_generator(tmp_path, scored, roberta):
    results = scored(tmp_path, {"a.jsonl": [told()]})
    assert recam.score(tmp_path.glob("in/*.jsonl"), results, model=roberta, prune=True)["rows"]["scored"] == 1
    for inputs in (tmp_path.glob("*.csv"), ROWS, ROWS[0]):
        with pytest.raises(recam.UsageError, match=r"no input|no name, path or URI"):
            recam.score(inputs, results, model=roberta, prune=True)
