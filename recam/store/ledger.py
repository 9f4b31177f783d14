"""ledger.json: the counts of every published slice, which spare a rerun from opening each."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from recam.breakdown import Breakdown
from recam.metrics import Counts
from recam.records import Rejection
from recam.store import files
from recam.store.files import File
from recam.store.predictions import read_footer
from recam.store.row_keys import length_of

NAME = "ledger.json"


@dataclass(frozen=True)
class Entry:
    """The rest is as in the slice's footer."""

    version: str  # of the slice's file
    source: str
    counts: Counts
    first_rejection: Rejection | None
    breakdown: Breakdown
    identity: int | None = None
    anchor: int | None = None
    reused: int = 0
    whole: bool = True


Entries = dict[str, Entry]  # by the slice's name


@dataclass
class Ledger:
    format_version: Literal[1]
    slices: Entries
    listings: dict[str, str] = field(default_factory=dict)  # the versions of the files in rejected/


_LEDGER = TypeAdapter(Ledger)


def read_ledger(folder: str) -> Ledger | None:
    """None if it is absent, damaged or of another version, since the slices hold all that it does."""
    found = files.read_versioned(files.join(folder, NAME))
    try:
        return _LEDGER.validate_json(found[0]) if found else None
    except ValidationError:
        return None


def ledger_bytes(ledger: Ledger) -> bytes:
    return _LEDGER.dump_json(ledger, exclude_defaults=True)


def read_entry(file: File, checking_pages: bool = False) -> Entry:
    footer = read_footer(file, checking_pages)
    first_rejection = next(iter(footer.rejections), None)
    marks = footer.identity, footer.anchor, length_of(footer.reused), footer.whole
    return Entry(file.version, footer.source, footer.counts, first_rejection, footer.breakdown, *marks)
