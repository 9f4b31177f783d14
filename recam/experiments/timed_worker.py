"""The scoring actor of a timed run."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from threading import Lock
from typing import Any

from recam.core.formats import ScoreSettings, SystemSpec
from recam.core.records import Answer, Question
from recam.experiments.timed_run import TimedRun
from recam.scoring.slice_tasks import Overrides
from recam.scoring.worker import ScoringWorker


def timed_overrides(timed: TimedRun, settings: ScoreSettings, simulated_rate: float | None = None) -> Overrides:
    """With `simulated_rate`, a wait replaces the models."""

    class TimedWorker(ScoringWorker):
        """Loads and runs its models before the clock starts."""

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            if simulated_rate:
                self._started: Any = SimulatedScorer(simulated_rate)
            with suppress(Exception):  # the first slice meets the error again, and reports it
                for system in settings.systems.values():
                    self._scorer.warm_up(system)
            timed.wait_for_all()

    return Overrides(settings, replace(timed.placement, compile_at_once=True), TimedWorker)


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
