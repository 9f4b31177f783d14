"""Draw accuracy against cost, from what `recam bench --fast --json` printed.

python benchmarks/cost_picture.py bench.json docs/cost.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    bench = json.loads(flags.bench.read_text())
    work = bench["works"]["fast"]
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    figure.suptitle(f"{work['rows']:,} rows on {bench['hardware']['device']}, {bench['hardware']['threads']} threads")
    panels = figure.subplots(2, sharex=True)
    for axes, (measure, title) in zip(
        panels, {"accuracy": "Accuracy", "same_answers": "Agreement"}.items(), strict=True
    ):
        for contender in work["contenders"]:
            point = 1e6 / 3600 / contender["rows_per_second"], contender[measure]
            is_ours = contender["name"].startswith("recam")
            axes.plot(*point, "o", color="tab:blue" if is_ours else "grey")
            offset = (0, 6) if is_ours else (0, -12)
            axes.annotate(contender["name"], point, offset, textcoords="offset points", ha="center", fontsize=8)
        axes.set(xscale="log", ylabel=title)
        axes.margins(0.15)
        axes.yaxis.set_major_formatter(PercentFormatter(1, 1))
    panels[-1].set_xlabel("Hours for a million rows")
    panels[-1].xaxis.set_major_formatter(ScalarFormatter())
    panels[-1].xaxis.set_minor_formatter(ScalarFormatter())
    figure.savefig(flags.picture, dpi=100)


if __name__ == "__main__":
    main()
