"""Time each feature on 10 rows and on many: as a command, and in a Python process that is warm.

python -m benchmarks.features Task_1_dev.jsonl --output runs/features
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import recam
from benchmarks.corpus_size import WORDS, write_model
from recam.cli import commands
from recam.cluster import connection

_FEW = 10
_SUMMARIZERS = {"summarize-t5": "google-t5/t5-small", "summarize-bart": "facebook/bart-large-cnn"}
_MODEL_ROWS = {"predict": 100, "summarize-t5": 60, "summarize-bart": 20, "cascade": 100}
_FEATURES = ("score", "data-check", "data-shard", "evaluate", "compare", "report", *_MODEL_ROWS)


class Features:
    """`Features` builds the input and the command for each feature, and times them."""

    def __init__(self, rows: Sequence[dict[str, Any]], folder: Path, cascade: str | None) -> None:
        self._rows, self._folder, self._cascade, self._numbers = rows, folder, cascade, count()

    def arguments(self, feature: str, size: int) -> list[Any]:
        """Return the feature's command. It has a new output each time, so that nothing is reused."""
        corpus, output = self._corpus(size, feature in _MODEL_ROWS), self._folder / f"out-{next(self._numbers)}"
        if feature in _SUMMARIZERS:
            return ["summarize", corpus, "--summarizer", _SUMMARIZERS[feature], "--output", output]
        if feature in ("evaluate", "report"):
            return [feature, self._results(size, 24)]
        if feature == "compare":
            return [feature, self._results(size, 24), self._results(size, 64)]
        return {
            "score": ["score", corpus, "--model", self._folder / "model", "--max-tokens", 64, "--output", output],
            "data-check": ["data", "check", corpus],
            "data-shard": ["data", "shard", corpus, "--output", output],
            "predict": ["predict", corpus, "--preset", "small"],
            "cascade": ["score", corpus, "--system", self._cascade, "--output", output],
        }[feature]

    def as_command(self, feature: str, size: int) -> float:
        """Return the seconds that a feature takes as a command in a new process."""
        command = [sys.executable, "-m", "recam", *map(str, self.arguments(feature, size))]
        return _seconds(partial(subprocess.run, command, capture_output=True, check=True))

    def in_python(self, feature: str, size: int) -> float:
        """Return a feature's seconds in this process, not counting imports, Ray's start or `predict`'s loading."""
        if feature == "predict":
            return _seconds(partial(recam.load(preset="small").predict, self._rows[:size]))
        arguments = self.arguments(feature, size)
        if arguments[0] not in ("score", "summarize"):
            _call(self.arguments(feature, _FEW))
            return _seconds(partial(_call, arguments))
        with connection.connected(verbose=False):
            return _seconds(partial(_call, arguments))

    def _corpus(self, size: int, for_real_models: bool) -> Path:
        """Return a file of `size` rows, made by repeating the input's rows.

        For the tiny model, each row gets a question of its own and options from the model's few words.
        """
        path = self._folder / f"{size}-{'real' if for_real_models else 'tiny'}.jsonl"
        if not path.exists():
            with path.open("w") as lines:
                for number, row in enumerate(islice(cycle(self._rows), size)):
                    changed = {f"option_{nth}": WORDS[(number + nth) % len(WORDS)] for nth in range(5)}
                    changed["question"] = f"{row['question']} {number}"
                    print(json.dumps(row if for_real_models else row | changed), file=lines)
        return path

    def _results(self, size: int, max_tokens: int) -> Path:
        """Score a corpus of `size` rows with the tiny model, and return the folder of its results."""
        output = self._folder / f"results-{size}-{max_tokens}"
        recam.score(self._corpus(size, False), output, model=self._folder / "model", max_tokens=max_tokens)
        return output


def _call(arguments: Sequence[Any]) -> None:
    """Run a recam command in this process, and discard what it prints."""
    with redirect_stdout(StringIO()):
        commands()(list(map(str, arguments)), standalone_mode=False)


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return round(time.perf_counter() - started, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a ReCAM file")
    parser.add_argument("--output", required=True, type=Path, help="a new folder")
    parser.add_argument("--rows", type=int, default=30_000, help="of the large input, where no real model runs")
    parser.add_argument("--only", action="append", choices=_FEATURES)
    parser.add_argument("--cascade", help="a folder from `recam train cascade`; without one, that feature is left out")
    flags = parser.parse_args()
    flags.output.mkdir(parents=True)
    write_model(flags.output / "model")
    features = Features(list(map(json.loads, flags.input.read_text().splitlines())), flags.output, flags.cascade)
    for feature in flags.only or [name for name in _FEATURES if name != "cascade" or flags.cascade]:
        for size in (_FEW, _MODEL_ROWS.get(feature, flags.rows)):
            seconds = {"command": features.as_command(feature, size), "python": features.in_python(feature, size)}
            print(json.dumps({"feature": feature, "rows": size, **seconds}), flush=True)


if __name__ == "__main__":
    main()
