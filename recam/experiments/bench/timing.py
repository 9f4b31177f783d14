"""Time several contenders on the same rows."""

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
    """`LeftOut` is raised when a peer cannot take part in a benchmark, with the reason as its message."""


@dataclass(frozen=True)
class BenchRows:
    """`BenchRows` hold one work's timed rounds, and the practice rows on which contenders warm up and find settings."""

    practice: Rows
    rounds: Sequence[Rows]

    @property
    def rows(self) -> Rows:
        return [row for rows in self.rounds for row in rows]


@dataclass(frozen=True)
class Timing:
    """A `Timing` holds the seconds that a contender took for some rows, and its answers to them."""

    seconds: float
    answers: Sequence[Any]
    startup_seconds: float | None = None  # of a worker, which is another process
    fallback: str | None = None  # why a part of the tuned path was given up


@dataclass(frozen=True)
class LoadedContender:
    """A `LoadedContender` is ready to be timed, and says in words which settings it runs with."""

    settings: str
    timing: Callable[[Rows], Timing]
    warm_up: Rows = ()


@dataclass(frozen=True)
class Contender:
    """A `Contender` is one named entrant of a benchmark, which is loaded only when its turn comes."""

    name: str
    load: Callable[[], LoadedContender]  # and find its best settings
    most_rows: int | None = None  # of each round, for one that would take far longer than the others


@dataclass
class _Record:
    """A `_Record` collects one contender's timings over the rounds."""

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
    """Wrap a function of rows so that it returns the seconds that it took along with its answers, as a `Timing`.

    For a function of recam's, pass the `runtime` that it computes in, so that the timing notes any fallback.
    """

    def timing(rows: Rows) -> Timing:
        started = clock()
        answers = function(rows)
        seconds = clock() - started
        return Timing(seconds, answers, fallback=runtime.describe().get("fallback") if runtime else None)

    return timing


def fastest(candidates: Iterable[Candidate], practice: Rows, warm_up: Rows) -> tuple[Candidate, float]:
    """Time the candidates on the practice rows, and return the fastest with its seconds.

    They are tried in order, until one is clearly slower or does not fit the memory.
    """
    best, best_seconds = None, math.inf
    for candidate in candidates:
        try:
            if warm_up:
                candidate(warm_up)
            seconds = with_clock(candidate)(practice).seconds
        except RuntimeError as error:
            if best is None or not is_out_of_memory(error):
                raise
            break
        log.info("Trying %s: %.3g rows a second", candidate, len(practice) / seconds)
        if seconds > 1.1 * best_seconds:
            break
        if seconds <= best_seconds:
            best, best_seconds = candidate, seconds
    assert best is not None
    return best, best_seconds


def benchmark(
    contenders: Sequence[Contender],
    rounds: Sequence[Rows],
    runtime: Runtime,
    reference: Contender | None,
    flop: float = 0,
) -> dict[str, Any]:
    """Time each contender on each round's rows, and return their speeds and their agreement with `reference`.

    Each ratio is the first contender's speed over another's. `flop` is the work that all the rounds' rows need.
    On a CPU the contenders take turns, since a shared machine's speed drifts. On a GPU they run one after another, so
    that each has all the memory, as in a job.
    """
    records: dict[str, _Record] = {}
    left_out: dict[str, str] = {}
    matrix_rates: list[float] = []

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
            order = list(timings)
            if number % 2:
                order.reverse()
            for contender in order:
                if flop and runtime.on_cpu and contender is contenders[0]:
                    matrix_rates.append(matrix_rate(runtime))
                timing, record = timings[contender](rows[: contender.most_rows]), records[contender.name]
                record.timings.append(timing)
                record.peak_gpu_bytes = memory.peak() if timing.startup_seconds is None else None
                log.info("Round %d, %s: %.4g rows a second", number + 1, contender.name, _rate(timing))

    if flop and not runtime.on_cpu:
        matrix_rates.append(matrix_rate(runtime))
    groups = [contenders] if runtime.on_cpu else [[contender] for contender in contenders]
    for group in groups:
        release_memory()
        try:
            take_turns(group)
        finally:
            gc.unfreeze()
    first = records[contenders[0].name]
    rate = sum(matrix_rates) / len(matrix_rates) if matrix_rates else None
    expected = records[reference.name] if reference else None
    return {
        "rows": sum(map(len, rounds)),
        "contenders": [_describe(record, first, expected) for record in records.values()],
        "left_out": left_out,
        "reference": reference.name if reference else None,
        "matrix_flop_per_second": rate,
        "matrix_share": flop / first.seconds / rate if rate else None,
    }


def _rate(timing: Timing) -> float:
    return len(timing.answers) / timing.seconds


def _describe(record: _Record, first: _Record, reference: _Record | None) -> dict[str, Any]:
    """Return one benchmark entry's figures, such as its rows a second and how much faster the first entry is.

    They include its start-up time and peak GPU memory and, if there is a `reference`, the share of its answers that
    equal the reference's.
    """
    startups = [timing.startup_seconds for timing in record.timings if timing.startup_seconds is not None]
    same = [
        answer == other
        for timing, expected in zip(record.timings, (reference or first).timings, strict=True)
        for answer, other in zip(timing.answers, expected.answers, strict=False)  # either may have had fewer rows
    ]
    return {
        "name": record.name,
        "settings": record.settings,
        "rows": record.rows,
        "rows_per_second": record.rows / record.seconds,
        "ratio": first.rows / first.seconds / (record.rows / record.seconds),
        "ratio_by_round": [
            _rate(first_timing) / _rate(timing)
            for timing, first_timing in zip(record.timings, first.timings, strict=True)
        ],
        "same_answers": sum(same) / len(same) if reference else None,
        "startup_seconds": sum(startups) / len(startups) if startups else None,
        "warm_up_seconds": record.warm_up_seconds,
        "peak_gpu_bytes": record.peak_gpu_bytes,
        "fallback": next((timing.fallback for timing in record.timings if timing.fallback), None),
    }


class _GpuMemory:
    """A `_GpuMemory` measures the most GPU memory that this process has taken since the object was made."""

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
    """Measure the FLOP a second of `torch.matmul` on square matrices, and return the best of a few sizes."""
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
