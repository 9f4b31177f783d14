"""`summarizer` (Shukla et al.) fine-tunes a summarizer to write the rightly filled question from the passage."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from recam.core.records import Question
from recam.models.inputs import Input, Output, Task
from recam.models.summarize.prompt import Prompt, usual_prompt
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.continuations import ContinuationProcessor
from recam.systems.processor import EncodedQuestion, RowMetrics

_NO_QUESTION = FilledQuestion((), (), ())


class SummarizerTuning(ContinuationProcessor):
    task = Task.SEQ2SEQ
    question_first = True

    @property
    def top_classes(self) -> int:
        return 1

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        return self.cloze.fill(questions, with_context=False)

    def read(self, questions: Sequence[Question], options: Sequence[list[FilledQuestion]]) -> list[EncodedQuestion]:
        """Tokenize each question's passage inside the summarizer's prompt, and return the encoded questions.

        The input is the same as scoring will use later, with no question beside the passage.
        """
        template = self.spec.model.prompt or usual_prompt(self.config)
        prompt = Prompt(template, self.tokenizer, self.cloze.room([_NO_QUESTION]))
        passages = prompt.encode([question.passage for question in questions])
        return [
            EncodedQuestion(question, filled, ids, is_cut)
            for question, filled, (ids, is_cut) in zip(questions, options, passages, strict=True)
        ]

    def prompt_ids(self, encoding: EncodedQuestion) -> np.ndarray:
        return self.cloze.encode(_NO_QUESTION, encoding.context).ids

    def continuation(self, option: FilledQuestion) -> tuple[int, ...]:
        return tuple(self.cloze.encode(option).ids.tolist())

    def encode_labelled(self, encoding: EncodedQuestion) -> list[Input]:
        return [self.right_example(encoding).input]

    def row_metrics(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> RowMetrics:
        """Return the share of the target summary's tokens that the model would write next, and their mean loss."""
        [output], tokens = outputs, self.right_example(encoding).targets
        accuracy = fmean([token] == top for token, top in zip(tokens, output.top, strict=True))
        return RowMetrics(accuracy, -fmean(output.scores))
