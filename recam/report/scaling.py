"""Draw the results of a scaling experiment."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from recam.report.speed import scaling_title


def plot(experiment: dict[str, Any]) -> bytes:
    """Return a PNG that plots rate, speed-up, efficiency and time against the number of workers."""
    content = BytesIO()
    draw(experiment).savefig(content, format="png", dpi=110)
    return content.getvalue()


def draw(experiment: dict[str, Any]) -> Figure:
    counts = experiment["counts"]
    workers, places = [count["workers"] for count in counts], range(len(counts))

    def column(name: str) -> list[Any]:
        return [count[name] for count in counts]

    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(scaling_title(experiment), parse_math=False, wrap=True)
    rate, speedup, efficiency, seconds = figure.subplots(2, 2).flat
    rate.plot(workers, column("rows_per_second"), "o-")
    rate.vlines(workers, *zip(*column("rows_per_second_range"), strict=True))
    rate.set(title="Rate: median and range", ylabel="Rows a second")
    speedup.plot(workers, column("speedup"), "o-", label="measured")
    speedup.plot(workers, [count / workers[0] for count in workers], ":", color="grey", label="ideal")
    speedup.set(title="Speed-up", ylabel="Times the first rate")
    speedup.legend()
    efficiency.plot(workers, column("efficiency"), "o-")
    efficiency.axhline(1, linestyle=":", color="grey")
    efficiency.yaxis.set_major_formatter(PercentFormatter(1))
    efficiency.set(title="Efficiency", ylabel="Share of the ideal speed-up")
    for axes in (rate, speedup, efficiency):
        axes.set(xticks=workers, xlabel="Workers", ylim=(0, axes.get_ylim()[1] * 1.05))
    seconds.bar(places, column("startup_seconds"), color="lightgrey", label="start-up")
    seconds.bar(places, column("seconds"), bottom=column("startup_seconds"), label="work")
    seconds.set(title="Time of one run", ylabel="Seconds", xticks=places, xticklabels=workers, xlabel="Workers")
    seconds.legend()
    return figure
