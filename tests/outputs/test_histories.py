"""Random histories of a corpus, against a model of what should be published that knows nothing of files."""

import os
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from random import Random

import pytest

from recam.outputs.runs import FinishedRun
from recam.storage import files
from tests.stand_in import Corpus, dying, rows

GATE = ("--min-accuracy", 0.6)
HISTORIES = int(os.environ.get("RECAM_HISTORIES", 12))  # on a disk, and a sixth as many in S3
NIGHTS = 8


@dataclass
class Model:
    """Rows are ids. One that begins with `bad` is answered wrongly by every system."""

    inputs: dict = field(default_factory=dict)
    broken: set = field(default_factory=set)
    published: dict = field(default_factory=dict)  # by shard
    held: set = field(default_factory=set)
    system: str = "system0"

    def night(self, moved, prune, accept):
        """Returns the exit code. Tonight's new rows are all good or all bad."""
        for old, new in moved.items():
            self.published[new] = self.published.pop(old, [])
        known = {id for own in self.published.values() for id in own} | self.held
        present = {id for own in self.inputs.values() for id in own}
        new_bad = {id for id in present - known if id.startswith("bad")}
        self.held = (set() if accept else self.held & present) | new_bad
        for name, own in self.inputs.items():
            passed = [id for id in own if id not in self.held]
            if passed == own or name in moved.values() or set(passed) - set(self.published.get(name, [])):
                self.published[name] = passed
        if prune and not self.broken:
            self.published = {name: own for name, own in self.published.items() if name in self.inputs}
        return 3 if self.held else 2 if self.broken else 0

    def overwrite(self, system):
        present = [id for own in self.inputs.values() for id in own]
        if self.broken:
            return 2
        if system == "poor" or self.held or sum(id.startswith("good") for id in present) / len(present) < 0.6:
            return 3
        self.published, self.held, self.system = deepcopy(self.inputs), set(), system
        return 0

    def view(self):
        return sorted((name, id, self.system) for name, own in self.published.items() for id in own)


class History:
    def __init__(self, corpus, seed):
        self.corpus, self.random, self.model, self.numbers = corpus, Random(seed), Model(), count(1)
        self.asked, self.links = Counter(), {}

    def run(self):
        self.write("first.jsonl", self.new_rows("good"))
        self.step((), lambda: self.model.night({}, False, False))
        for _ in range(NIGHTS):
            self.random.choices([self.changes, self.accept, self.overwrite], [6, 1, 1])[0]()
        self.late_rollback()

    def changes(self):
        quality, prune, moved = self.random.choice(["good", "good", "bad"]), self.random.random() < 0.25, {}
        names = self.random.sample(sorted(self.model.inputs), self.random.randint(0, min(2, len(self.model.inputs))))
        for name in names:
            self.change(name, quality, moved)
        if self.random.random() < 0.5 or not names:
            self.write(f"{next(self.numbers)}.jsonl", self.new_rows(quality))
        self.step(("--prune",) * prune, lambda: self.model.night(moved, prune, False))

    def change(self, name, quality, moved):
        model, uri = self.model, f"{self.corpus.input}/{name}"
        kinds = [
            "append",
            "append",
            "rewrite",
            "empty",
            "cut",
            "move",
            "rotate",
            "link",
            *["delete"] * (len(model.inputs) > 1),
        ]
        kind = "restore" if name in model.broken else self.random.choice(kinds)
        print(kind, name, quality)
        if kind in ("move", "rotate", "delete") and name in self.links:
            self.links.pop(name).unlink()
        if kind in ("append", "rewrite", "restore"):
            kept = [] if kind == "rewrite" else model.inputs[name]
            self.write(name, kept + ([] if kind == "restore" else self.new_rows(quality)))
            model.broken.discard(name)
        elif kind in ("empty", "cut"):
            content = files.read(uri).rstrip()
            stop = self.random.choice(
                [stop for stop in range(1, len(content)) if b"\n" not in content[stop - 1 : stop + 1]]
            )
            files.write(uri, content[:stop] if kind == "cut" else b"")
            model.broken.add(name)
        elif kind in ("move", "rotate"):
            moved[name] = f"{next(self.numbers)}.jsonl"
            files.move(uri, f"{self.corpus.input}/{moved[name]}")
            model.inputs[moved[name]] = model.inputs.pop(name)
            if kind == "rotate":
                self.write(name, self.new_rows(quality))
        elif kind == "delete":
            files.delete(uri)
            del model.inputs[name]
        elif not files.is_s3(uri) and name not in self.links:
            self.links[name] = Path(self.corpus.input, f"0-link-{name}")
            self.links[name].symlink_to(name)

    def accept(self):
        self.step(("--accept",), lambda: self.model.night({}, False, True))

    def overwrite(self):
        system = self.random.choice(["poor", f"system{next(self.numbers)}", f"system{next(self.numbers)}"])
        flags = ("--overwrite", *("--min-accuracy", 1, "--max-rejected", 0) * (system == "poor"))
        if system != "poor" or any(id.startswith("good") for own in self.model.inputs.values() for id in own):
            self.step(flags, lambda: self.model.overwrite(system), system)

    def step(self, flags, advance, system=None):
        old, code = self.model.view(), advance()
        new, system = self.model.view(), system or self.model.system
        print("night", flags, system, code)
        if old and self.random.random() < 0.4:
            with dying(self.random.randrange(30)):
                self.night(flags, system, None)
            assert self.view() in (old, new)
        self.night(flags, system, code)
        assert (self.view(), self.corpus.held()) == (new, len(self.model.held))
        can_be_redone = not ("--accept" in flags and self.model.broken)  # withdrawn rows wait for their shard
        if set(old) - set(new) and can_be_redone and self.random.random() < 0.5:
            print("rollback")
            self.corpus.rollback()
            assert set(old) <= set(self.view())
            if "--accept" not in flags:
                assert self.view() == old
            self.night(flags, system, None)
            if "--accept" in flags or self.view() != new:  # the rows that it has withdrawn are new to the gates again
                self.night((*flags, "--accept"), system, None)
                self.model.night({}, False, True)
            assert self.view() == self.model.view()

    def late_rollback(self):
        """Of whatever was last replaced, with any number of nights since."""
        if self.corpus.rollback(code=None).code:
            return
        self.view()
        self.asked.clear()
        [model] = FinishedRun.open(self.corpus.output).settings.models
        for name in list(self.model.broken):
            self.change(name, "good", {})
        self.corpus.run("--accept", model=files.basename(model.name), code=None)
        self.corpus.run("--accept", "--prune", model=files.basename(model.name))
        assert [one[:2] for one in self.view()] == sorted(
            (name, id) for name, own in self.model.inputs.items() for id in own
        )

    def night(self, flags, system, code):
        self.corpus.run(*GATE, *flags, model=system, code=code)
        self.asked.update((system, id) for id in self.corpus.asked if system != "poor")
        assert set(self.asked.values()) <= {1}

    def view(self):
        run = FinishedRun.open(self.corpus.output)
        found = self.corpus.predictions()
        good = sum(row["id"].startswith("good") for row in found)
        assert len({row["id"] for row in found}) == len(found) == run.metrics["rows"]["read"]
        assert sum(own["correct"] for own in run.metrics["subtasks"].values()) == good
        return sorted((files.basename(row["source"]), row["id"], row["decided_by"]) for row in found)

    def new_rows(self, quality):
        return [f"{quality}{next(self.numbers)}-" for _ in range(self.random.randint(1, 5))]

    def write(self, name, ids):
        self.model.inputs[name] = ids
        self.corpus.write(name, [rows(id, 1, label=int(id.startswith("bad")))[0] | {"id": id} for id in ids])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "seed"),
    [*(("disk", seed) for seed in range(HISTORIES)), *(("s3", HISTORIES + seed) for seed in range(HISTORIES // 6))],
    indirect=["folder"],
)
def test_no_row_is_lost_doubled_or_misreported(folder, seed, tmp_path_factory, monkeypatch):
    for module in ("slices", "readers.base"):
        monkeypatch.setattr(f"recam.inputs.{module}.ROW_STEP", 4)
    monkeypatch.setattr("recam.scoring.job._report", lambda _: None)
    History(Corpus(folder, tmp_path_factory.mktemp("models")), seed).run()
