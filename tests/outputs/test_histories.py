"""These tests play random histories of a corpus, and compare what is published with a model of the rules."""

import os
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random
from unittest import mock

import pytest

import recam as library
from recam.core.errors import RecamError
from recam.outputs.log import LOG, Log
from recam.storage import files
from tests.helpers import recam
from tests.outputs.model import Model
from tests.stand_in import Corpus, dying, rows

GATE = ("--min-accuracy", 0.6)
HISTORIES = int(os.environ.get("RECAM_HISTORIES", 10))  # on a disk, and a sixth as many in S3
STEPS = 12


class History:
    def __init__(self, corpus, seed):
        self.corpus, self.random, self.model, self.numbers = corpus, Random(seed), Model(), count(1)
        self.asked, self.links = Counter(), {}

    def run(self):
        self.write("first.jsonl", self.new_rows("good"))
        self.night()
        weights = {
            self.edit: 8,
            self.regroup: 4,
            self.lose_labels: 1,
            self.accept: 2,
            self.overwrite: 1,
            self.roll_back: 2,
            self.vacuum: 0.5,
            self.wake_a_stale_driver: 1,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            print(step.__name__)
            step()

    def edit(self):
        """Change or add a few shards, and run a night. Its new rows are all good or all bad."""
        quality, inputs = self.random.choice(["good", "good", "bad"]), self.model.inputs
        names = self.random.sample(sorted(inputs), self.random.randint(0, min(2, len(inputs))))
        for name in names:
            self.change(name, quality)
        if self.random.random() < 0.5 or not names:
            self.write(self.new_name(), self.new_rows(quality))
        self.night(prune=self.random.random() < 0.25)

    def change(self, name, quality):
        model, uri = self.model, f"{self.corpus.input}/{name}"
        kinds = ["append", "append", "rewrite", "shorten", "move", "rotate", "link"]
        kinds += ["expire", "empty", "cut"] if len(model.inputs.keys() - model.broken) > 1 else []
        kind = "restore" if name in model.broken else self.random.choice(kinds)
        print(" ", kind, name, quality)
        if kind in ("append", "rewrite", "shorten", "restore"):
            ids = model.inputs[name]
            kept = {"rewrite": [], "shorten": ids[: self.random.randint(1, len(ids))]}.get(kind, ids)
            self.write(name, kept + (self.new_rows(quality) if kind in ("append", "rewrite") else []))
            model.broken.discard(name)
        elif kind in ("empty", "cut"):
            content = files.read(uri).rstrip()
            stops = [stop for stop in range(1, len(content)) if b"\n" not in content[stop - 1 : stop + 1]]
            files.write(uri, content[: self.random.choice(stops)] if kind == "cut" else b"")
            model.broken.add(name)
        elif kind in ("move", "rotate"):
            self.write(self.new_name(), self.delete(name))
            if kind == "rotate":
                self.write(name, self.new_rows(quality))
        elif kind == "expire":
            self.delete(name)
        elif not files.is_s3(uri) and name not in self.links:
            self.links[name] = Path(self.corpus.input, f"0-link-{name}")
            self.links[name].symlink_to(name)

    def regroup(self):
        """Compact, split or reshuffle some shards, with the copy and the deletion in either order."""
        whole = sorted(self.model.inputs.keys() - self.model.broken)
        names = self.random.sample(whole, self.random.randint(1, min(3, len(whole))))
        ids = [id for name in names for id in self.model.inputs[name]]
        self.random.shuffle(ids)
        orders = ["together", "same names", "copy first", *(["deletion first"] if len(names) < len(whole) else [])]
        order, pieces = self.random.choice(orders), self.random.randint(1, min(3, len(ids)))
        targets = names if order == "same names" else [self.new_name() for _ in range(pieces)]
        print(" ", order, names, targets)
        if order != "copy first":
            for name in names:
                self.delete(name)
        if order == "deletion first":
            self.night()
        for place, name in enumerate(targets):
            self.write(name, ids[place :: len(targets)])
        if order == "copy first":
            self.night()
            for name in names:
                self.delete(name)
        self.night(prune=self.random.random() < 0.25)

    def lose_labels(self):
        model = self.model
        for name in sorted(model.inputs.keys() - model.broken):
            published = {
                id for results in model.all_results() for shard in results.shards.values() for id in shard.published
            }
            if held := [id for id in model.inputs[name] if id in model.now.held and id not in published]:
                model.lose_labels(held)
                self.write(name, model.inputs[name])
        self.night()

    def accept(self):
        self.night(accept=True)

    def overwrite(self):
        self.night(accept=True)
        system, prune = self.random.choice(["poor", f"system{next(self.numbers)}"]), self.random.random() < 0.7
        if self.model.held() or self.model.waiting() or self.model.unlabelled:
            return
        flags = ["--overwrite", *(["--prune"] if prune else [])]
        if system == "poor":
            if not any(id.startswith("good") for ids in self.model.inputs.values() for id in ids):
                return
            flags += ["--min-accuracy", 1]
        self.step(flags, lambda: self.model.overwrite(system, prune), system)

    def roll_back(self):
        for _ in range(self.random.randint(1, 3)):
            if not self.model.earlier:
                assert "nothing to roll back" in self.corpus.rollback(code=2).err
                break
            before = self.view()
            assert recam("rollback", self.corpus.output, "--dry-run").code == 0 and self.view() == before
            self.model.rollback()
            self.corpus.rollback()
            assert self.view() == self.model.now.view()
            self.asked.clear()  # the system that comes back has not seen the later rows
        self.night()

    def vacuum(self):
        assert recam("vacuum", self.corpus.output).code == 0
        self.model.earlier = []
        assert self.view() == self.model.now.view()

    def wake_a_stale_driver(self):
        """Delay a driver's last commit until another run has taken over and finished, and check that it is refused."""
        self.write(self.new_name(), self.new_rows("good"))
        late, replace_if, commits = [], files.replace_if, count()

        def delayed(uri, content, version):
            if uri.endswith(LOG) and next(commits):
                late.append((uri, content, version))
                raise RecamError("no answer")
            return replace_if(uri, content, version)

        with mock.patch.object(files, "replace_if", delayed):
            self.score((), self.model.now.system, 1)
        self.write(self.new_name(), self.new_rows("good"))
        self.night()
        [write] = late
        assert not files.write_if(*write) and self.view() == self.model.now.view()

    def night(self, prune=False, accept=False):
        flags = [*(["--prune"] if prune else []), *(["--accept"] if accept else [])]
        self.step(flags, lambda: self.model.night(prune, accept), self.model.now.system)

    def step(self, flags, advance, system):
        before = self.model.now.view()
        code = advance()
        print("night", flags, system, code, self.model.inputs)
        if before and self.random.random() < 0.4:
            with dying(self.random.randrange(25)) as process:
                finished = self.score(flags, system, None)
            assert finished.code == code or (process.died and "killed" in finished.err), finished.err
            assert self.whole_view() in (before, self.model.now.view())
        self.score(flags, system, code)
        assert (self.view(), self.held()) == (self.model.now.view(), self.model.held())

    def score(self, flags, system, code):
        finished = self.corpus.run(*GATE, *flags, model=system, code=code)
        self.asked.update((system, id) for id in self.corpus.asked if system != "poor")
        assert set(self.asked.values()) <= {1}
        return finished

    def held(self):
        entries = Log.read(self.corpus.output).entries().values()
        return sum(rows for entry in entries if not entry.gone for rows in entry.held.values())

    def whole_view(self):
        found = library.read_predictions(self.corpus.output).to_pylist()
        return sorted((files.basename(row["source"]), row["id"], row["decided_by"]) for row in found)

    def view(self):
        found, metrics = self.corpus.predictions(), self.corpus.metrics()
        right = sum(row["id"].startswith("good") and row["label"] is not None for row in found)
        assert len(found) == metrics["rows"]["read"]
        assert sum(subtask["correct"] for subtask in metrics["subtasks"].values()) == right
        view = sorted((files.basename(row["source"]), row["id"], row["decided_by"]) for row in found)
        assert view == self.whole_view()
        return view

    def new_name(self):
        return f"{next(self.numbers)}.jsonl"

    def new_rows(self, quality):
        return [f"{quality}{next(self.numbers)}-" for _ in range(self.random.randint(1, 5))]

    def write(self, name, ids):
        self.model.inputs[name] = ids
        labels = (-1 if id in self.model.unlabelled else int(id.startswith("bad")) for id in ids)
        self.corpus.write(name, [rows(id, 1, label)[0] | {"id": id} for id, label in zip(ids, labels, strict=True)])

    def delete(self, name):
        if name in self.links:
            self.links.pop(name).unlink()
        files.delete(f"{self.corpus.input}/{name}")
        return self.model.inputs.pop(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "seed"),
    [*(("disk", seed) for seed in range(HISTORIES)), *(("s3", HISTORIES + seed) for seed in range(HISTORIES // 6))],
    indirect=["folder"],
)
def test_no_row_is_lost_doubled_or_misreported(folder, seed, tmp_path_factory, monkeypatch):
    for module in ("slices", "readers.base"):
        monkeypatch.setattr(f"recam.inputs.{module}.ROW_STEP", 4)
    for module in ("job", "maintenance"):
        monkeypatch.setattr(f"recam.scoring.{module}.report_quietly", lambda _: None)
    History(Corpus(folder, tmp_path_factory.mktemp("models")), seed).run()
