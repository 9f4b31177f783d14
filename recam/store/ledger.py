"""ledger.json: the counts of every slice that the last finished run published.

It spares a rerun from opening each slice, and it tells which rows are new since that run.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Final, Literal

from pydantic import TypeAdapter, ValidationError

from recam.breakdown import Breakdown
from recam.metrics import Counts
from recam.records import Rejection
from recam.store import files
from recam.store.files import File
from recam.store.predictions import read_footer

FORMAT_VERSION: Final = 1


@dataclass(frozen=True)
class Entry:
    version: str  # of the slice's file
    source: str
    counts: Counts
    first_rejection: Rejection | None
    breakdown: Breakdown | None = None  # `tally` adds it to an entry that was stored without


Entries = dict[str, Entry]  # by the slice's name


@dataclass
class _Ledger:
    format_version: Literal[1]
    slices: Entries


_LEDGER = TypeAdapter(_Ledger)


def read_ledger(folder: str) -> Entries | None:
    """None if it is absent, damaged or of another version, since the slices hold all that it does."""
    found = files.read_versioned(files.join(folder, "ledger.json"))
    try:
        return _LEDGER.validate_json(found[0]).slices if found else None
    except ValidationError:
        return None


def write_ledger(folder: str, entries: Entries) -> None:
    files.write(files.join(folder, "ledger.json"), _LEDGER.dump_json(_Ledger(FORMAT_VERSION, entries)))


def tally(slices: Mapping[str, File], known: Entries) -> Entries:
    """An entry for each slice. Only those that are not `known` in this version are opened."""

    def read(name: str) -> Entry:
        footer = read_footer(slices[name])
        first_rejection = next(iter(footer.rejections), None)
        return Entry(slices[name].version, footer.source, footer.counts, first_rejection, footer.breakdown)

    usable = {name: entry.version for name, entry in known.items() if entry.breakdown}
    unknown = [name for name, file in slices.items() if usable.get(name) != file.version]
    with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
        entries = known | dict(zip(unknown, pool.map(read, unknown), strict=True))
    return {name: entries[name] for name in sorted(slices)}
