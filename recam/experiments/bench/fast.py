"""Time --fast against the exact pass, and against peers that cut passages or compute in int8."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from recam.core.agreement import AUDIT_SHARE, learn_thresholds
from recam.core.formats import ANY_SUBTASK, ScoreSettings, SystemSpec, Thresholds
from recam.core.records import Answer, Question
from recam.experiments.bench import ctranslate, openvino, tuning
from recam.experiments.bench.peers import PlainMlm, precision_name
from recam.experiments.bench.timing import (
    BenchRows,
    Contender,
    LeftOut,
    LoadedContender,
    Rows,
    Timing,
    benchmark,
    with_clock,
)
from recam.inference.fast import answer_fast, try_all_steps
from recam.models.runtime import Runtime
from recam.systems.chain import Scorer

_CUTS = (128, 256)  # in tokens
_CUT_BATCH_TOKENS = 512  # on a CPU


@dataclass
class _Notes:
    """`_Notes` hold what a contender has answered, and name the contender whose answers those should equal."""

    reference: str
    answers: dict[Question, int | None] = field(default_factory=dict)
    work: dict[Question, int] = field(default_factory=dict)
    audit_work: float = 0  # for each row
    learning: dict[str, Any] | None = None


class FastBenchmark:
    """A `FastBenchmark` measures the speed, accuracy and agreement of --fast, of the exact pass and of the peers.

    It learns the thresholds on the practice rows, off the clock, and charges each timed row with its share of an audit.
    """

    def __init__(self, scorer: Scorer, data: BenchRows, agreement: float) -> None:
        self._scorer, self._data, self._agreement = scorer, data, agreement
        self._warm_up = data.practice[:2] if scorer.runtime.on_cpu else data.practice
        self._notes: dict[str, _Notes] = {}

    def run(self, systems: Mapping[str, SystemSpec], mlm_folder: Path, compile_peers: bool) -> dict[str, Any]:
        """Benchmark `systems` with and without --fast against other libraries, and return each one's speed and quality.

        `systems` holds recam's systems by name. Each speed ratio is to the first system with --fast.
        """
        runtime = self._scorer.runtime
        with tempfile.TemporaryDirectory(prefix="recam-") as scratch:
            ours = [contender for name, system in systems.items() for contender in self._ours(name, system)]
            peers = self._peers(mlm_folder, runtime, compile_peers, Path(scratch))
            result = benchmark([*ours, *peers], self._data.rounds, runtime, None)
        contenders = [figures | self._quality(figures["name"]) for figures in result["contenders"]]
        return {**result, "contenders": contenders}

    def _ours(self, name: str, system: SystemSpec) -> list[Contender]:
        """Return two benchmark entries for one of recam's systems: one that scores with --fast, and one without.

        The first learns its confidence thresholds when it is loaded, and its timings include the cost of auditing them.
        """
        settings = ScoreSettings(systems={ANY_SUBTASK: system}, subtask=None, precision="auto")
        runtime, fast_name = self._scorer.runtime, f"{name} --fast"
        fast, exact = _Notes(name), _Notes(name)
        self._notes |= {fast_name: fast, name: exact}

        def answer(notes: _Notes, thresholds: Thresholds, rows: Rows) -> list[int | None]:
            for row, outcome in zip(rows, answer_fast(settings, rows, self._scorer, thresholds), strict=True):
                notes.answers[row] = outcome.prediction if isinstance(outcome, Answer) else None
                notes.work[row] = outcome.work if isinstance(outcome, Answer) else 0
            return [notes.answers[row] for row in rows]

        def load_fast() -> LoadedContender:
            try_all_steps(settings, self._warm_up, self._scorer)
            started = time.perf_counter()
            trials = try_all_steps(settings, self._data.practice, self._scorer)
            seconds, thresholds = time.perf_counter() - started, learn_thresholds(trials, self._agreement)
            fast.learning = {"rows": len(trials), "seconds": seconds, "thresholds": thresholds}
            fast.audit_work = AUDIT_SHARE * sum(trial.work for trial in trials) / len(self._data.practice)
            audit_seconds = AUDIT_SHARE * seconds / len(self._data.practice)
            timing = with_clock(partial(answer, fast, thresholds), runtime)

            def with_audit(rows: Rows) -> Timing:
                timed = timing(rows)
                return replace(timed, seconds=timed.seconds + audit_seconds * len(rows))

            precision: str = precision_name(runtime.dtype)
            if runtime.int8:
                precision += " and int8"
            return LoadedContender(f"{precision}, with an audit of {AUDIT_SHARE:.0%} of the rows", with_audit)

        loaded = LoadedContender(precision_name(runtime.dtype), with_clock(partial(answer, exact, {}), runtime))
        return [Contender(fast_name, load_fast), Contender(name, lambda: loaded)]

    def _peers(self, folder: Path, runtime: Runtime, may_compile: bool, scratch: Path) -> list[Contender]:
        """Return the benchmark entries that run the masked LM through other libraries, for comparison with --fast.

        One computes exactly and, on a CPU, another in int8. Each also comes with its passages cut short. Their
        agreement is with the exact one and not with recam, since they score an option by its first token alone.
        """
        practice = self._data.practice

        @cache
        def exact() -> PlainMlm:
            if runtime.on_cpu and may_compile:
                with suppress(LeftOut):
                    return openvino.at_its_best(folder, runtime, practice)
            return tuning.best_mlm(folder, runtime, practice, may_compile)

        starts: dict[str, Callable[[], PlainMlm]] = {"the peer": exact}
        if runtime.on_cpu:
            starts["the int8 peer"] = cache(partial(ctranslate.int8_mlm, folder, scratch / "int8", practice))
        for name, start in list(starts.items()):
            starts |= {f"{name}, {tokens} tokens": partial(_cut, start, tokens) for tokens in _CUTS}
        return [self._peer(name, start) for name, start in starts.items()]

    def _peer(self, name: str, start: Callable[[], PlainMlm]) -> Contender:
        """Return a benchmark entry that builds another library's scorer, times it, and records its answers."""
        notes = self._notes[name] = _Notes("the peer")

        def load() -> LoadedContender:
            peer = start()

            def answer(rows: Rows) -> Sequence[int]:
                answers = peer(rows)
                notes.answers.update(zip(rows, answers, strict=True))
                return answers

            return LoadedContender(f"{peer.library}, {peer}", with_clock(answer), self._warm_up)

        return Contender(name, load)

    def _quality(self, name: str) -> dict[str, Any]:
        """Return one benchmark entry's accuracy, and the share of its answers that equal those of its exact reference.

        For an entry with --fast, the result also has its computation as a share of exact scoring's, and the thresholds
        that it learnt, with the rows and seconds which that took.
        """
        notes, rows = self._notes[name], self._data.rows
        reference, labelled = self._notes[notes.reference], [row for row in rows if row.label is not None]
        quality = {
            "same_answers": fmean(notes.answers[row] == reference.answers[row] for row in rows),
            "accuracy": fmean(notes.answers[row] == row.label for row in labelled) if labelled else None,
        }
        if not notes.learning:
            return quality
        fast_work = sum(notes.work[row] + notes.audit_work for row in rows)
        exact_work = sum(reference.work[row] for row in rows)
        return quality | {"work": fast_work / max(1, exact_work), "learning": notes.learning}


def _cut(start: Callable[[], PlainMlm], tokens: int) -> PlainMlm:
    """Return a copy of a benchmark's baseline scorer that reads at most `tokens` tokens of a row.

    On a CPU, its batch size grows to suit that length.
    """
    peer = copy(start())
    if peer.device.type == "cpu":
        peer.batch_size = max(peer.batch_size, _CUT_BATCH_TOKENS // tokens)
    peer.limit = min(peer.limit, tokens)
    return peer
