"""Define the works that `recam bench` times, each with its contenders."""

import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers as hf

from recam.core.formats import Precision, Recipe, SystemSpec
from recam.experiments.bench import ctranslate, flop, host, openvino, ours, tuning
from recam.experiments.bench.fast import FastBenchmark
from recam.experiments.bench.peers import (
    PapersMlm,
    Plain,
    PlainCascade,
    PlainClassifier,
    PlainMlm,
    PlainSummarizer,
    PlainTraining,
    precision_name,
)
from recam.experiments.bench.timing import (
    BenchRows,
    Contender,
    LoadedContender,
    RowFunction,
    Rows,
    benchmark,
    release_memory,
    with_clock,
)
from recam.models.runtime import Runtime
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.summarize.summary_model import complete_settings

if TYPE_CHECKING:
    from recam.experiments.bench.on_ray import OneWorker

# The rows of a round that a GPU gives to contenders that would otherwise take most of the time.
_PAPERS_ROWS, _FP32_SUMMARIES, _PLAIN_SUMMARIES = 256, 32, 256


class Benchmarks:
    """`Benchmarks` has one method for each work, which times recam against that work's peers."""

    def __init__(
        self,
        runtime: Runtime,
        folder_of: Callable[[str], Path],  # gives the models "mlm", "summarizer" and "classifier"
        reread_below: float | None = None,
        compile_peers: bool = True,
    ) -> None:
        self._runtime, self._folder_of = runtime, folder_of
        self._reread_below, self._compile_peers = reread_below, compile_peers
        self._best: dict[str, Any] = {}  # the peers' settings, once found

    def scoring(self, data: BenchRows) -> dict[str, Any]:
        """Benchmark recam's masked-LM scoring against other implementations, and return the figures.

        Those are Transformers, OpenVINO and the paper's code.
        """
        folder, runtime, warm_up = self._folder_of("mlm"), self._runtime, self._warm_up(data.practice)
        variants = self._variants("recam", partial(ours.scoring, ours.system("mlm", self._folder_of)), warm_up)
        if self._reread_below is not None:
            start = partial(ours.scoring, ours.system("mlm", self._folder_of, self._reread_below))
            variants.append(self._ours(f"recam --reread-below {self._reread_below}", start, warm_up))
        best = partial(self._best_mlm, data.practice, self._compile_peers)
        peers = [_peer("Transformers", best, self._on_gpu(warm_up) or ())]
        if runtime.on_cpu and self._compile_peers:
            peers.append(_peer("OpenVINO", partial(openvino.at_its_best, folder, runtime, data.practice)))
        paper = partial(PapersMlm, folder, runtime.device, torch.float32)
        reference = _peer("the paper's recipe", paper, data.practice[:1], self._on_gpu(_PAPERS_ROWS))
        return benchmark(
            [*variants, *peers, reference], data.rounds, runtime, reference, flop.of_scoring(paper(), data.rows)
        )

    def fast(self, data: BenchRows, agreement: float, others: Mapping[str, SystemSpec] | None = None) -> dict[str, Any]:
        """Benchmark recam's masked-LM system and any `others` with and without --fast, and return the figures.

        Other libraries are timed beside them. `others` holds further systems by name.
        """
        scorer = ours.local_scorer(self._runtime.for_fast())
        systems = {"recam": ours.system("mlm", self._folder_of), **(others or {})}
        return FastBenchmark(scorer, data, agreement).run(systems, self._folder_of("mlm"), self._compile_peers)

    def fast_host(self, data: BenchRows) -> dict[str, Any]:
        """Time what --fast does outside the model, in one process and in two, against tokenizing alone."""
        system = ours.system("mlm", self._folder_of)
        cpu_timing = with_clock(host.tokenizing(self._folder_of("mlm")), clock=time.process_time)
        with (
            host.fast_hosts(system, data.practice, 1) as one_process,
            host.fast_hosts(system, data.practice, 2) as two_processes,
        ):
            steps = "reading, encoding, decoding and writing"
            loaded = {
                "recam --fast": LoadedContender(f"{steps}, on one core", one_process, data.practice),
                "tokenizing alone": LoadedContender("CPU time of encode_batch_fast", cpu_timing, data.practice),
                "recam --fast in two processes": LoadedContender(
                    f"{steps}, on two cores", two_processes, data.practice
                ),
            }
            contenders = [Contender(name, partial(loaded.__getitem__, name)) for name in loaded]
            result = benchmark(contenders, data.rounds, Runtime.choose(False, "fp32"), None)
        return {**result, "time_over_tokenizing": 1 / result["contenders"][1]["ratio"]}

    def summaries(self, data: BenchRows) -> dict[str, Any]:
        """Time recam's beam search against Transformers' `generate` and CTranslate2."""
        folder, runtime = self._folder_of("summarizer"), self._runtime
        start = partial(ours.summaries, folder)
        variants = self._variants("recam", start, self._warm_up(data.practice))
        if runtime.dtype is not torch.float32:
            exact = self._ours("recam in fp32", start, data.practice[:2], "fp32", tuned_gpu=False)
            variants.append(replace(exact, most_rows=self._on_gpu(_FP32_SUMMARIES)))
        best = partial(self._best_summarizer, data.practice)
        generate = _peer("Transformers' generate", best, data.practice[:1], self._on_gpu(_PLAIN_SUMMARIES))
        # On a CPU CTranslate2 has no bf16, and compares with recam in fp32.
        plain = PlainSummarizer(folder, runtime.device, torch.float32 if runtime.on_cpu else runtime.dtype)
        beam_config = BeamConfig.of(complete_settings(_generation_settings(plain)))
        with tempfile.TemporaryDirectory() as scratch:
            best_translator = partial(
                ctranslate.at_its_best, plain, beam_config, Path(scratch) / "model", data.practice
            )
            # CTranslate2 comes last, since it keeps the GPU's memory that it has once taken.
            contenders = [*variants, generate, _peer(f"CTranslate2 in {precision_name(plain.dtype)}", best_translator)]
            return benchmark(
                contenders, data.rounds, runtime, variants[-1], flop.of_summaries(plain, beam_config, data.rows)
            )

    def cascade(self, data: BenchRows, on_ray: "OneWorker | None") -> dict[str, Any]:
        """Benchmark the `cascade` system against a copy made of plain Transformers, and return the figures.

        That system answers by a masked LM's top words, and else by a classifier. If `on_ray` is given, both are timed
        through Ray, and recam without Ray as well.
        """
        system, few = ours.system("cascade", self._folder_of), data.practice[: max(8, len(data.practice) // 4)]
        alone = self._variants("recam without Ray", partial(ours.scoring, system), self._warm_up(few))
        plain, most_rows = partial(self._plain_cascade, few), self._on_gpu(2 * _PLAIN_SUMMARIES)
        if not on_ray:
            peer = _peer("Transformers without Ray", plain, few[:1], most_rows)
            return benchmark([*alone, peer], data.rounds, self._runtime, alone[-1])

        def load_peer() -> LoadedContender:
            cascade = plain()
            return LoadedContender(str(cascade), partial(on_ray.peer, cascade))

        loaded = LoadedContender(precision_name(self._runtime.dtype), partial(on_ray.ours, system))
        first = Contender(self._name("recam through Ray", self._runtime.tuned_gpu), lambda: loaded)
        peer = Contender("Transformers through Ray", load_peer, most_rows)
        return benchmark([first, *alone, peer], data.rounds, self._runtime, alone[-1])

    def training(self, data: BenchRows, batch_size: int | None = None) -> dict[str, Any]:
        """Time recam's training steps against a plain PyTorch loop."""
        runtime, system = self._runtime, ours.system("mlm", self._folder_of)
        size = batch_size or ours.training_batch(runtime)
        warm_up = data.practice[:size] if runtime.on_cpu else data.practice
        settings = f", batches of {size}, all layers"

        def load_loop() -> LoadedContender:
            loop = PlainTraining(self._folder_of("mlm"), runtime, size, Recipe().learning_rate)
            if not runtime.on_cpu:
                tuning.fit_into_memory(loop, sorted(data.rows, key=lambda row: len(row.passage))[-size:])
            description = precision_name(runtime.dtype) + settings
            if loop.pass_size < size:
                description += f", in passes of {loop.pass_size} to fit the memory"
            return LoadedContender(description, with_clock(loop), warm_up)

        variants = self._variants("recam", partial(ours.TrainingSteps, system, batch_size=size), warm_up, settings)
        return benchmark([*variants, Contender("a plain loop", load_loop)], data.rounds, runtime, None)

    def host(self, data: BenchRows) -> dict[str, Any]:
        """Measure the CPU time of scoring without its forward pass, against that of tokenizing alone."""

        def contender(name: str, what: str, start: Callable[[], RowFunction]) -> Contender:
            def load() -> LoadedContender:
                timing = with_clock(start(), clock=time.process_time)  # of all the process's threads
                return LoadedContender(f"CPU time of {what}", timing, data.practice)

            return Contender(name, load)

        scoring = partial(host.scoring_without_layers, ours.system("mlm", self._folder_of))
        tokenizing = partial(host.tokenizing, self._folder_of("mlm"))
        contenders = [
            contender("recam", "mlm without its forward pass", scoring),
            contender("tokenizing alone", "encode_batch_fast on the passages", tokenizing),
        ]
        result = benchmark(contenders, data.rounds, Runtime.choose(False, "fp32"), None)
        return {**result, "time_over_tokenizing": 1 / result["contenders"][1]["ratio"]}

    def _variants(
        self, name: str, start: Callable[[Runtime], RowFunction], warm_up: Rows, settings: str = ""
    ) -> list[Contender]:
        """Return recam's entries in one benchmark: one with its own GPU code, if that is on, and one without it."""
        paths = (True, False) if self._runtime.tuned_gpu else (False,)
        return [self._ours(self._name(name, on), start, warm_up, tuned_gpu=on, settings=settings) for on in paths]

    def _name(self, name: str, tuned_gpu: bool) -> str:
        """Return a benchmark entry's name, adding --no-tuned-gpu if it runs on a GPU without recam's own GPU code."""
        return name if tuned_gpu or self._runtime.on_cpu else name.replace("recam", "recam --no-tuned-gpu")

    def _ours(
        self,
        name: str,
        start: Callable[[Runtime], RowFunction],
        warm_up: Rows,
        precision: Precision | None = None,
        tuned_gpu: bool = True,
        settings: str = "",
    ) -> Contender:
        """Return a benchmark entry that, when loaded, builds one of recam's functions with `start` and times its calls.

        The function gets a runtime of its own, with the given precision.
        """

        def load() -> LoadedContender:
            # The runtime is new, so that a fallback is blamed on this contender alone.
            chosen = precision or precision_name(self._runtime.dtype)
            runtime = Runtime.choose(not self._runtime.on_cpu, chosen, tuned_gpu and self._runtime.tuned_gpu)
            return LoadedContender(chosen + settings, with_clock(start(runtime), runtime), warm_up)

        return Contender(name, load)

    def _warm_up(self, practice: Rows) -> Rows:
        return practice[:1] if self._runtime.on_cpu else practice

    def _on_gpu(self, value: Any) -> Any:
        """Return `value` on a GPU, and None on a CPU."""
        return None if self._runtime.on_cpu else value

    def _best_mlm(self, practice: Rows, may_compile: bool) -> PlainMlm:
        peer = tuning.best_mlm(self._folder_of("mlm"), self._runtime, practice, may_compile)
        self._best["mlm"] = replace(peer)  # without its weights
        return peer

    def _best_summarizer(self, practice: Rows) -> PlainSummarizer:
        peer = tuning.best_summarizer(self._folder_of("summarizer"), self._runtime, practice)
        self._best["summarizer"] = replace(peer)
        return peer

    def _plain_cascade(self, practice: Rows) -> PlainCascade:
        """Return a plain Transformers baseline for the `cascade` system: a masked LM, a summarizer and a classifier.

        The models are not yet loaded, and have the fastest settings that were found for them. They are not compiled,
        since nearly all the time goes to summaries.
        """
        mlm = replace(self._best.get("mlm") or self._best_mlm(practice, may_compile=False))
        summarizer = replace(self._best.get("summarizer") or self._best_summarizer(practice))
        release_memory()
        classifier = PlainClassifier(
            self._folder_of("classifier"), mlm.device, mlm.dtype, 5 * mlm.batch_size, mlm.attention, mlm.few_shapes
        )
        return PlainCascade(mlm, summarizer, classifier)


def _peer(name: str, best: Callable[[], RowFunction], warm_up: Rows = (), most_rows: int | None = None) -> Contender:
    """Return a benchmark entry that gets another library's model from `best` when loaded, and times its calls.

    The time is that of the wall clock.
    """

    def load() -> LoadedContender:
        function = best()
        return LoadedContender(str(function), with_clock(function), warm_up)

    return Contender(name, load, most_rows)


def _generation_settings(plain: Plain) -> Any:
    """Read a summarizer's generation settings as Transformers would, without loading its weights."""
    try:
        return hf.GenerationConfig.from_pretrained(plain.folder)
    except OSError:  # older models keep them in their config
        return hf.GenerationConfig.from_pretrained(plain.folder, "config.json", _from_model_config=True)
