"""These stand-ins run the scoring job with no Ray and no model, for tests of the output folder."""

import itertools
import json
from contextlib import contextmanager
from unittest import mock

from recam.core.errors import RecamError, ShardError
from recam.core.records import Answer
from recam.inputs.slices import SliceReader
from recam.scoring.slice_tasks import open_slice, plan_shard
from recam.storage import files
from tests.helpers import read_json, read_predictions, recam, write_rows

HARDWARE = {"device": "a stand-in", "precision": "none", "threads": 1, "workers": 1}


def told(says=0, label=0, sure=0.75, by="test", top=(), words=0, **fields):
    """Return an input row whose passage tells `as_told` what to answer."""
    instruction = json.dumps([says, sure, by, top], separators=(",", ":"))
    return {
        "article": instruction + " word" * words,
        "question": "A @placeholder.",
        "options": ["a", "b"],
        "label": label,
        **fields,
    }


def as_told(question):
    says, sure, by, top = json.loads(question.passage.split()[0])
    probabilities = (1 - sure, sure) if says else (sure, 1 - sure)
    return Answer(says, probabilities, None if says is None else by, False, None, tuple(top))


def option_0(question):
    return Answer(0, (0.75, 0.25), "test", False)


def score_slices(results, shared, answer=option_0, stop_after=None, committed=lambda questions: None):
    """Plan and score all missing slices in this process, and return the errors of the unreadable shards."""
    results.begin()
    tasks, unreadable, reusable = [], [], results.reusable()
    for work in results.work():
        try:
            tasks += plan_shard(work, (reusable, shared))
        except ShardError as error:
            unreadable.append(error)
    for task in tasks[:stop_after]:
        opened = open_slice(task, SliceReader(), shared)
        asked = []
        while opened.questions or opened.rest:
            asked += opened.questions
            opened.settle(list(map(answer, opened.questions)), shared)
            if opened.rest:
                opened.read_on(shared)
        opened.commit(shared)
        committed(asked)
    if stop_after is not None:
        raise RecamError("The cluster is gone.")
    return unreadable


def rows(prefix, count, label=0):
    """Return `count` distinct input rows, whose ids are `prefix` followed by a number."""
    ids = (f"{prefix}{number}" for number in range(count))
    return [
        {"id": id, "article": id, "question": f"{id} @placeholder.", "options": ["a", "b"], "label": label}
        for id in ids
    ]


def ids(*parts):
    return sorted(row["id"] for part in parts for row in part)


class Corpus:
    """A `Corpus` runs `recam nightly` from FOLDER/in to FOLDER/out with a stand-in model, and reads the results.

    A model is a name: `poor` answers option 1, `mute` rejects every row, `only 2` rejects all but subtask 2, and any
    other answers option 0.
    """

    def __init__(self, folder, models):
        self.folder, self.input, self.output, self._models = folder, f"{folder}/in", f"{folder}/out", models
        self.asked = []  # the ids that the last run's model has answered

    def write(self, name, rows):
        return write_rows(f"{self.input}/{name}", rows)

    def run(self, *flags, model="good", code=0, stop_after=None, inputs=None):
        def answer(question):
            if model == "mute" or (model == "only 2" and question.subtask != "2"):
                return question.rejected("refused")
            return Answer(1, (0.25, 0.75), model, False) if model == "poor" else Answer(0, (0.75, 0.25), model, False)

        def score_shards(_job, results, shared, *_):
            def note(questions):
                self.asked += [question.id for question in questions]

            return [HARDWARE], score_slices(results, shared, answer, stop_after, note)

        self.asked = []
        with mock.patch("recam.scoring.pool.score_shards", score_shards):
            command = ["nightly", *(inputs or [self.input]), "--output", self.output, "--model", self.model(model)]
            finished = recam(*command, *flags)
        assert code is None or finished.code == (1 if stop_after is not None else code), finished.err
        return finished

    def model(self, name):
        folder = self._models / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"name": name}))
        return folder

    def rollback(self, *flags, code=0):
        finished = recam("rollback", self.output, *flags)
        assert code is None or finished.code == code, finished.err
        return finished

    def predictions(self):
        """Return the rows in predictions/, as plain pyarrow reads them."""
        return read_predictions(self.output) if files.walk(f"{self.output}/predictions") else []

    def published(self):
        return ids(self.predictions())

    def answered_by(self):
        return {row["decided_by"] for row in self.predictions()}

    def metrics(self):
        return read_json(f"{self.output}/metrics.json")

    def held(self):
        return sum(hold["rows"] for hold in self.metrics().get("held", []))

    def record(self):
        return read_json(files.walk(f"{self.output}/history")[-1].uri)


@contextmanager
def dying(after):
    """Make every change to a file fail after the first `after`, as if the process were killed.

    The lease can still be released, so that the next run need not wait for it to expire.
    """
    changes, state = itertools.count(), mock.Mock(died=False)

    def mortal(change):
        def changing(*arguments):
            if not str(arguments[0]).endswith("/lease.json") and next(changes) >= after:
                state.died = True
                raise RecamError("killed")
            return change(*arguments)

        return changing

    changing = ("write", "replace_if", "copy", "duplicate", "move", "delete", "delete_all")
    with mock.patch.multiple(files, **{name: mortal(getattr(files, name)) for name in changing}):
        yield state
