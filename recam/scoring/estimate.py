"""--dry-run estimates the rows, time and cost of a run before it starts."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class _Pace(NamedTuple):
    start_seconds: float  # that a run takes without any row
    row_seconds: float  # that one worker takes for a row
    workers: int  # of the last run


def estimate(results: ResultsFolder, columns: Columns, workers: int | None, price: float | None) -> dict[str, Any]:
    """Estimate the rows, seconds and cost of a run. A figure that cannot be told is None."""
    rows, pace = _rows_left(results, columns), _pace(results)
    if rows is None or not pace:
        return {"rows": rows, "seconds": None, "workers": workers, "cost": None}
    workers = workers or pace.workers
    seconds = pace.start_seconds + rows * pace.row_seconds / workers if rows else 0
    cost = None if price is None else round(price * workers * seconds / 3600, 4)
    return {"rows": rows, "seconds": round(seconds, 1), "workers": workers, "cost": cost}


def lost_rows(results: ResultsFolder, columns: Columns) -> dict[str, int]:
    """Return, by input file, the least number of already published answers that a new run would lose.

    Answers are lost if the file has become shorter, or if their subtask no longer has a system. Files that lose none
    are left out.
    """
    published = {
        shard: entry.published.counts
        for shard, origin in results.outdated.items()
        if (entry := results.entries.get(origin.shard_id)) and entry.published
    }

    def lost(shard: File) -> int:
        counts, settings = published[shard], results.settings
        unanswered = sum(
            rows for name, rows in counts.scored.items() if not settings.system_for(settings.subtask or name)
        )
        is_changed = (
            results.entries[results.origins[shard].shard_id].latest.input_version != results.origins[shard].version
        )
        rows = _count(shard, columns) if is_changed else 0  # an empty or unreadable shard keeps its results
        return max(unanswered, counts.input_rows - rows if rows else 0)

    losses = zip(published, files.in_parallel(lost, published), strict=True)
    return {shard.uri: rows for shard, rows in losses if rows}


def _rows_left(results: ResultsFolder, columns: Columns) -> int | None:
    """Estimate how many rows a run has still to score.

    A few shards are counted. Any other is taken to have as many rows in a byte as the known ones of its type.
    """
    shards = [work.shard for work in results.work()]
    known = {shard: n for shard in results.origins if (n := results.rows_of_same_file(shard)) is not None}
    counted = _worth_counting([shard for shard in shards if shard not in known], columns.format)
    known.update(zip(counted, files.in_parallel(lambda shard: _count(shard, columns), counted), strict=True))
    rows, sizes = Counter[object](), Counter[object]()
    for shard, known_rows in known.items():
        kind = type_and_codec(shard.uri, columns.format)
        rows[kind] += known_rows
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
    """Choose a few input files whose rows are counted to estimate a run's size, starting with one of each file type."""
    firsts = {
        type_and_codec(shard.uri, form): shard for shard in sorted(shards, key=lambda shard: -shard.size) if shard.size
    }
    chosen, size = [], 0
    for shard in dict.fromkeys([*firsts.values(), *shards[:: len(shards) // _COUNTED_SHARDS + 1]]):
        if type_and_codec(shard.uri, form)[0] == "parquet":  # its footer has the count
            chosen.append(shard)
        elif size + shard.size <= _COUNTED_BYTES:
            chosen.append(shard)
            size += shard.size
    return chosen


def _count(shard: File, columns: Columns) -> int:
    try:
        return open_checked(shard, columns).index().rows
    except ShardError as error:
        log.warning("%s", error)
        return 0


def _pace(results: ResultsFolder) -> _Pace | None:
    """Return the start-up seconds, the seconds for a row and the number of workers of recent runs with these settings.

    A trial run with --limit counts among them. The result is None if there are no such runs.
    """
    records = _records_with(results.fingerprint, results.folder, _RECORDS)
    sample_folder = files.join(results.folder, SAMPLE)
    sample = overview(sample_folder).run
    if sample and sample.settings.model_copy(update={"limit": None}).fingerprint == results.fingerprint:
        records = _records_with(sample.settings.fingerprint, sample_folder, _RUNS) + records
    runs = [record for record in records if (record.get("work") or {}).get("rows")][-_RUNS:]
    if not runs:
        return None
    all_busy = all_idle = 0.0
    for run in runs:
        workers, steps = run["work"]["workers"], run["work"]["seconds"]
        # A worker's steps overlap, so their sum may be more than the run took.
        busy = min(run["seconds"] * workers, sum(seconds for step, seconds in steps.items() if step != "loading"))
        all_busy += busy
        all_idle += run["seconds"] - busy / workers
    rows = sum(run["work"]["rows"] for run in runs)
    return _Pace(all_idle / len(runs), all_busy / rows, runs[-1]["work"]["workers"])


def _records_with(fingerprint: str, folder: str, count: int) -> list[dict[str, Any]]:
    return [record for record in latest_records(folder, count).values() if record.get("fingerprint") == fingerprint]
