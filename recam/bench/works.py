"""The four works that `recam bench` times, each with its contenders."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import torch

from recam.bench import ctranslate, flop
from recam.bench.peers import (
    PlainCascade,
    PlainClassifier,
    PlainMlm,
    PlainSummarizer,
    PlainTraining,
    chunks,
    precision_name,
)
from recam.bench.race import Contender, Rows, Run, fastest, race, timed, warmed
from recam.errors import first_line
from recam.nn.beam_rules import Rules
from recam.nn.optimizer import SharedOptimizer, Team
from recam.nn.runtime import Runtime
from recam.records import Answer
from recam.settings import ModelRef, Recipe, StageSpec, SystemSpec
from recam.summarize.generator import Generator, complete_settings
from recam.systems import SYSTEMS
from recam.systems.chain import Scorer

_GPU_TRAINING_BATCH = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Heat:
    """The rows of one work. Contenders warm up, and peers find their settings, on the practice rows."""

    practice: Rows
    rounds: Sequence[Rows]

    @property
    def rows(self) -> Rows:
        return [row for rows in self.rounds for row in rows]


class Works:
    def __init__(self, runtime: Runtime, folder_of: Callable[[str], Path], reread_below: float | None) -> None:
        """`folder_of` gives the models: "mlm", "summarizer" and "classifier"."""
        self._runtime, self._folder_of, self._reread_below = runtime, folder_of, reread_below
        self._best: dict[str, Any] = {}  # the peers' settings, once found

    def scoring(self, heat: Heat) -> dict[str, Any]:
        ours = [self._scorer(name, runtime, self.system("mlm"), heat) for name, runtime in self._variants]
        if self._reread_below is not None:
            system = self.system("mlm", self._reread_below)
            ours.append(
                self._scorer(f"{ours[0].name} --reread-below {self._reread_below}", self._runtime, system, heat)
            )
        paper = PlainMlm(self._folder_of("mlm"), self._runtime.device, torch.float32)
        reference = warmed("(a) the paper's recipe", str(paper), paper, heat.practice[:1])
        guide = self._at_its_best(PlainMlm, "mlm", heat)
        contenders = [*ours, reference, Contender("(b) padded batches", str(guide), timed(guide))]
        return race(contenders, heat.rounds, self._runtime, reference, flop.of_scoring(paper, heat.rows))

    def summaries(self, heat: Heat) -> dict[str, Any]:
        variants = self._variants
        if self._runtime.dtype is not torch.float32:
            variants = [*variants, ("recam in fp32", replace(self._runtime, dtype=torch.float32, tuned_gpu=False))]
        ours = [self._summarizer(name, runtime, heat) for name, runtime in variants]
        guide = self._at_its_best(PlainSummarizer, "summarizer", heat)
        rules = Rules.of(complete_settings(guide.model.generation_config))
        with tempfile.TemporaryDirectory() as scratch:
            others = list(self._ctranslate(Path(scratch) / "model", rules, guide.limit, heat))
            contenders = [*ours, Contender("(b) padded batches", str(guide), timed(guide)), *others]
            return race(contenders, heat.rounds, self._runtime, ours[-1], flop.of_summaries(guide, rules, heat.rows))

    def cascade(
        self, heat: Heat, on_ray: Callable[[SystemSpec, PlainCascade], list[Contender]] | None
    ) -> dict[str, Any]:
        """`on_ray` gives the same two as contenders that run through Ray."""
        system, few = self.system("cascade"), replace(heat, practice=heat.practice[: max(8, len(heat.practice) // 8)])
        mlm = self._at_its_best(PlainMlm, "mlm", few)
        classifier = PlainClassifier(
            self._folder_of("classifier"), mlm.device, mlm.dtype, 5 * mlm.batch_size, mlm.attention
        )
        guide = PlainCascade(mlm, self._at_its_best(PlainSummarizer, "summarizer", few), classifier).unloaded()
        del mlm
        alone = [self._scorer(f"{name} without Ray", runtime, system, few) for name, runtime in self._variants]
        if on_ray:
            ours, theirs = on_ray(system, guide)
            return race([ours, *alone, theirs], heat.rounds, self._runtime, alone[-1])
        theirs = warmed("(b) without Ray", f"summaries in {guide.summarizer}", guide, few.practice[:1])
        return race([*alone, theirs], heat.rounds, self._runtime, alone[-1])

    def training(self, heat: Heat) -> dict[str, Any]:
        recipe, [spec] = Recipe(), self.system("mlm").stages
        size = SYSTEMS["mlm"][0].processor_class.batch_size if self._runtime.on_cpu else _GPU_TRAINING_BATCH
        settings = f"{precision_name(self._runtime.dtype)}, batches of {size}, all layers"

        def trainer(runtime: Runtime) -> Run:
            stage = Scorer(_folder, runtime).load_stage(spec, None, recipe)
            stage.learner.set_dropout(True)
            adam = SharedOptimizer(stage.learner, recipe.learning_rate, Team())

            def train(rows: Rows) -> list[float]:
                readings = stage.read([replace(row, label=row.label or 0) for row in rows])
                examples = [example for reading in readings for example in stage.examples(reading, Random(0))]
                return [loss for batch in chunks(examples, size) for loss in [adam.step(batch)] * len(batch)]

            return train

        runs = [(name, trainer(runtime)) for name, runtime in self._variants]
        runs.append(("a plain loop", PlainTraining(self._folder_of("mlm"), self._runtime, size, recipe.learning_rate)))
        contenders = [warmed(name, settings, run, heat.practice[:size]) for name, run in runs]
        return race(contenders, heat.rounds, self._runtime, None)

    def system(self, name: str, reread_below: float | None = None) -> SystemSpec:
        def model(role: str) -> ModelRef:
            return ModelRef(name=str(self._folder_of(role)), revision=role, on_hub=False)

        stages = tuple(
            StageSpec(
                name=stage.name,
                model=model("classifier" if stage.needs_training else "mlm"),
                context=stage.default_context,
                max_tokens=stage.default_max_tokens,
                reread_below=reread_below,
            )
            for stage in SYSTEMS[name]
        )
        summarizes = any(stage.context.summarizes for stage in stages)
        return SystemSpec(name=name, stages=stages, summarizer=model("summarizer") if summarizes else None)

    @cached_property
    def _variants(self) -> list[tuple[str, Runtime]]:
        plain = ("recam", replace(self._runtime, tuned_gpu=False))
        return [("recam --tuned-gpu", self._runtime), plain] if self._runtime.tuned_gpu else [plain]

    def _scorer(self, name: str, runtime: Runtime, system: SystemSpec, heat: Heat) -> Contender:
        scorer = Scorer(_folder, runtime)
        scorer.exercise(system)

        def predict(rows: Rows) -> list[int | None]:
            return [one.prediction if isinstance(one, Answer) else None for one in scorer.answer(system, rows)]

        return warmed(name, precision_name(runtime.dtype), predict, self._warm_up(heat))

    def _summarizer(self, name: str, runtime: Runtime, heat: Heat) -> Contender:
        generator = Generator(self._folder_of("summarizer"), runtime)

        def summarize(rows: Rows) -> list[str]:
            return [summary.text for summary in generator.summarize([row.passage for row in rows])]

        return warmed(name, precision_name(runtime.dtype), summarize, self._warm_up(heat))

    def _warm_up(self, heat: Heat) -> Rows:
        return heat.practice[:2] if self._runtime.on_cpu else heat.practice

    def _at_its_best(self, kind: Any, role: str, heat: Heat) -> Any:
        if role in self._best:
            return replace(self._best[role])
        peer = kind.at_its_best(self._folder_of(role), self._runtime, heat.practice)
        self._best[role] = replace(peer)  # without its weights
        return peer

    def _ctranslate(self, converted: Path, rules: Rules | None, limit: int, heat: Heat) -> Iterator[Contender]:
        if not self._runtime.on_cpu:
            return
        if not find_spec("ctranslate2") or not rules:
            cause = "it is not installed: pip install ctranslate2" if rules else "it lacks the model's settings"
            log.warning("CTranslate2 is left out, since %s.", cause)
            return
        folder = self._folder_of("summarizer")
        try:
            ctranslate.convert(folder, converted)
        except (ValueError, AttributeError) as error:
            log.warning("CTranslate2 is left out, since it cannot convert the summarizer: %s.", first_line(error))
            return
        for compute in ("float32", "int8"):
            settings, run = fastest(
                "(c)", ctranslate.candidates(folder, converted, rules, limit, compute), heat.practice
            )
            yield Contender(f"(c) CTranslate2 in {compute}", settings, timed(run))


def _folder(model: ModelRef) -> Path:
    return Path(model.name)
