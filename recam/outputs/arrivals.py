"""This module has workers match the shards that arrive in one run, and sets aside those that look damaged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recam.core.errors import RecamError, ShardError
from recam.core.wording import counted
from recam.inputs.readers import is_delimited, is_plain_text
from recam.outputs.facts import NEW
from recam.outputs.matching import Arrival, Matched, Matcher, MatchTask, match, may_have_copies_in
from recam.outputs.parts import files_of
from recam.outputs.results import ResultsFolder
from recam.outputs.row_keys import concat_keys, decode_keys, may_be_mostly_in
from recam.outputs.state import Entries, published_counts
from recam.outputs.stored_rows import DamagedFile
from recam.storage import files
from recam.storage.files import File, RangeReader

# Calls a function with each task and one shared argument, and returns the results or the expected errors. The last
# argument has the files that the tasks read.
RunTasks = Callable[[Callable[[Any, Any], Any], Sequence[Any], Any, Sequence[File]], list[Any]]


def match_arrivals(
    results: ResultsFolder, unreadable: dict[str, ShardError], with_waiting: bool, run_tasks: RunTasks
) -> tuple[list[Arrival], list[Matched]]:
    """Match the rows of the input shards that await publication with the rows that are already stored.

    Return those shards, and for each the counts of its new, published and held rows. A shard that turns out unreadable,
    or looks emptied or cut by accident, is added to `unreadable`, and the others are matched again without it.
    """
    entries = results.entries
    samples = np.unique(decode_keys(*(version.sample for entry in entries.values() for version in entry.versions)))
    withdrawn = {hold.undone_run: hold_id for hold_id, hold in results.log.state.holds.items() if hold.undone_run}
    damaged = frozenset(entries[shard_id].uri for shard_id in results.damaged)
    matcher = Matcher(results.log.data, samples, withdrawn, damaged, results.overwrites, results.removed)
    if results.removed and (published := published_counts(entries)).scored:
        matcher = replace(matcher, usual_rejections=published.rejected / published.scored.total())
    while True:
        arrivals = results.arrivals(unreadable, with_waiting)
        found = _match(arrivals, entries, matcher, run_tasks)
        errors = {}
        for arrival, matched in zip(arrivals, found, strict=True):
            if isinstance(matched, ShardError) and not arrival.has_waited:
                errors[arrival.shard_id] = matched
            elif isinstance(matched, RecamError):
                if isinstance(matched, DamagedFile) and matched.uri.startswith(results.slice_folder):
                    files.delete(matched.uri)  # so that the next run scores it again
                raise matched
            elif not arrival.has_waited and (reason := _accident(arrival, matched, results)):
                errors[arrival.shard_id] = ShardError(arrival.uri, reason)
        if not errors:
            return arrivals, found
        unreadable |= errors


def _match(arrivals: Sequence[Arrival], entries: Entries, matcher: Matcher, run_tasks: RunTasks) -> list[Any]:
    """Have workers match each incoming shard's rows with stored rows, and return a result or error for each.

    Each shard is first matched alone. The shards that rows may have moved between are then matched again together.
    """

    def run(tasks: Sequence[MatchTask]) -> list[Any]:
        earlier = [entry for task in tasks for entry in task.others]
        earlier += [arrival.earlier for task in tasks for arrival in task.arrivals if arrival.earlier]
        stored = [file for entry in earlier for file in files_of(matcher.data, entry.latest)]
        arriving = [file for task in tasks for arrival in task.arrivals for file in arrival.files]
        return run_tasks(match, tasks, matcher, [*stored, *arriving])

    alone = run([MatchTask((arrival,)) for arrival in arrivals])
    if any(isinstance(outcome, RecamError) for outcome in alone):
        return [outcome if isinstance(outcome, RecamError) else outcome[0] for outcome in alone]
    found = {arrival.shard_id: matched for arrival, [matched] in zip(arrivals, alone, strict=True)}
    if task := _joint_task(arrivals, found, entries, matcher):
        [together] = run([task])
        if isinstance(together, RecamError):
            raise together
        found.update(zip((arrival.shard_id for arrival in task.arrivals), together, strict=True))
    return list(found.values())


def _joint_task(
    arrivals: Sequence[Arrival], found: Mapping[str, Matched], entries: Entries, matcher: Matcher
) -> MatchTask | None:
    """Return one row-matching task for all the shards that rows may have moved between.

    Return None if there are no two such shards.
    """
    hits = np.unique(concat_keys(matched.sample_hits for matched in found.values()))
    shrunk = {shard_id for shard_id, matched in found.items() if matched.missing}
    copied = [entries[shard_id] for shard_id in shrunk if entries[shard_id].copied_since is not None]
    related = shrunk | {
        shard_id
        for shard_id, entry in entries.items()
        if entry.uri in matcher.removed
        or (len(hits) and any(may_be_mostly_in(version.sample, hits) for version in entry.versions))
        or (not entry.gone and any(may_have_copies_in(original, entry) for original in copied))
    }
    # A file that waits has no new rows any more, but a table's dropped rows are still looked for in it.
    searching = {shard_id for shard_id, matched in found.items() if NEW in matched.counts or matcher.removed}
    joint = tuple(arrival for arrival in arrivals if arrival.shard_id in related or arrival.shard_id in searching)
    others = tuple(entries[shard_id] for shard_id in sorted(related - found.keys()))
    return MatchTask(joint, others) if related and joint and len(joint) + len(others) > 1 else None


def _accident(arrival: Arrival, matched: Matched, results: ResultsFolder) -> str | None:
    """Return the reason to think that a changed or moved shard was emptied or cut by accident, or None."""
    shard, row_format = results.shards[arrival.shard_id], results.row_format
    if arrival.earlier and arrival.input_version == arrival.earlier.latest.input_version:
        return None
    rows_before = arrival.earlier.latest.counts.rows if arrival.earlier else 0
    if matched.missing and not matched.total.rows:
        return f"it is empty, and had {counted(rows_before, 'row')}"
    # A CSV file that is cut in its last cell still parses.
    has_cut_cell = (
        is_delimited(shard.uri, row_format) and matched.last_alone_is_new and matched.total.rows <= rows_before
    )
    is_cut_copy = not arrival.earlier and matched.last_alone_is_new and matched.total.scored
    is_cut = ((matched.missing or is_cut_copy) and matched.last_is_rejected) or has_cut_cell
    if is_cut and not arrival.is_reread and is_plain_text(shard.uri, row_format) and _lacks_line_break(shard):
        return "it ends in the middle of a row; if it is whole, mend its last row and end it with a line break"
    if matched.missing and not matched.total.scored and (first := matched.first_rejection):
        return f"none of its rows can be scored any more; in row {first.row}, {first.reason}"
    return None


def _lacks_line_break(shard: File) -> bool:
    return RangeReader(shard, shard.size - 1).read() not in (b"\n", b"\r")
