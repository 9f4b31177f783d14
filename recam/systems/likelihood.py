"""`likelihood` chooses the option with which a language model finds the question likeliest after the passage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recam.core.flags import PASSAGE
from recam.core.formats import Recipe, StageSpec
from recam.core.records import Question
from recam.models.inputs import Task
from recam.models.summarize.prompt import Prompt
from recam.models.tokenize.filled import FilledQuestion
from recam.models.tokenize.tokens import PlainTokenizer
from recam.systems.continuations import ContinuationProcessor
from recam.systems.processor import EncodedQuestion

DEFAULT_PROMPT = f"Summarize this article in one sentence.\n\n{PASSAGE}\n\nSummary:"


class Likelihood(ContinuationProcessor):
    task = Task.CAUSAL_LM
    reads_continuations = True

    def __init__(
        self, spec: StageSpec, tokenizer: PlainTokenizer, position_limit: int, config: Any, recipe: Recipe | None
    ) -> None:
        template = spec.model.prompt or DEFAULT_PROMPT
        if template.rstrip(" ").endswith(PASSAGE):
            # Without a break, the question would read as the rest of the passage's last sentence.
            template = template.rstrip(" ") + "\n"
        self._prompt = Prompt(template, tokenizer, position_limit - tokenizer.overhead - 1)
        super().__init__(spec, tokenizer, position_limit - self._prompt.length - 1, config, recipe)
        self.cloze.spaces_context = self._prompt.head.endswith(" ")
        if config.is_encoder_decoder:
            self._opening, self._closing = tokenizer.opening, tokenizer.closing
        else:
            # GPT-2's tokenizer adds no start token, though the model was trained with one.
            self._opening, self._closing = tokenizer.opening or (tokenizer.start_id,), ()

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        follows_text = not self.config.is_encoder_decoder and not self._prompt.tail.endswith("\n")
        # The prompt stands before a question even if its passage is empty, so each is filled as if it had one.
        return self.cloze.fill([replace(question, passage=PASSAGE) for question in questions], follows_text)

    def prompt_ids(self, encoding: EncodedQuestion) -> np.ndarray:
        parts = (self._opening, self._prompt.head_ids, encoding.context, self._prompt.tail_ids, self._closing)
        return np.concatenate([np.asarray(part, np.int32) for part in parts])

    def continuation(self, option: FilledQuestion) -> tuple[int, ...]:
        question = option.before + option.gap + option.after
        return self._opening + question + self._closing if self.config.is_encoder_decoder else question
