"""Put a passage into the prompt that tells a model what to do with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recam.core.errors import UsageError
from recam.core.flags import PASSAGE
from recam.models.tokenize.tokens import PlainTokenizer


def usual_prompt(config: Any) -> str:
    """Return a summarization model's default prompt template: any prefix that its config names, then the passage.

    T5 must be told what to do.
    """
    prefix = (getattr(config, "task_specific_params", None) or {}).get("summarization", {}).get("prefix")
    return (prefix or "") + PASSAGE


class Prompt:
    """A `Prompt` is the text before and after a passage, with which passages are tokenized to fit a limit."""

    def __init__(self, template: str, tokenizer: PlainTokenizer, room: int) -> None:
        """Split a prompt template where the passage goes, and tokenize the text before and after that place.

        `room` is the number of tokens that the prompt and a passage may take together. A prompt that leaves none for
        the passage is a `UsageError`.
        """
        self._tokenizer, self._room = tokenizer, room
        self.head, _, self.tail = template.partition(PASSAGE)
        # A last space belongs to the token that follows it.
        self.head_ids, self.tail_ids = tokenizer.ids([self.head.rstrip(" "), self.tail.rstrip(" ")])
        self.length = len(self.head_ids) + len(self.tail_ids)
        if self.length >= room:
            raise UsageError(f"The prompt takes {self.length} tokens of {room}, and leaves none for the passage.")

    def encode(self, passages: Sequence[str]) -> list[tuple[np.ndarray, bool]]:
        """Put each passage into the prompt and tokenize it, and return the tokens with whether the passage was cut.

        A passage is cut so that the prompt's end fits within the token limit.
        """
        encoded = []
        for ids in self._tokenizer.ids([self.head + passage + self.tail for passage in passages], self._room + 1):
            if len(ids) <= self._room:
                encoded.append((ids, False))
            else:
                encoded.append((np.concatenate([ids[: self._room - len(self.tail_ids)], self.tail_ids]), True))
        return encoded
