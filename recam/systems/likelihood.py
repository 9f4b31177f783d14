"""`likelihood`: how likely a decoder or an encoder-decoder finds the filled question after the passage."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any

import numpy as np

from recam.core.flags import PASSAGE
from recam.core.formats import Recipe, StageSpec
from recam.core.records import Answer, Question
from recam.models.examples import Example
from recam.models.inputs import Input, Output, Task
from recam.models.summarize.prompt import Prompt
from recam.models.tokenize.filled import FilledQuestion
from recam.models.tokenize.tokens import PlainTokenizer
from recam.systems.processor import EncodedQuestion, Processor
from recam.systems.t5 import with_continuations

DEFAULT_PROMPT = f"Summarize this article in one sentence.\n\n{PASSAGE}\n\nSummary:"


class Likelihood(Processor):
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

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        return [self._asking_for(encoding, encoding.options)]

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        [output] = outputs
        scores = iter(output.scores)
        return self.likeliest(encoding, [sum(islice(scores, len(self._tokens(one)))) for one in encoding.options])

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Example]:
        asked = self._asking_for(encoding, [encoding.options[encoding.label]])
        return [Example(asked, asked.continuations[0])]

    def _asking_for(self, encoding: EncodedQuestion, options: Sequence[FilledQuestion]) -> Input:
        parts = (self._opening, self._prompt.head_ids, encoding.context, self._prompt.tail_ids, self._closing)
        ids = np.concatenate([np.asarray(part, np.int32) for part in parts])
        return with_continuations(ids, list(map(self._tokens, options)))

    def _tokens(self, option: FilledQuestion) -> tuple[int, ...]:
        question = option.before + option.gap + option.after
        return self._opening + question + self._closing if self.config.is_encoder_decoder else question
