"""Tokenize each word only once. Looking a word up is many times faster than the tokenizer, and most words recur."""

import json
import re
from collections.abc import Callable
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

BEFORE_WORD = re.compile(r" (?=\S)")  # within a run of spaces, a token may span the cut
_REMEMBERED_CHARACTERS = 2_000_000  # some 250,000 words, in 35 MB

# A text's first word has no space before it, and so has other tokens. It is kept in a tuple.
Key = str | tuple[str]


def splits_at_spaces(tokenizer: Tokenizer) -> bool:
    """True if the tokenizer gives a text the tokens of its words, each tokenized alone with the space before it."""
    description = json.loads(tokenizer.to_str())
    normalizer, splitter = description["normalizer"] or {}, description["pre_tokenizer"] or {}
    return (
        normalizer.get("type") in (None, "BertNormalizer")
        and splitter.get("type") in ("ByteLevel", "BertPreTokenizer", "Whitespace", "WhitespaceSplit")
        and splitter.get("use_regex", True)
        and all(token["special"] for token in description["added_tokens"])
    )


class WordCache:
    """A `WordCache` tokenizes texts word by word, and remembers each word's tokens.

    It gives what `tokenize` gives, for a tokenizer that splits at spaces. Several threads may call it at once.
    """

    def __init__(self, tokenize: Callable[[list[str]], list[np.ndarray]]) -> None:
        self._tokenize = tokenize
        self._known: dict[Key, bytes] = {}
        self._characters = 0

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        known = self._known  # it is replaced and never emptied, since another thread may be reading it
        by_text: list[list] = [BEFORE_WORD.split(text) for text in texts]
        for words in by_text:
            words[0] = (words[0],)
        if new := list(set(chain.from_iterable(by_text)).difference(known)):
            spelt = [f" {key}" if isinstance(key, str) else key[0] for key in new]
            known.update(zip(new, [ids.tobytes() for ids in self._tokenize(spelt)], strict=True))
            self._characters += sum(map(len, spelt))
            if self._characters > _REMEMBERED_CHARACTERS:
                self._known, self._characters = {}, 0
        return [np.frombuffer(b"".join(map(known.__getitem__, words)), np.int32) for words in by_text]
