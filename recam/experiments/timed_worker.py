"""The scoring actor of a timed run."""

import time
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock
from typing import Any

from recam.cluster.placement import Placement
from recam.core.records import Answer, Question
from recam.core.settings import SystemSpec
from recam.scoring.worker import ScoringConfig, ScoringWorker


class TimedWorker(ScoringWorker):
    """Loads and runs its models before the clock starts."""

    def __init__(self, config: ScoringConfig, placement: Placement, tracker: Any) -> None:
        super().__init__(config, placement, tracker)
        assert config.timed
        if rate := config.timed.simulated_rate:
            self._started: Any = SimulatedScorer(rate)
        with suppress(Exception):  # the first slice meets the error again, and reports it
            for system in self._shared.settings.systems.values():
                self._scorer.warm_up(system)
        config.timed.wait_for_all()


class SimulatedScorer:
    """A scorer that only waits, as long as a GPU would take. What is left to measure is the engine."""

    def __init__(self, rows_per_second: float) -> None:
        self._rate, self._turn = rows_per_second, Lock()
        self.runtime = self

    def answer(self, system: SystemSpec, questions: Sequence[Question]) -> list[Answer]:
        with self._turn:
            time.sleep(len(questions) / self._rate)
        return [Answer(0, (1 / len(one.options),) * len(one.options), "stand-in", False) for one in questions]

    def describe(self) -> dict[str, Any]:
        return {"device": f"a stand-in for {self._rate:,g} rows a second", "precision": "none"}

    def warm_up(self, system: SystemSpec) -> None:
        """It has nothing to load."""

    def save_summaries(self) -> None:
        """It makes none."""
