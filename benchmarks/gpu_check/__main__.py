"""Check and time recam on this machine's GPU, with random weights and made-up rows."""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.results import Result, Status
from benchmarks.gpu_check.supervisor import Part, run_parts

_RAY = ("ray", "boto3", "pandas", "pyarrow")
MODELS = Part("models", f"{__package__}.workspace:write_models", 35, is_needed_by_all=True)
# The most valuable parts come first. Their seconds leave a little of 8 minutes for ending a part that hangs.
PARTS = (
    Part("agreement", f"{__package__}.agreement:check", 65),
    Part("ray-train", f"{__package__}.on_ray:train", 50, _RAY),
    Part("ray-data", f"{__package__}.on_ray:score", 65, _RAY),
    Part("ray-fast", f"{__package__}.on_ray:score_fast", 50, _RAY),
    Part("scoring", f"{__package__}.speed:scoring", 50),
    Part("fast", f"{__package__}.speed:fast", 40),
    Part("products", f"{__package__}.products:time_all", 8),
    Part("summaries", f"{__package__}.speed:summaries", 45),
    Part("training", f"{__package__}.speed:training", 32),
    Part("profile", f"{__package__}.profiles:write", 25),
)
_PACKAGES = ("torch", "transformers", "pydantic", "rich")
_TINY_PATIENCE = 4  # it runs on busy machines, where only a hang should end a part


def main() -> int:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--size", choices=("real", "tiny"), default="real", help="tiny needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"))
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(names):
        parser.error(f"there is no part called {min(unknown)}. Choose from {', '.join(names)}.")
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        parser.error(
            f"{sys.executable} lacks {', '.join(missing)}. Install that, or put a folder with it on PYTHONPATH."
        )

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    parts, output = plan(flags.parts or names, flags.size), flags.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    for name in ("summary", MODELS.name, *(part.name for part in parts)):
        for earlier in output.glob(f"{name}.*"):
            earlier.unlink()
    with tempfile.TemporaryDirectory(prefix="recam-") as scratch:
        results = run_parts(parts, flags.size, Path(scratch), output)
    (output / "summary.json").write_text(json.dumps({result.part: result.status for result in results}, indent=2))
    print(f"\n{table(results)}\n\nEach part's result and log are in {output}.")
    return 0 if all(result.status in (Status.PASSED, Status.SKIPPED) for result in results) else 1


def plan(names: Sequence[str], size: str) -> list[Part]:
    """Return the parts to run, each with its time limit. The chosen parts share the time of those that are left out."""
    chosen = [part for part in PARTS if part.name in names]
    stretch = sum(part.seconds for part in PARTS) / sum(part.seconds for part in chosen)
    parts = [MODELS, *(replace(part, seconds=part.seconds * stretch) for part in chosen)]
    return [replace(part, seconds=part.seconds * _TINY_PATIENCE) for part in parts] if size == "tiny" else parts


def table(results: Sequence[Result]) -> str:
    """Return a text table of each part's status, seconds, problems and notes."""
    lines = []
    for result in results:
        head = f"{result.part:<11}{result.status:<11}{result.seconds:>4.0f} s  "
        for note in [*result.problems, *result.notes] or [""]:
            lines.append((head + note).rstrip())
            head = " " * len(head)
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
