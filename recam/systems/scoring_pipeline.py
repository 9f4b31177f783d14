"""Answer questions with one stage of a system: encode them, run the model, and decode its outputs."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from typing import Self

from recam.core.formats import StageSpec
from recam.core.ladder import Step, climb
from recam.core.records import Answer, Question, Summary, by_row
from recam.core.timings import timed
from recam.models.inputs import Input, Output
from recam.models.model import Model
from recam.models.runner import Runner
from recam.models.shared_passes import share_passes
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.processor import EncodedQuestion, Processor

Summarize = Callable[[Sequence[str]], list[Summary]]


class ScoringPipeline:
    """A `ScoringPipeline` answers questions with one stage's processor and model. It knows nothing of training."""

    def __init__(self, processor: Processor, model: Model, summarize: Summarize) -> None:
        self.processor, self.model, self.runner, self._summarize = processor, model, Runner(model), summarize

    def with_spec(self, spec: StageSpec, summarize: Summarize, int8: bool) -> Self:
        """Return a copy of this question-answering pipeline that shares its weights, but reads as `spec` says.

        `spec` gives its context and token limit. With `int8`, it runs the model's int8 layers if there are any.
        """
        model, pipeline = self.model, copy(self)
        pipeline.processor = type(self.processor)(spec, model.tokenizer, model.position_limit, model.config, None)
        pipeline.runner = Runner(replace(model, layers=model.int8_layers) if int8 and model.int8_layers else model)
        pipeline._summarize = summarize
        return pipeline

    @timed("tokenizing")
    def read(
        self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]] | None = None
    ) -> list[EncodedQuestion]:
        """Tokenize questions with their passages, or with summaries that are made here where --context asks for them.

        It returns the encoded questions. `options` is the questions' `Processor.fill`, if the caller has it.
        `Processor.refusal` must pass them all.
        """
        encodings = self.processor.read(questions, options or self.processor.fill(questions))
        wanted = list(map(self.processor.texts_to_summarize, encodings))
        if not any(wanted):
            return encodings
        summaries = iter(self._summarize([text for texts in wanted for text in texts]))
        return self.processor.with_summaries(encodings, [list(islice(summaries, len(texts))) for texts in wanted])

    def answer(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """Run the model on encoded questions, and return their answers in order. No answer depends on the others."""
        inputs = self._encode(encodings, self.processor.encode)
        by_question = zip(encodings, self._run(encodings, inputs), _tokens_read(encodings, inputs), strict=True)
        layers = self.model.config.num_hidden_layers
        return [
            replace(self.processor.decode(encoding, outputs), work=layers * tokens)
            for encoding, outputs, tokens in by_question
        ]

    def decide(self, encodings: Sequence[EncodedQuestion]) -> list[Answer]:
        """Answer each question from the start of its context, and again from all of it if the model is unsure.

        Unless the stage has a `reread_below`, every context is read in full at once.
        """
        threshold = self.processor.spec.reread_below
        if threshold is None:
            return self.answer(encodings)
        skimmed = {encoding: self.processor.skimmed(encoding) for encoding in encodings}
        skim: Step[EncodedQuestion, Answer] = Step(
            lambda rows: self.answer([skimmed[row] for row in rows]),
            lambda row, answer: skimmed[row] is row or answer.confidence >= threshold,
        )
        return climb(encodings, skim, Step(self.answer))

    @timed("tokenizing")
    def _encode(
        self, encodings: Sequence[EncodedQuestion], encode: Callable[[EncodedQuestion], list[Input]]
    ) -> list[list[Input]]:
        return list(map(encode, encodings))

    def _run(self, encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> list[list[Output]]:
        """Run the model, and return an output for each input of each question.

        Gaps of the same text share a forward pass wherever their inputs have the same tokens.
        """
        top = self.processor.top_classes
        if _has_many_gaps(encodings):
            parts = [part for row in _inputs_by_row(encodings, inputs) for part in share_passes(row)]
            passes = list(dict.fromkeys(part.shared for part in parts))
            by_pass = dict(zip(passes, self.runner.scores(passes, top), strict=True))
            outputs = iter([part.of(by_pass[part.shared]) for part in parts])
        else:  # looking for shared passes would slow the host's work
            outputs = iter(self.runner.scores(list(chain.from_iterable(inputs)), top))
        return [list(islice(outputs, len(question_inputs))) for question_inputs in inputs]


def _has_many_gaps(encodings: Sequence[EncodedQuestion]) -> bool:
    """True if any of the questions is one of several gaps in a text, so that they could share forward passes."""
    return any(encoding.question.gaps for encoding in encodings)


def _inputs_by_row(encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> Iterator[list[list[Input]]]:
    """Group the model inputs by the data row that they come from, and yield each row's inputs, gap by gap."""
    rows = by_row(zip(encodings, inputs, strict=True), lambda pair: pair[0].question)
    return ([gap_inputs for _, gap_inputs in gaps] for gaps in rows)


def _tokens_read(encodings: Sequence[EncodedQuestion], inputs: Sequence[list[Input]]) -> Iterator[int]:
    """Yield how many tokens the model reads for each question.

    Gaps of the same text share forward passes, whose tokens are divided equally among them.
    """
    if not _has_many_gaps(encodings):
        yield from (sum(len(sequence.ids) for sequence in question_inputs) for question_inputs in inputs)
        return
    for gaps in _inputs_by_row(encodings, inputs):
        passes = {part.shared for part in share_passes(gaps)}
        yield from [sum(len(sequence.ids) for sequence in passes) // len(gaps)] * len(gaps)
