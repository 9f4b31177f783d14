"""One stage of a system as passes that go one way: questions are encoded, the model runs, and answers are decoded."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from random import Random
from typing import Any

from torch import Tensor

from recam.core.formats import Recipe, StageSpec
from recam.core.ladder import Step, climb
from recam.core.records import Answer, Question, Summary, by_row
from recam.core.timings import timed
from recam.models.fine_tuning import FineTuning
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.runner import Runner
from recam.models.shared_passes import share_passes
from recam.models.tokenize.filled import FilledQuestion
from recam.models.trainable import TrainableModel
from recam.systems.processor import EncodedQuestion, Processor, RowMetrics

Summarize = Callable[[Sequence[str]], list[Summary]]


class Pipeline:
    def __init__(self, processor: Processor, model: Model, summarize: Summarize) -> None:
        self.processor, self.model, self.runner, self._summarize = processor, model, Runner(model), summarize

    def reading_as(self, spec: StageSpec, summarize: Summarize, int8: bool) -> "Pipeline":
        """Return a pipeline that shares this one's weights, and reads what `spec` says. Only some models have int8."""
        model, other = self.model, copy(self)
        other.processor = type(self.processor)(spec, model.tokenizer, model.position_limit, model.config, None)
        other.runner = Runner(replace(model, layers=model.int8_layers) if int8 and model.int8_layers else model)
        other._summarize = summarize
        return other

    @cached_property
    def trainable(self) -> TrainableModel:
        return FineTuning(self.model, self.processor.recipe or Recipe(), self.processor.tokenizer.plain_word)

    @timed("tokenizing")
    def read(
        self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]] | None = None
    ) -> list[EncodedQuestion]:
        """Tokenize, and summarize where the context asks for it. `Processor.refusal` must have passed them all."""
        encodings = self.processor.read(questions, options or self.processor.fill(questions))
        wanted = list(map(self.processor.texts_to_summarize, encodings))
        if not any(wanted):
            return encodings
        summaries = iter(self._summarize([text for texts in wanted for text in texts]))
        return self.processor.with_summaries(encodings, [list(islice(summaries, len(texts))) for texts in wanted])

    def answer(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """One answer for each question, in order, and whatever else is in `encodings`."""
        inputs = _encoded(encodings, self.processor.encode)
        layers = self.model.config.num_hidden_layers
        return [
            replace(self.processor.decode(encoding, outputs), work=layers * tokens)
            for encoding, outputs, tokens in zip(
                encodings, self._run(encodings, inputs), _tokens(encodings, inputs), strict=True
            )
        ]

    def decide(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """`answer`, from the start of each context alone where the settings allow that and the model is sure."""
        if (sure := self.processor.spec.reread_below) is None:
            return self.answer(encodings)
        skimmed = {encoding: self.processor.skimmed(encoding) for encoding in encodings}
        skim: Step[EncodedQuestion, Answer] = Step(
            lambda rows: self.answer([skimmed[row] for row in rows]),
            lambda row, answer: skimmed[row] is row or answer.confidence >= sure,
        )
        return climb(encodings, skim, Step(self.answer))

    def prepare(self, encodings: Sequence[EncodedQuestion]) -> list[EncodedQuestion]:
        """Add what training would otherwise compute again in every epoch."""
        return list(encodings)

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        return self.processor.examples(encoding, random)

    def pretraining_examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        """For a masked LM: the context and the rightly filled question, with random tokens to restore."""
        cloze = self.processor.cloze
        return [cloze.masked_at_random(cloze.encode(encoding.options[encoding.label], encoding.context).ids, random)]

    def metrics(self, encodings: Sequence[EncodedQuestion]) -> list[RowMetrics]:
        """How well it does on each labelled question."""
        outputs = self._run(encodings, _encoded(encodings, self.processor.encode_labelled))
        return list(map(self.processor.row_metrics, encodings, outputs))

    def loss(self, encoding: EncodedQuestion) -> Tensor:
        """Of a labelled question's right option, as a function of the input's embeddings."""
        return next(self.trainable.losses([self.processor.right_example(encoding)]))

    def _run(self, encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> list[list[Output]]:
        top = self.processor.top_classes
        if _has_many_gaps(encodings):
            parts = [part for row in _inputs_by_row(encodings, inputs) for part in share_passes(row)]
            passes = list(dict.fromkeys(part.shared for part in parts))
            by_pass = dict(zip(passes, self.runner.scores(passes, top), strict=True))
            outputs = iter([part.of(by_pass[part.shared]) for part in parts])
        else:
            outputs = iter(self.runner.scores(list(chain.from_iterable(inputs)), top))
        return [list(islice(outputs, len(own))) for own in inputs]


def _has_many_gaps(encodings: Sequence[EncodedQuestion]) -> bool:
    """True if any passes could be shared. Looking for those would slow the host's work on other rows."""
    return any(encoding.question.gaps for encoding in encodings)


def _inputs_by_row(encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> Iterator[list[list[Input]]]:
    """Yield for each row the inputs of each of its gaps."""
    rows = by_row(zip(encodings, inputs, strict=True), lambda pair: pair[0].question)
    return ([its_inputs for _, its_inputs in gaps] for gaps in rows)


def _tokens(encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> Iterator[int]:
    """Yield the tokens that the model reads for each question. The gaps of a row have equal shares of its passes."""
    if not _has_many_gaps(encodings):
        yield from (sum(len(one.ids) for one in its_inputs) for its_inputs in inputs)
        return
    for gaps in _inputs_by_row(encodings, inputs):
        passes = {part.shared for part in share_passes(gaps)}
        yield from [sum(len(one.ids) for one in passes) // len(gaps)] * len(gaps)


@timed("tokenizing")
def _encoded(
    encodings: Sequence[EncodedQuestion], encode: Callable[[EncodedQuestion], list[Input]]
) -> list[list[Input]]:
    return list(map(encode, encodings))
