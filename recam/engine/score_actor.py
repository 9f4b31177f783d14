"""The Ray Data actor that reads, scores and commits slices."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING, Any

from recam.engine.capacity import Placement
from recam.engine.paths import require_visible
from recam.engine.subtasks import answer_by_subtask, by_system
from recam.engine.trial import Trial
from recam.engine.witness import Outcome, answer_witnessed
from recam.errors import RecamError
from recam.records import Answer, Question, Rejection
from recam.settings import Caches, Hardware, ScoreSettings
from recam.store.lease import Claim
from recam.store.predictions import read_predictions, write_slice
from recam.store.slices import Slice, SliceReader

if TYPE_CHECKING:
    from recam.systems.chain import Scorer


@dataclass(frozen=True)
class Briefing:
    """What holds for every slice of a run."""

    settings: ScoreSettings
    hardware: Hardware
    paths: list[str]
    caches: Caches
    claim: Claim
    trial: Trial | None


@dataclass(frozen=True)
class Order:
    part: Slice
    destination: str
    only_rejected: bool  # the slice is committed already, and keeps its predictions


@dataclass(frozen=True)
class Receipt:
    destination: str
    hardware: dict[str, Any]


class ScoreActor:
    """Takes an order and gives a receipt, so rows pass through neither the driver nor the object store.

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
        return {"outcome": [pickle.dumps(self._try(pickle.loads(order))) for order in batch["order"]]}

    def _try(self, order: Order) -> Receipt | RecamError:
        # Returned, since whatever is raised counts as a crash.
        try:
            return self._fulfil(order)
        except RecamError as error:
            return error

    def _fulfil(self, order: Order) -> Receipt:
        if not self._checked_paths:
            require_visible(self._briefing.paths)
            self._checked_paths = True
        kept = read_predictions(order.destination) if order.only_rejected else []
        scored = {prediction["row"] for prediction in kept}
        rows = [row for row in self._reader.read(order.part, self._briefing.settings.subtask) if row.row not in scored]
        questions = [row for row in rows if isinstance(row, Question)]
        outcomes = self._answer_slice(order.destination, questions)

        pairs = zip(questions, outcomes, strict=True)
        answered = [(one, outcome) for one, outcome in pairs if isinstance(outcome, Answer)]
        rejections = [row for row in (*rows, *outcomes) if isinstance(row, Rejection)]
        self._briefing.claim.confirm()  # the driver may be stalled, and another run publishing
        write_slice(order.destination, order.part.shard.uri, answered, rejections, kept)
        return Receipt(order.destination, {**self._scorer.runtime.describe(), "threads": self._placement.threads})

    def _answer_slice(self, name: str, questions: list[Question]) -> list[Outcome]:
        def prove_health() -> None:
            for system in by_system(self._briefing.settings, questions):
                if system:
                    self._scorer.exercise(system)

        outcomes = answer_witnessed(self._witness, name, questions, self._answer, prove_health)
        self._scorer.save_summaries()
        return outcomes

    def _answer(self, questions: Sequence[Question]) -> list[Outcome]:
        return answer_by_subtask(self._briefing.settings, questions, self._scorer.answer)

    @property
    def _scorer(self) -> "Scorer":
        from recam.engine.worker import start_worker  # the driver imports this module, and needs no torch

        with self._starting:
            briefing = self._briefing
            self._started = self._started or start_worker(briefing.hardware, self._placement, briefing.caches)
            return self._started
