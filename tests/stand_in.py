"""A scoring run with no Ray and no model, for tests of the output folder."""

import json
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


def told(says=0, label=0, sure=0.75, by="test", top=(), words=0, **fields):
    """An input row that tells `as_told` what to answer."""
    told = json.dumps([says, sure, by, top], separators=(",", ":"))
    return {
        "article": told + " word" * words,
        "question": "A @placeholder.",
        "options": ["a", "b"],
        "label": label,
        **fields,
    }


def as_told(question):
    says, sure, by, top = json.loads(question.passage.split()[0])
    return Answer(says, (sure, 1 - sure)[:: -1 if says else 1], None if says is None else by, False, None, tuple(top))


def option_0(question):
    return Answer(0, (0.75, 0.25), "test", False)


def score_slices(results, subtask=None, stop_after=None, refuse=False, answer=option_0):
    """Returns the number of slices to do, and the shards that cannot be read."""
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
        answered = [(row, answer(row)) for row in rows if isinstance(row, Question)]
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
