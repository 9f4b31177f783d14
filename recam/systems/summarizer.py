"""`summarizer` (Shukla et al.): fine-tuning a summarizer, with the passage in and the filled question out."""

from collections.abc import Sequence
from statistics import fmean

from recam.core.records import Question
from recam.models.inputs import Input, Output
from recam.models.summarize.prompt import Prompt, usual_prompt
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.processor import EncodedQuestion, RowMetrics
from recam.systems.t5 import T5, with_continuations

_NO_QUESTION = FilledQuestion((), (), ())


class SummarizerTuning(T5):
    @property
    def top_classes(self) -> int:
        return 1

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        return self.cloze.fill(questions, with_context=False)

    def read(self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]]) -> list[EncodedQuestion]:
        """The passage as the summarizer will get it later, with no question beside it."""
        template = self.spec.model.prompt or usual_prompt(self.config)
        prompt = Prompt(template, self.tokenizer, self.cloze.room([_NO_QUESTION]))
        passages = prompt.encode([question.passage for question in questions])
        return [
            EncodedQuestion(question, filled, ids, is_cut)
            for question, filled, (ids, is_cut) in zip(questions, options, passages, strict=True)
        ]

    def prompt(self, encoding: EncodedQuestion, options: Sequence[FilledQuestion]) -> Input:
        passage = self.cloze.encode(_NO_QUESTION, encoding.context)
        return with_continuations(passage.ids, [tuple(self.cloze.encode(option).ids.tolist()) for option in options])

    def encode_labelled(self, encoding: EncodedQuestion) -> list[Input]:
        return [self.right_example(encoding).input]

    def row_metrics(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> RowMetrics:
        """By the summary's tokens: the share that it would write next, and their mean loss."""
        [output], tokens = outputs, self.right_example(encoding).targets
        return RowMetrics(
            fmean([token] == top for token, top in zip(tokens, output.top, strict=True)), -fmean(output.scores)
        )
