"""The Ray Data actor that reads, scores and commits slices."""

import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from threading import Lock
from typing import TYPE_CHECKING, Any

import ray

from recam.engine.capacity import Placement
from recam.engine.paths import require_visible
from recam.engine.slice_work import OpenSlice, Order, Terms, commit, open_slice
from recam.engine.subtasks import answer_by_subtask, by_system
from recam.engine.trial import Trial
from recam.engine.witness import Outcome, answer_witnessed
from recam.errors import RecamError, ShardError
from recam.records import Question
from recam.settings import Caches, Hardware
from recam.store import files
from recam.store.slices import SliceReader

if TYPE_CHECKING:
    from recam.systems.chain import Scorer


@dataclass(frozen=True)
class Briefing:
    terms: "ray.ObjectRef[Terms]"
    hardware: Hardware
    paths: list[str]
    caches: Caches
    trial: Trial | None


@dataclass(frozen=True)
class Receipt:
    destination: str
    hardware: dict[str, Any]


class ScoreActor:
    """Takes orders and gives receipts, so rows pass through neither the driver nor the object store.

    Needing no CPU beyond the actors' own, the job cannot starve when they hold all that the cluster has.
    """

    def __init__(self, briefing: Briefing, placement: Placement, witness: Any) -> None:
        # Nothing here may fail, since Ray would report it as a dead actor.
        self._briefing, self._placement, self._witness = briefing, placement, witness
        self._checked_paths = False
        self._reader = SliceReader()
        self._starting = Lock()
        self._started: Scorer | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        outcomes = [outcome for group in batch["orders"] for outcome in self._try(pickle.loads(group))]
        return {"outcome": list(map(pickle.dumps, outcomes))}

    def _try(self, orders: Sequence[Order]) -> list[Receipt | RecamError]:
        # Returned, since whatever is raised counts as a crash.
        try:
            return self._fulfil(orders)
        except RecamError as error:
            return [error]

    def _fulfil(self, orders: Sequence[Order]) -> list[Receipt | RecamError]:
        """The slices' rows are scored together, so that they fill the batches. Each slice commits alone."""
        if not self._checked_paths:
            require_visible(self._briefing.paths)
            self._checked_paths = True
        by_shard = [list(own) for _, own in groupby(orders, lambda order: order.part.shard)]
        # The first shard is the one that the last orders may have left off in.
        readers = [self._reader, *(SliceReader() for _ in by_shard[1:])]
        with ThreadPoolExecutor(files.PARALLEL_REQUESTS) as pool:
            read = [one for own in pool.map(self._read, by_shard, readers) for one in own]
            unreadable: list[Receipt | RecamError] = [one for one in read if isinstance(one, ShardError)]
            if not (slices := [one for one in read if isinstance(one, OpenSlice)]):
                return unreadable
            questions = [question for one in slices for question in one.questions]
            outcomes = iter(self._answer_slices([one.order.destination for one in slices], questions))
            shares = [list(islice(outcomes, len(one.questions))) for one in slices]
            return [*unreadable, *pool.map(self._commit, slices, shares)]

    def _read(self, orders: Sequence[Order], reader: SliceReader) -> list[OpenSlice | ShardError]:
        """Of one shard."""
        slices: list[OpenSlice | ShardError] = []
        for order in orders:
            try:
                slices.append(open_slice(order, reader, self._terms))
            except ShardError as error:
                return [*slices, error]
        return slices

    def _commit(self, opened: OpenSlice, outcomes: Sequence[Outcome]) -> Receipt:
        commit(opened, outcomes, self._terms)
        return Receipt(
            opened.order.destination, {**self._scorer.runtime.describe(), "threads": self._placement.threads}
        )

    def _answer_slices(self, names: list[str], questions: list[Question]) -> list[Outcome]:
        def prove_health() -> None:
            for system in by_system(self._terms.settings, questions):
                if system:
                    self._scorer.exercise(system)

        outcomes = answer_witnessed(self._witness, names, questions, self._answer, prove_health)
        self._scorer.save_summaries()
        return outcomes

    def _answer(self, questions: Sequence[Question]) -> list[Outcome]:
        return answer_by_subtask(self._terms.settings, questions, self._scorer.answer)

    @cached_property
    def _terms(self) -> Terms:
        return ray.get(self._briefing.terms)

    @property
    def _scorer(self) -> "Scorer":
        from recam.engine.worker import start_worker  # the driver imports this module, and needs no torch

        with self._starting:
            briefing = self._briefing
            self._started = self._started or start_worker(briefing.hardware, self._placement, briefing.caches)
            return self._started
