"""`t5` (Shukla et al.) has an encoder-decoder read the question, the options and the passage, and write the answer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recam.core.records import Question
from recam.models.inputs import Task
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.continuations import ContinuationProcessor
from recam.systems.processor import EncodedQuestion

# T5 was pretrained to fill a gap that is marked with the first, and to end what it writes with the second.
_GAP_TOKEN, _END_TOKEN = "<extra_id_0>", "<extra_id_1>"


class T5(ContinuationProcessor):
    """`T5` answers with the option that the model is likeliest to write, so it never gives a word that is no option."""

    task = Task.SEQ2SEQ
    question_first = True

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        prompted = [
            replace(question, text=f"question: {question.text} options: {', '.join(question.options)}. context:")
            for question in questions
        ]
        return super().fill(prompted)

    def prompt_ids(self, encoding: EncodedQuestion) -> np.ndarray:
        return self.cloze.encode(encoding.with_gap(self.tokenizer.token_id(_GAP_TOKEN)), encoding.context).ids

    def continuation(self, option: FilledQuestion) -> tuple[int, ...]:
        return self.tokenizer.token_id(_GAP_TOKEN), *option.gap, self.tokenizer.token_id(_END_TOKEN)
