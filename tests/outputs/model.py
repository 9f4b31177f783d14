"""This model states the rules of results without any files.

A row is an id, and one that begins with `bad` is answered wrongly. Every night has the gate --min-accuracy 0.6.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

REACH = 7  # the publications that can be undone


def is_mostly_in(ids, others):
    return 2 * len(others.intersection(ids)) > len(ids)


@dataclass
class Shard:
    published: list = field(default_factory=list)
    latest: list = field(default_factory=list)  # its rows when it was last read
    waits: str | None = None  # "lost" or "undone"
    lost: int = 0
    night: int | None = None  # that last changed what is published of it
    arrivals: list = field(default_factory=list)  # the nights that have published a version of it


@dataclass
class Hold:
    rows: int = 0
    can_pass: bool = True


@dataclass
class Results:
    system: str = "system0"
    shards: dict = field(default_factory=dict)
    held: dict = field(default_factory=dict)  # the hold of each held row
    published_by: dict = field(default_factory=dict)  # the night of each row

    def rows(self):
        return {id for shard in self.shards.values() for id in shard.published + shard.latest}

    def nights(self):
        return {name: shard.night for name, shard in self.shards.items() if shard.published}

    def view(self):
        return sorted((name, id, self.system) for name, shard in self.shards.items() for id in shard.published)


@dataclass
class Model:
    inputs: dict = field(default_factory=dict)
    broken: set = field(default_factory=set)  # the inputs that cannot be read
    unlabelled: set = field(default_factory=set)
    now: Results = field(default_factory=Results)
    earlier: list = field(default_factory=list)  # the night of each publication, and the results before it
    nights: count = field(default_factory=count)

    def night(self, prune=False, accept=False):
        """Apply one nightly run to the results, and return its exit code."""
        before, night, corpus = deepcopy(self.now), next(self.nights), self.corpus()
        self._judge([id for ids in corpus.values() for id in ids], accept)
        for name, ids in corpus.items():
            self._publish_or_wait(name, ids, corpus, accept, night)
        self._leave_originals(corpus, night)
        if prune and not self.broken:
            shards = [shard for name, shard in self.now.shards.items() if name in corpus]
            copied = {id for shard in shards for id in shard.latest} - {
                id for shard in shards for id in shard.published
            }
            self.now.shards = {
                name: shard for name, shard in self.now.shards.items() if name in corpus or copied & {*shard.published}
            }
        if self.now.nights() != before.nights():
            self.earlier = [(night, before), *self.earlier][:REACH]
        return 3 if self.held() or self.waiting() else 2 if self.broken else 0

    def corpus(self):
        """Return each shard's ids. A shard that cannot be read has those that it had when it was last read."""
        readable = {name: ids for name, ids in self.inputs.items() if name not in self.broken}
        return readable | {name: self.now.shards[name].latest for name in self.broken}

    def held(self):
        return sum(id in self.now.held for ids in self.corpus().values() for id in ids)

    def all_results(self):
        return [self.now, *(results for _, results in self.earlier)]

    def lose_labels(self, ids):
        self.unlabelled.update(ids)
        for id in ids:
            self.now.held[id].can_pass = False

    def waiting(self):
        return any(shard.waits for name, shard in self.now.shards.items() if name in self.inputs)

    def passes(self, ids):
        labelled = [id for id in ids if id not in self.unlabelled]
        return sum(id.startswith("good") for id in labelled) >= 0.6 * len(labelled)

    def _judge(self, present, accept):
        """Judge the new rows together, and again each hold that has shrunk, unless a row of it has lost its label."""
        held, known = self.now.held, self.now.rows()
        for hold in {id(hold): hold for hold in held.values()}.values():
            rows = [row for row in present if held.get(row) is hold]
            if accept or (len(rows) < hold.rows and hold.can_pass and self.passes(rows)):
                for row in rows:
                    held.pop(row, None)
            hold.rows = len(rows)
        new = [row for row in present if row not in known]
        for row in new:
            held.pop(row, None)
            self.now.published_by.pop(row, None)
        if not self.passes(new):
            held |= dict.fromkeys(new, Hold(len(new)))

    def _publish_or_wait(self, name, ids, corpus, accept, night):
        """Publish a shard without its held rows, unless that gains nothing, loses most of it or was undone."""
        shard = self.now.shards.setdefault(name, Shard())
        if ids == shard.latest == shard.published and not shard.waits:
            return
        passing = [id for id in ids if id not in self.now.held]
        lost = len(set(shard.published) - {id for others in corpus.values() for id in others})
        if accept and shard.waits and (lost <= shard.lost or (shard.waits == "undone" and ids == shard.latest)):
            shard.waits = None
        elif shard.waits == "undone":
            shard.waits = "undone" if ids == shard.latest or lost else None
        else:
            shard.waits = "lost" if 2 * lost > len(shard.published) else None
        shard.latest, shard.lost = list(ids), lost
        if not shard.waits and (passing == ids or set(passing) - set(shard.published)):
            shard.published, shard.night = passing, shard.night if passing == shard.published else night
            shard.arrivals.append(night)
            self.now.published_by = dict.fromkeys(passing, night) | self.now.published_by

    def _leave_originals(self, corpus, night):
        """Remove each row from a shard that has it no longer, once a copy is published.

        Rows leave a gone shard only if most of them have copies.
        """
        shards = self.now.shards
        for name, shard in list(shards.items()):
            later = [
                other
                for other_name, other in shards.items()
                if other_name != name and (other_name in corpus or other.arrivals[-1:] > shard.arrivals[-1:])
            ]
            copied = {id for other in later for id in other.latest}
            published = {id for other in later for id in other.published if id in other.latest}
            staying = [id for id in shard.published if id in corpus.get(name, ()) or id not in published]
            if staying != shard.published and (name in corpus or is_mostly_in(shard.published, copied)):
                shard.published, shard.night = staying, night
            if name not in corpus and is_mostly_in(shard.latest, copied):
                shard.latest = [id for id in shard.latest if id not in copied or id in shard.published]
            if name not in corpus and not shard.published and not shard.latest:
                del shards[name]

    def overwrite(self, system, prune):
        """Replace the results with those of another system, and return the exit code.

        Call it only while no row is held or waits, and after a night on the same inputs.
        """
        if self.broken or (not prune and any(self.now.shards[name].published for name in self.gone())):
            return 2
        present = [id for ids in self.inputs.values() for id in ids]
        if system == "poor" or not self.passes(present):
            return 3
        night = next(self.nights)
        self.earlier = [(night, self.now), *self.earlier][:REACH]
        shards = {name: Shard(list(ids), list(ids), night=night) for name, ids in self.inputs.items()}
        self.now = Results(system, shards, {}, dict.fromkeys(present, night))
        return 0

    def gone(self):
        return self.now.shards.keys() - self.inputs.keys()

    def rollback(self):
        """Publish what was published before. The rows that the undone night brought are held, and cannot pass."""
        night, before = self.earlier.pop(0)
        if before.system != self.now.system:
            self.now = before
            return
        withdrawn = [id for id, by in self.now.published_by.items() if by == night]
        self.now.held |= dict.fromkeys(withdrawn, Hold(can_pass=False))
        self.now.published_by = {id: by for id, by in self.now.published_by.items() if by != night}
        for name in self.now.shards.keys() | before.shards.keys():
            shard, then = self.now.shards.get(name), before.shards.get(name, Shard())
            if not shard:
                self.now.shards[name] = then
            elif shard.night != then.night:
                shard.waits = "undone" if night in shard.arrivals else then.waits
                shard.published, shard.night = then.published, then.night
