"""Timing contenders on the same rows. They take turns, since a shared machine's speed drifts."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from recam.nn.batching import is_out_of_memory
from recam.nn.runtime import Runtime
from recam.records import Question

Rows = Sequence[Question]
Run = Callable[[Rows], Sequence[Any]]  # gives an answer for each row, and so has waited for the device

_MATRIX_SECONDS = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lap:
    seconds: float
    answers: Sequence[Any]
    startup_seconds: float | None = None


@dataclass
class Contender:
    name: str
    settings: str
    lap: Callable[[Rows], Lap]
    laps: list[Lap] = field(default_factory=list)


def timed(run: Run) -> Callable[[Rows], Lap]:
    def lap(rows: Rows) -> Lap:
        started = time.perf_counter()
        answers = run(rows)
        return Lap(time.perf_counter() - started, answers)

    return lap


def warmed(name: str, settings: str, run: Run, practice: Rows) -> Contender:
    run(practice)
    return Contender(name, settings, timed(run))


def fastest(name: str, candidates: Iterable[tuple[str, Run]], practice: Rows) -> tuple[str, Run]:
    """Tries settings in their order, until one is clearly slower than the best or does not fit the memory."""
    best: tuple[float, str, Run] | None = None
    for settings, run in candidates:
        try:
            run(practice[:1])
            seconds = timed(run)(practice).seconds
        except RuntimeError as error:
            if not best or not is_out_of_memory(error):
                raise
            break
        log.info("%s with %s: %.3g rows a second", name, settings, len(practice) / seconds)
        if best and seconds > 1.1 * best[0]:
            break
        best = best if best and best[0] < seconds else (seconds, settings, run)
    assert best
    return best[1:]


def race(
    contenders: Sequence[Contender],
    rounds: Sequence[Rows],
    runtime: Runtime,
    reference: Contender | None,
    flop: float = 0,
) -> dict[str, Any]:
    """Each ratio is the first contender's speed over another's. `flop` is the work that all the rounds' rows need."""
    rates = []
    for number, rows in enumerate(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            if flop and contender is contenders[0]:
                rates.append(matrix_rate(runtime))
            contender.laps.append(contender.lap(rows))
            log.info(
                "Round %d, %s: %.3g rows a second", number + 1, contender.name, len(rows) / contender.laps[-1].seconds
            )
    ours = sum(lap.seconds for lap in contenders[0].laps)
    rate = sum(rates) / len(rates) if rates else None
    return {
        "rows": sum(map(len, rounds)),
        "contenders": [_describe(contender, contenders[0], reference) for contender in contenders],
        "reference": reference and reference.name,
        "matrix_flop_per_second": rate,
        "matrix_share": rate and flop / ours / rate,
    }


def _describe(contender: Contender, ours: Contender, reference: Contender | None) -> dict[str, Any]:
    seconds = sum(lap.seconds for lap in contender.laps)
    answers, expected = (
        [answer for lap in one.laps for answer in lap.answers] for one in (contender, reference or ours)
    )
    startups = [lap.startup_seconds for lap in contender.laps if lap.startup_seconds is not None]
    same = sum(answer == other for answer, other in zip(answers, expected, strict=True)) / len(answers)
    return {
        "name": contender.name,
        "settings": contender.settings,
        "rows_per_second": len(answers) / seconds,
        "ratio": seconds / sum(lap.seconds for lap in ours.laps),
        "ratio_by_round": [lap.seconds / own.seconds for lap, own in zip(contender.laps, ours.laps, strict=True)],
        "same_answers": same if reference else None,
        "startup_seconds": sum(startups) / len(startups) if startups else None,
    }


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def matrix_rate(runtime: Runtime) -> float:
    """FLOP a second of `torch.matmul` on square matrices, at the best of a few sizes."""
    best = -math.inf
    for size in (1024, 2048) if runtime.on_cpu else (4096, 8192):
        left, right = torch.randn(2, size, size, device=runtime.device).to(runtime.dtype)
        product, repeats = left @ right, 1 if runtime.on_cpu else 20
        product[0, 0].item()  # waits for the device
        started, done = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _MATRIX_SECONDS:
            for _ in range(repeats):
                torch.matmul(left, right, out=product)
            product[0, 0].item()
            done += repeats
        best = max(best, done * 2 * size**3 / seconds)
    return best
