"""From timed runs to speed-up, efficiency and cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any


@dataclass(frozen=True)
class ScalingRun:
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
        return (
            f"{self.rows:,} rows on {self.workers} worker{'s' * (self.workers > 1)}, "
            f"{self.rows_per_second:,.2f} a second after {self.startup_seconds:.0f} s of start-up"
        )


def figures_by_count(runs: Sequence[ScalingRun], hourly_price: float | None) -> list[dict[str, Any]]:
    """The median of each count's runs. Speed-up and efficiency are against the lowest count."""
    counts: list[dict[str, Any]] = []
    for workers in sorted({run.workers for run in runs}):
        own = [run for run in runs if run.workers == workers]
        rates, compared = [run.rows_per_second for run in own], sum(run.compared for run in own)
        rate = median(rates)
        base_workers, base_rate = (counts[0]["workers"], counts[0]["rows_per_second"]) if counts else (workers, rate)
        counts.append(
            {
                "workers": workers,
                "rows": own[0].rows,
                "rows_per_second": rate,
                "rows_per_second_range": [min(rates), max(rates)],
                "speedup": rate / base_rate,
                "efficiency": rate / base_rate * base_workers / workers,
                "seconds": median(run.seconds for run in own),
                "startup_seconds": median(run.startup_seconds for run in own),
                "cost_per_million_rows": None if hourly_price is None else hourly_price * workers * 1e6 / rate / 3600,
                "agreement": sum(run.agreeing for run in own) / compared if compared else None,
            }
        )
    return counts
