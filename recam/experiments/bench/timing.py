"""Timing contenders on the same rows."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from recam.core.records import Question
from recam.models.batching import is_out_of_memory
from recam.models.runtime import Runtime

Rows = Sequence[Question]
RowFunction = Callable[[Rows], Sequence[Any]]  # gives an answer for each row, and so has waited for the device
Candidate = TypeVar("Candidate", bound=RowFunction)

_MATRIX_SECONDS = 0.5

log = logging.getLogger(__name__)


class LeftOut(Exception):
    """A peer cannot take part, for the reason given."""


@dataclass(frozen=True)
class BenchRows:
    """The rows of one work. Contenders warm up, and peers find their settings, on the practice rows."""

    practice: Rows
    rounds: Sequence[Rows]

    @property
    def rows(self) -> Rows:
        return [row for rows in self.rounds for row in rows]


@dataclass(frozen=True)
class Timing:
    seconds: float
    answers: Sequence[Any]
    startup_seconds: float | None = None  # of a worker, which is another process
    fallback: str | None = None  # why a part of the tuned path was given up


@dataclass(frozen=True)
class LoadedContender:
    settings: str
    timing: Callable[[Rows], Timing]
    warm_up: Rows = ()


@dataclass(frozen=True)
class Contender:
    name: str
    load: Callable[[], LoadedContender]  # and find its best settings
    most_rows: int | None = None  # of each round, for one that would take far longer than the others


@dataclass
class _Record:
    name: str
    settings: str
    warm_up_seconds: float
    peak_gpu_bytes: int | None = None
    timings: list[Timing] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(len(timing.answers) for timing in self.timings)

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.timings)


def with_clock(
    function: RowFunction, runtime: Runtime | None = None, clock: Callable[[], float] = time.perf_counter
) -> Callable[[Rows], Timing]:
    """`runtime` is the one that `function` computes in, if it is ours."""

    def timing(rows: Rows) -> Timing:
        started = clock()
        answers = function(rows)
        seconds = clock() - started
        return Timing(seconds, answers, fallback=runtime.describe().get("fallback") if runtime else None)

    return timing


def fastest(candidates: Iterable[Candidate], practice: Rows, warm_up: Rows) -> tuple[Candidate, float]:
    """The best, and its seconds. They are tried in order, until one is clearly slower or does not fit the memory."""
    best: tuple[Candidate, float] | None = None
    for candidate in candidates:
        try:
            if warm_up:
                candidate(warm_up)
            seconds = with_clock(candidate)(practice).seconds
        except RuntimeError as error:
            if not best or not is_out_of_memory(error):
                raise
            break
        log.info("Trying %s: %.3g rows a second", candidate, len(practice) / seconds)
        if best and seconds > 1.1 * best[1]:
            break
        best = best if best and best[1] < seconds else (candidate, seconds)
    assert best
    return best


def benchmark(
    contenders: Sequence[Contender],
    rounds: Sequence[Rows],
    runtime: Runtime,
    reference: Contender | None,
    flop: float = 0,
) -> dict[str, Any]:
    """Each ratio is the first contender's speed over another's. `flop` is the work that all the rounds' rows need.

    On a CPU they take turns, since a shared machine's speed drifts. On a GPU each has all the memory, as in a job.
    """
    records: dict[str, _Record] = {}
    left_out: dict[str, str] = {}
    rates: list[float] = []

    def take_turns(group: Sequence[Contender]) -> None:
        timings, memory = {}, _GpuMemory(runtime)
        for contender in group:
            log.info("Warming up %s.", contender.name)
            started = time.perf_counter()
            try:
                loaded = contender.load()
            except LeftOut as reason:
                log.warning("%s is left out, since %s.", contender.name, reason)
                left_out[contender.name] = str(reason)
                continue
            memory.forget_peak()  # of the settings that lost
            if loaded.warm_up:
                loaded.timing(loaded.warm_up)
            timings[contender] = loaded.timing
            records[contender.name] = _Record(contender.name, loaded.settings, time.perf_counter() - started)
        gc.freeze()  # or one contender's round would pay for a walk through all that the others imported
        for number, rows in enumerate(rounds):
            for contender in list(timings)[:: -1 if number % 2 else 1]:
                if flop and runtime.on_cpu and contender is contenders[0]:
                    rates.append(matrix_rate(runtime))
                timing, record = timings[contender](rows[: contender.most_rows]), records[contender.name]
                record.timings.append(timing)
                record.peak_gpu_bytes = memory.peak() if timing.startup_seconds is None else None
                log.info("Round %d, %s: %.4g rows a second", number + 1, contender.name, _rate(timing))

    if flop and not runtime.on_cpu:
        rates.append(matrix_rate(runtime))
    for group in [contenders] if runtime.on_cpu else [[contender] for contender in contenders]:
        release_memory()
        try:
            take_turns(group)
        finally:
            gc.unfreeze()
    ours, rate = records[contenders[0].name], sum(rates) / len(rates) if rates else None
    expected = records[reference.name] if reference else None
    return {
        "rows": sum(map(len, rounds)),
        "contenders": [_describe(record, ours, expected) for record in records.values()],
        "left_out": left_out,
        "reference": reference and reference.name,
        "matrix_flop_per_second": rate,
        "matrix_share": rate and flop / ours.seconds / rate,
    }


def _rate(timing: Timing) -> float:
    return len(timing.answers) / timing.seconds


def _describe(record: _Record, ours: _Record, reference: _Record | None) -> dict[str, Any]:
    startups = [timing.startup_seconds for timing in record.timings if timing.startup_seconds is not None]
    same = [
        answer == other
        for timing, expected in zip(record.timings, (reference or ours).timings, strict=True)
        for answer, other in zip(timing.answers, expected.answers, strict=False)  # either may have had fewer rows
    ]
    return {
        "name": record.name,
        "settings": record.settings,
        "rows": record.rows,
        "rows_per_second": record.rows / record.seconds,
        "ratio": ours.rows / ours.seconds / (record.rows / record.seconds),
        "ratio_by_round": [
            _rate(own) / _rate(timing) for timing, own in zip(record.timings, ours.timings, strict=True)
        ],
        "same_answers": sum(same) / len(same) if reference else None,
        "startup_seconds": sum(startups) / len(startups) if startups else None,
        "warm_up_seconds": record.warm_up_seconds,
        "peak_gpu_bytes": record.peak_gpu_bytes,
        "fallback": next((timing.fallback for timing in record.timings if timing.fallback), None),
    }


class _GpuMemory:
    """What this process takes from now on."""

    def __init__(self, runtime: Runtime) -> None:
        self._on_gpu = not runtime.on_cpu
        if self._on_gpu:
            self._free, self._reserved = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()

    def forget_peak(self) -> None:
        if self._on_gpu:
            release_memory()
            torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int | None:
        if not self._on_gpu:
            return None
        # CTranslate2 has an allocator of its own, which keeps what it has once needed.
        return max(torch.cuda.max_memory_reserved() - self._reserved, self._free - torch.cuda.mem_get_info()[0])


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
