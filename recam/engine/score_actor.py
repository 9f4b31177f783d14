"""The Ray Data actor that reads, scores and commits slices."""

import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recam.engine.capacity import Placement
from recam.engine.paths import require_visible
from recam.engine.worker import start_worker
from recam.errors import RecamError
from recam.records import Answer, Question, Rejection
from recam.settings import Hardware, ScoreSettings, SystemSpec
from recam.store.predictions import write_slice
from recam.store.slices import Slice, read_slice
from recam.systems.chain import Scorer

SLICES_AT_ONCE = 2


@dataclass(frozen=True)
class Order:
    part: Slice
    destination: str


@dataclass(frozen=True)
class Receipt:
    rows: int
    hardware: dict[str, Any]


class ScoreActor:
    """Takes an order and gives a receipt, so rows pass through neither the driver nor the object store.

    It works on two slices at once: one has the models, while the other is being read or written. Needing no
    CPU beyond the actors' own, the job cannot starve when they hold all that the cluster has.
    """

    def __init__(self, settings: ScoreSettings, hardware: Hardware, placement: Placement, paths: list[str]) -> None:
        # Nothing here may fail, since Ray would report it as a dead actor.
        self._settings, self._hardware, self._placement, self._paths = settings, hardware, placement, paths
        self._model_thread = ThreadPoolExecutor(1)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps(self._try(pickle.loads(order))) for order in batch["order"]]}

    def _try(self, order: Order) -> Receipt | RecamError:
        # Returned, since Ray Data prints a traceback for whatever is raised.
        try:
            return self._fulfil(order)
        except RecamError as error:
            return error

    def _fulfil(self, order: Order) -> Receipt:
        scorer = self._model_thread.submit(lambda: self._scorer).result()
        rejections, by_subtask = [], defaultdict(list)
        for row in read_slice(order.part, self._settings.subtask):
            if isinstance(row, Rejection):
                rejections.append(row)
            else:
                by_subtask[row.subtask].append(row)
        by_system: dict[SystemSpec, list[Question]] = defaultdict(list)
        for subtask, questions in by_subtask.items():
            if system := self._settings.system_for(subtask):
                by_system[system] += questions
            else:
                rejections += [row.rejected(f"no --system is given for subtask {subtask}") for row in questions]

        answered: list[tuple[Question, Answer]] = []
        for system, questions in by_system.items():
            outcomes = self._model_thread.submit(scorer.answer, system, questions).result()
            for question, outcome in zip(questions, outcomes, strict=True):
                if isinstance(outcome, Rejection):
                    rejections.append(outcome)
                else:
                    answered.append((question, outcome))
        write_slice(order.destination, order.part.shard.uri, answered, rejections)
        return Receipt(order.part.rows, {**scorer.runtime.describe(), "threads": self._placement.threads})

    @cached_property
    def _scorer(self) -> Scorer:
        require_visible(self._paths)
        return start_worker(self._hardware, self._placement)
