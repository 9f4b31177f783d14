"""These classes are stored by their fields' names, so a renamed field would silently read back as its default."""

from dataclasses import fields

import pytest

from recam.core.breakdown import Breakdown, Group, Tally
from recam.core.formats import Gates
from recam.core.metrics import Counts, GapPairs
from recam.core.records import Rejection
from recam.outputs.slices.versions import _Stamp
from recam.outputs.state import Entry, Hold, Part, Refusal, State, Version, Wait
from recam.outputs.stored_rows import Footer
from recam.training.evaluations import Evaluation

STORED = {
    Footer: "format_version counts rejections breakdown keys seen held",
    Counts: "scored labelled correct rejected confidence answered answered_labelled seen truncated without_passage "
    "garbled further_gaps gap_pairs references rouge",
    Breakdown: "by_confidence by_length surest_mistake by_column",
    Rejection: "source row reason excerpt kept gap_number",
    Part: "name size md5 rejected_md5 surest_mistake",
    Version: "input_version parts content counts breakdown sample columns first_rejection published_by reusable",
    Wait: "since reasons rows lost text_column max_lost undone whatever_changes",
    Entry: "uri published waiting held wait arrived published_in copied_since gone",
    Hold: "since gates failed_gates rows unlabelled undone_run",
    Refusal: "hold rows input_versions pages",
    State: "description pages holds refusals run time",
    Gates: "min_accuracy max_drop max_rejected max_lost",
    _Stamp: "stamp content version",
    Evaluation: "step loss held_out held_out_loss dev",
}


@pytest.mark.parametrize("kind", STORED, ids=lambda kind: kind.__name__)
def test_a_stored_field_keeps_its_name(kind):
    assert set(STORED[kind].split()) <= {field.name for field in fields(kind)}


def test_a_stored_tuple_keeps_its_order():
    assert Tally._fields[:6] == ("rows", "labelled", "correct", "confidence", "with_top_words", "covered")
    assert GapPairs._fields == ("pairs", "first_right", "both_right", "rows")
    assert Group._fields[:4] == ("rows", "labelled", "correct", "confidence")
