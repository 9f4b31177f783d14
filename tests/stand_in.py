"""A scoring run with no Ray and no model, for tests of the output folder."""

from dataclasses import dataclass

from recam.errors import ShardError
from recam.records import Answer, Question, Rejection
from recam.settings import ScoreSettings
from recam.store.predictions import write_slice
from recam.store.results import Publication, Results
from recam.store.shards import list_shards
from recam.store.slices import SliceReader, cut


@dataclass
class Run:
    slices: int  # that it found to do
    publication: Publication | None


def score_slices(results, subtask=None, stop_after=None, refuse=False):
    """Every answer is option 0. Returns the number of slices to do, and the shards that cannot be read."""
    parts, unreadable = [], []
    for shard in results.shards_to_read():
        try:
            parts += [part for part in cut(shard) if not results.committed(part)]
        except ShardError as error:
            unreadable.append(error)
    results.begin(map(results.destination, parts))
    for part in parts[:stop_after]:
        rows = SliceReader().read(part, subtask)
        rows = [row.rejected("refused") if refuse else row for row in rows]
        answered = [(row, Answer(0, (0.75, 0.25), "test", False)) for row in rows if isinstance(row, Question)]
        rejections = [row for row in rows if isinstance(row, Rejection)]
        write_slice(results.destination(part), part.shard.uri, answered, rejections)
    return len(parts), unreadable


def run(folder, subtask="x", stop_after=None, prune=False, refuse=False):
    shards = list_shards([f"{folder}/in"], f"{folder}/out")
    results = Results(f"{folder}/out", ScoreSettings(systems={}, subtask=subtask, precision="auto"), shards, {})
    slices, unreadable = score_slices(results, subtask, stop_after, refuse)
    if stop_after is not None:
        return Run(slices, None)
    publication = results.publish(prune, unreadable)
    results.complete(publication, [])
    return Run(slices, publication)
