"""These classes are stored by their fields' names, so a renamed field would silently read back as its default."""

from dataclasses import fields

import pytest

from recam.core.breakdown import Breakdown, Group, Tally
from recam.core.formats import Gates
from recam.core.metrics import Counts
from recam.core.records import Rejection
from recam.outputs.holds import HeldRows, Hold
from recam.outputs.ledger import ShardEntry, SliceEntry
from recam.outputs.predictions import Footer
from recam.outputs.slices.versions import _Stamp
from recam.training.evaluations import Evaluation

STORED = {
    Footer: "format_version source counts rejections breakdown keys identity anchor seen reused whole kept",
    Counts: "scored labelled correct rejected confidence answered answered_labelled seen truncated",
    Breakdown: "by_confidence by_length surest_mistake by_column",
    Rejection: "source row reason excerpt kept",
    SliceEntry: "source counts first_rejection breakdown identity anchor reused whole kept",
    ShardEntry: "total count whole_slices surest_mistakes slices_version listings_version",
    Hold: "since gates failed_gates shards",
    HeldRows: "source rows",
    Gates: "min_accuracy max_drop max_rejected",
    _Stamp: "stamp content version",
    Evaluation: "step loss held_out held_out_loss dev",
}


@pytest.mark.parametrize("kind", STORED, ids=lambda kind: kind.__name__)
def test_a_stored_field_keeps_its_name(kind):
    assert set(STORED[kind].split()) <= {field.name for field in fields(kind)}


def test_a_stored_tuple_keeps_its_order():
    assert Tally._fields[:6] == ("rows", "labelled", "correct", "confidence", "with_top_words", "covered")
    assert Group._fields[:4] == ("rows", "labelled", "correct", "confidence")
