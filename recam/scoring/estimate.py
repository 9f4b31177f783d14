"""The rows, time and cost of a run, before it starts."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from recam.core.errors import ShardError
from recam.core.formats import RowFormat
from recam.inputs.columns import Columns
from recam.inputs.readers import type_and_codec
from recam.inputs.slices import slice_rows
from recam.inputs.survey import open_checked
from recam.outputs.folder import SAMPLE, overview
from recam.outputs.history import latest_records
from recam.outputs.results import ResultsFolder
from recam.storage import files
from recam.storage.files import File

_RECORDS, _RUNS = 60, 10  # those that are read, and those of them that set the pace
_COUNTED_SHARDS, _COUNTED_BYTES = 16, 256 << 20

log = logging.getLogger(__name__)


def estimate(results: ResultsFolder, columns: Columns, workers: int | None, price: float | None) -> dict[str, Any]:
    """What cannot be told is None."""
    rows, pace = _rows_left(results, columns), _pace(results)
    if rows is None or not pace:
        return {"rows": rows, "seconds": None, "workers": workers, "cost": None}
    start_seconds, row_seconds, workers = pace[0], pace[1], workers or pace[2]
    seconds = start_seconds + rows * row_seconds / workers if rows else 0
    cost = price and round(price * workers * seconds / 3600, 4)
    return {"rows": rows, "seconds": round(seconds, 1), "workers": workers, "cost": cost}


def lost_rows(results: ResultsFolder, columns: Columns) -> dict[str, int]:
    """Return how many published rows each shard would lose at least, by being shorter or by a subtask's system."""
    published = {
        shard: entry.published.counts
        for shard, origin in results.outdated.items()
        if (entry := results.entries.get(origin.source)) and entry.published
    }

    def lost(shard: File) -> int:
        counts, settings = published[shard], results.settings
        unanswered = sum(
            rows for name, rows in counts.scored.items() if not settings.system_for(settings.subtask or name)
        )
        is_changed = (
            results.entries[results.origins[shard].source].latest.input_version != results.origins[shard].version
        )
        rows = _count(shard, columns) if is_changed else 0  # an empty or unreadable shard keeps its results
        return max(unanswered, counts.input_rows - rows if rows else 0)

    losses = zip(published, files.in_parallel(lost, published), strict=True)
    return {shard.uri: rows for shard, rows in losses if rows}


def _rows_left(results: ResultsFolder, columns: Columns) -> int | None:
    """A few shards are counted. Any other has as many rows in a byte as the known ones of its type."""
    shards = [work.shard for work in results.work()]
    known = {shard: n for shard in results.origins if (n := results.rows_of_same_file(shard)) is not None}
    counted = _worth_counting([shard for shard in shards if shard not in known], columns.format)
    known.update(zip(counted, files.in_parallel(lambda shard: _count(shard, columns), counted), strict=True))
    rows, sizes = Counter[object](), Counter[object]()
    for shard, own in known.items():
        kind = type_and_codec(shard.uri, columns.format)
        rows[kind] += own
        sizes[kind] += shard.size + 1
    total = 0.0
    for shard in shards:
        if not sizes[kind := type_and_codec(shard.uri, columns.format)]:
            return None
        count = known.get(shard, shard.size * rows[kind] / sizes[kind])
        scored = min(count, results.scored_slices(shard) * slice_rows(round(count)))
        total += max(0, count - max(scored, results.answered_rows(shard)))
    return round(total)


def _worth_counting(shards: Sequence[File], form: RowFormat) -> list[File]:
    """One of each type first. Parquet has its count in the footer."""
    firsts = {
        type_and_codec(shard.uri, form): shard for shard in sorted(shards, key=lambda shard: -shard.size) if shard.size
    }
    chosen, size = [], 0
    for shard in dict.fromkeys([*firsts.values(), *shards[:: len(shards) // _COUNTED_SHARDS + 1]]):
        own = shard.size * (type_and_codec(shard.uri, form)[0] != "parquet")
        if size + own <= _COUNTED_BYTES:
            chosen.append(shard)
            size += own
    return chosen


def _count(shard: File, columns: Columns) -> int:
    try:
        return open_checked(shard, columns).index().rows
    except ShardError as error:
        log.warning("%s", error)
        return 0


def _pace(results: ResultsFolder) -> tuple[float, float, int] | None:
    """The seconds that a run takes without any row, those of one worker for a row, and the last run's workers."""
    records = [
        own
        for own in latest_records(results.folder, _RECORDS).values()
        if own.get("fingerprint") == results.fingerprint
    ]
    sample = files.join(results.folder, SAMPLE)
    tried = run.settings if (run := overview(sample).run) else None
    if tried and tried.model_copy(update={"limit": None}).fingerprint == results.fingerprint:
        records[:0] = [
            own for own in latest_records(sample, _RUNS).values() if own.get("fingerprint") == tried.fingerprint
        ]
    runs = [(own["seconds"], work) for own in records if (work := own.get("work")) and work["rows"]][-_RUNS:]
    if not runs:
        return None
    # A worker's steps overlap, so their sum may be more than the run took.
    busy = [
        min(seconds * work["workers"], sum(own for step, own in work["seconds"].items() if step != "loading"))
        for seconds, work in runs
    ]
    idle = [seconds - own / work["workers"] for (seconds, work), own in zip(runs, busy, strict=True)]
    return sum(idle) / len(runs), sum(busy) / sum(work["rows"] for _, work in runs), runs[-1][1]["workers"]
