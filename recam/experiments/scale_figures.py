"""Compute speed-up, efficiency and cost from timed runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any


@dataclass(frozen=True)
class ScalingRun:
    """A `ScalingRun` holds the timing of one job at one number of workers, and its agreement with earlier runs."""

    workers: int
    rows: int
    startup_seconds: float
    seconds: float  # after every worker was ready
    compared: int  # answers that an earlier run gave too
    agreeing: int

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds

    def __str__(self) -> str:
        noun = "workers" if self.workers > 1 else "worker"
        return (
            f"{self.rows:,} rows on {self.workers} {noun}, "
            f"{self.rows_per_second:,.2f} a second after {self.startup_seconds:.0f} s of start-up"
        )


def figures_by_count(runs: Sequence[ScalingRun], hourly_price: float | None) -> list[dict[str, Any]]:
    """Return the speed, speed-up, efficiency and cost at each number of workers, from the median of its runs.

    Speed-up and efficiency are measured against the lowest number.
    """
    counts: list[dict[str, Any]] = []
    for workers in sorted({run.workers for run in runs}):
        repeats = [run for run in runs if run.workers == workers]
        rates, compared = [run.rows_per_second for run in repeats], sum(run.compared for run in repeats)
        rate = median(rates)
        base_workers, base_rate = (counts[0]["workers"], counts[0]["rows_per_second"]) if counts else (workers, rate)
        counts.append(
            {
                "workers": workers,
                "rows": repeats[0].rows,
                "rows_per_second": rate,
                "rows_per_second_range": [min(rates), max(rates)],
                "speedup": rate / base_rate,
                "efficiency": rate / base_rate * base_workers / workers,
                "seconds": median(run.seconds for run in repeats),
                "startup_seconds": median(run.startup_seconds for run in repeats),
                "cost_per_million_rows": None if hourly_price is None else hourly_price * workers * 1e6 / rate / 3600,
                "agreement": sum(run.agreeing for run in repeats) / compared if compared else None,
            }
        )
    return counts
