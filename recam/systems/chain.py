"""Run a system's stages in turn. Each stage loads, summarizes and scores only for the rows that reach it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from recam.core.formats import ModelRef, Recipe, StageSpec, SummarySettings, SystemSpec
from recam.core.records import GAP, Answer, Outcome, Question, Rejection, Summary
from recam.core.timings import timed
from recam.models.cache_backend import CacheBackend
from recam.models.model import load_model
from recam.models.runtime import Runtime
from recam.models.summarize.summarizer import Summarizer
from recam.systems import GPU_GROUP_ROWS, STAGES, why_not_many_gaps
from recam.systems.capitals import with_lower_case_options
from recam.systems.ensemble import answer_together
from recam.systems.head import HeadProcessor
from recam.systems.head_pipeline import HeadPipeline, VectorCaches
from recam.systems.overlap import QUEUED_ROWS, overlapped
from recam.systems.pipeline import Pipeline
from recam.systems.scoring_pipeline import Summarize

_LONG_PASSAGE = "Rain fell all day. " * 2000


class Scorer:
    """A `Scorer` answers questions with any system, and holds one worker's models.

    Each model is loaded when first needed, and shared between the systems that use it. Several threads may ask at once,
    and take turns with the models.
    """

    def __init__(
        self,
        opened: Callable[[ModelRef], AbstractContextManager[Path]],
        runtime: Runtime,
        cache: Callable[[ModelRef], CacheBackend[Summary]] | None = None,
        vector_cache: VectorCaches | None = None,
        summaries: SummarySettings | None = None,
    ) -> None:
        self.runtime, self._summaries = runtime, summaries
        self._opened, self._cache, self._vector_cache = opened, cache, vector_cache
        self._stages: dict[tuple[StageSpec, ModelRef | None, bool], Pipeline] = {}
        self._by_weights: dict[StageSpec, Pipeline] = {}  # by a spec that leaves out what is read
        self._summarizers: dict[ModelRef, Summarizer] = {}

    @timed("loading")
    def load_stage(self, spec: StageSpec, summarizer: ModelRef | None, recipe: Recipe | None = None) -> Pipeline:
        """Load a fresh copy of a stage's model, and return the pipeline that answers questions with it.

        No other pipeline shares its weights. With a training `recipe`, it can be trained.
        """
        with self._opened(spec.model) as folder:
            return load_pipeline(spec, folder, self.runtime, self._summarize(summarizer), recipe, self._vector_cache)

    def save_summaries(self) -> None:
        """Write every summarizer's new summaries to its cache."""
        for summarizer in list(self._summarizers.values()):
            summarizer.save()

    def unload_summarizers(self) -> None:
        """Unload the summarizers to free their memory. They load again when needed."""
        for summarizer in self._summarizers.values():
            summarizer.unload()

    def warm_up(self, system: SystemSpec) -> None:
        """Load and run each of the system's models on a harmless row of the greatest length."""
        question = Question("", GAP, ("yes", "no"))
        for chain in system.chains:
            for spec in chain.stages:
                stage = self.stage(spec, chain.summarizer)
                [encoding] = stage.read([question])
                cloze = stage.processor.cloze
                [context] = cloze.context_ids([_LONG_PASSAGE])
                stage.answer([replace(encoding, context=context[: cloze.room(encoding.options)])])
            if chain.summarizer:
                self._summarizer(chain.summarizer).warm_up(_LONG_PASSAGE)

    def answer(self, system: SystemSpec, questions: Sequence[Question], int8: bool = False) -> list[Outcome]:
        """Return a system's answer or rejection for each question, in order. A system without stages only summarizes.

        With `int8`, products are in int8 where the runtime and the model have that.
        """
        if not system.stages and system.summarizer:
            summaries = self._summarizer(system.summarizer)([question.passage for question in questions])
            return [Answer(None, (), None, summary.truncated, summary.text) for summary in summaries]
        if system.ensemble:
            with timed("scoring"):
                return answer_together(system.ensemble, questions, partial(self.answer, int8=int8))
        answer = partial(self._through_stages, system, int8=int8)
        if self.runtime.on_cpu:
            return answer(questions)
        with timed(None):  # the groups' threads count their own time
            if system.summarizer:  # its search wants many passages at once, and keeps the lock until it ends
                return overlapped(answer, questions, GPU_GROUP_ROWS, nullcontext())
            return overlapped(answer, questions, QUEUED_ROWS, self.runtime.model_lock)

    def has_int8(self, system: SystemSpec) -> bool:
        """Load the system's first model, and return True if it can compute in int8."""
        first = system.chains[0]
        return self.stage(first.stages[0], first.summarizer).model.int8_layers is not None

    @timed("scoring")
    def _through_stages(self, system: SystemSpec, questions: Sequence[Question], int8: bool) -> list[Outcome]:
        """Answer questions with a system's stages, each of which gets those that the one before left undecided."""
        outcomes: dict[int, Answer | Rejection] = {}
        undecided = dict(enumerate(map(with_lower_case_options, questions)))
        if reason := why_not_many_gaps(system.name):
            for index in [index for index, question in undecided.items() if question.gaps]:
                outcomes[index] = undecided.pop(index).rejected(reason)
        for spec in system.stages:
            if not undecided:
                break
            stage = self.stage(spec, system.summarizer, int8)
            filled = dict(zip(undecided, stage.processor.fill(list(undecided.values())), strict=True))
            for index, options in filled.items():
                if reason := stage.processor.refusal(options):
                    outcomes[index] = undecided.pop(index).rejected(reason)
            answers = stage.decide(stage.read(list(undecided.values()), [filled[index] for index in undecided]))
            for index, answer in zip(list(undecided), answers, strict=True):
                if not answer.is_finite:
                    outcomes[index] = undecided.pop(index).rejected(f"the {spec.name} model's scores are not finite")
                    continue
                earlier = outcomes.get(index)
                outcomes[index] = _merged(earlier, answer) if isinstance(earlier, Answer) else answer
                if answer.prediction is not None:
                    del undecided[index]
        return [outcomes[index] for index in range(len(questions))]

    def stage(self, spec: StageSpec, summarizer: ModelRef | None, int8: bool = False) -> Pipeline:
        """Return the pipeline that answers questions for one stage of a system, loading and caching it at first use.

        Stages that differ only in the context that they read share weights.
        """
        key = spec, summarizer, int8
        if key not in self._stages:  # asked first without the lock, which is held whenever a model runs
            weights = spec.model_copy(update={"context": "none", "max_tokens": None, "reread_below": None})
            with self.runtime.model_lock:
                if weights not in self._by_weights:
                    self._by_weights[weights] = self.load_stage(spec, summarizer)
                self._stages[key] = self._by_weights[weights].with_spec(spec, self._summarize(summarizer), int8)
        return self._stages[key]

    def _summarize(self, summarizer: ModelRef | None) -> Summarize:
        """Return the function that summarizes passages with the given model, or one that raises if there is none."""
        return self._summarizer(summarizer) if summarizer else _no_summaries

    def _summarizer(self, model: ModelRef) -> Summarizer:
        if model not in self._summarizers:
            cache = self._cache(model) if self._cache else None
            made = Summarizer(partial(self._opened, model), self.runtime, cache, self._summaries, model.prompt)
            self._summarizers.setdefault(model, made)  # another thread may have been first
        return self._summarizers[model]


def load_pipeline(
    spec: StageSpec,
    folder: Path,
    runtime: Runtime,
    summarize: Summarize,
    recipe: Recipe | None = None,
    vector_cache: VectorCaches | None = None,
) -> Pipeline:
    """Load a stage's model from `folder`, and return its pipeline. With a `recipe`, it is set up for training."""
    processor_class = STAGES[spec.name].processor_class
    model = load_model(
        processor_class.task, folder, runtime, None if issubclass(processor_class, HeadProcessor) else recipe
    )
    processor = processor_class(spec, model.tokenizer, model.position_limit, model.config, recipe)
    if isinstance(processor, HeadProcessor):
        return HeadPipeline(processor, model, summarize, vector_cache)
    return Pipeline(processor, model, summarize)


def _no_summaries(passages: Sequence[str]) -> list[Summary]:
    raise AssertionError("a system whose context summarizes has a summarizer")


def _merged(earlier: Answer, answer: Answer) -> Answer:
    """Return the answer of a system's later stage, merged with what an earlier stage found for the same question.

    The earlier summary and top words fill in for missing ones. Truncation in either counts, and their computing costs
    are added.
    """
    return replace(
        answer,
        truncated=answer.truncated or earlier.truncated,
        summary=earlier.summary if answer.summary is None else answer.summary,
        top_words=answer.top_words or earlier.top_words,
        work=answer.work + earlier.work,
    )
