"""Test which rows a summarizer is trained on."""

import pytest

from recam.core.errors import RecamError
from recam.core.formats import Recipe
from recam.core.records import GAP
from recam.training.config import FineTuneOptions
from recam.training.rows import read_training_rows
from tests.helpers import colour_rows, write_rows

PAIRS = [
    {"article": "The river rose all night.", "summary": "Floods  close the old bridge."},
    {"article": "The mill shut in May.", "summary": "Closed."},
]


def read(tmp_path, *train, system="summarizer", **others):
    paths = [str(write_rows(tmp_path / f"{number}.jsonl", rows)) for number, rows in enumerate(train)]
    return read_training_rows(
        FineTuneOptions(system=system, train=paths, output=str(tmp_path / "out"), recipe=Recipe(), **others)
    )


def targets(rows):
    return [row.text.replace(GAP, row.options[row.label]) for row in rows.labelled]


def test_summaries_and_questions_are_learnt_together_and_a_row_without_a_summary_is_rejected(tmp_path):
    [question] = colour_rows(1)
    rows = read(tmp_path, [{"article": "No more is known."}, *PAIRS], [question])
    assert targets(rows) == [*(pair["summary"] for pair in PAIRS), question["question"].replace(GAP, "green")]
    assert [(rejection.row, rejection.reason[:22]) for rejection in rows.rejections] == [(0, "the row has no summary")]


@pytest.mark.parametrize(
    ("row", "message"),
    [({"highlights": "It sails."}, "pass --column summary=NAME"), ({"summary": f"It {GAP}."}, "the summary holds")],
)
def test_rows_without_a_usable_summary_say_why(tmp_path, row, message):
    with pytest.raises(RecamError, match=message):
        read(tmp_path, [{"article": "The ferry left.", **row}])


def test_a_file_with_both_is_questions_unless_a_flag_names_its_summary(tmp_path):
    [question] = colour_rows(1)
    both = [{**question, "summary": "A ferry sails.", "gist": "It sails."}]
    assert targets(read(tmp_path, both)) == [question["question"].replace(GAP, "green")]
    assert targets(read(tmp_path, both, column={"summary": ("gist",)})) == ["It sails."]
    with pytest.raises(RecamError, match="No input has a column 'gits'"):
        read(tmp_path, both, column={"summary": ("gits",)})


def test_a_summary_that_gives_a_dev_question_away_is_dropped(tmp_path):
    asked = {"article": "Other words.", "question": f"Floods close the {GAP} bridge .", "options": ["old", "new"]}
    rows = read(tmp_path, PAIRS, dev=[str(write_rows(tmp_path / "dev.jsonl", [asked]))])
    assert (targets(rows), rows.also_in_dev) == (["Closed."], 1)


def test_no_other_system_takes_summaries_for_questions(tmp_path):
    with pytest.raises(RecamError, match="none for question, options"):
        read(tmp_path, PAIRS, system="mlm")
