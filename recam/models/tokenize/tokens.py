"""Turn users' text into tokens, so that no text can pass for a control token."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from recam.core import heartbeat
from recam.core.errors import UsageError
from recam.core.records import chunks
from recam.core.text import as_seen
from recam.models.tokenize.word_cache import BEFORE_WORD, WordCache, splits_at_spaces

_CHARACTERS_AT_ONCE = 400_000  # the tokenizer takes some hundred bytes for each
_CHARACTERS_PER_TOKEN = 5  # English has fewer
_LONGEST_WORD = 100  # in characters, of those that a text is cut after
_TOKENS_NEAR_CUT = 128  # they may differ from the whole text's; WordPiece looks at up to 100 characters


class TokenSpans(NamedTuple):
    """A `TokenSpans` holds a text's tokens, and where each starts and stops in the text."""

    ids: tuple[int, ...]
    spans: list[tuple[int, int]]  # in characters


class PlainTokenizer:
    """A `PlainTokenizer` wraps a Hugging Face tokenizer, and reads `<mask>` or `</s>` in a text as mere characters."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "backend_tokenizer", None):
            raise UsageError(
                f"The tokenizer of {tokenizer.name_or_path} has no tokenizer.json form. Use another model."
            )
        # A copy, so that the tokenizer that is saved with a trained model stays as it was.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self.special_ids = frozenset(tokenizer.all_special_ids)
        self.unknown_id: int | None = tokenizer.unk_token_id
        self._control = self.special_ids - {self.unknown_id}
        self.token_id: Callable[[str], int] = tokenizer.convert_tokens_to_ids
        framed = self._backend.encode("a")
        text = [position for position, segment in enumerate(framed.sequence_ids) if segment is not None]
        self.opening, self.closing = tuple(framed.ids[: text[0]]), tuple(framed.ids[text[-1] + 1 :])
        self.overhead = len(self.opening) + len(self.closing)
        self.mask_id: int = tokenizer.mask_token_id
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.start_id: int = next(
            filter(self.special_ids.__contains__, [tokenizer.bos_token_id, tokenizer.eos_token_id]), 0
        )
        self.word = cache(self._word)
        self.splits_at_spaces = splits_at_spaces(self._backend)
        self._tokenize = WordCache(self._whole) if self.splits_at_spaces else self._whole

    def ids(self, texts: Sequence[str], most: int | None = None) -> list[np.ndarray]:
        """Tokenize each text, without special tokens.

        With `most`, only a text's first `most` tokens are returned, and little more of the text is tokenized.
        """
        if most is None:
            return [ids for batch in _batches(texts) for ids in self._tokenize(batch)]
        found: dict[int, np.ndarray] = {}
        unfinished, length = list(range(len(texts))), _CHARACTERS_PER_TOKEN * (most + 1)
        while unfinished:
            starts, unsure = zip(*(self._start(texts[index], length) for index in unfinished), strict=True)
            found.update(zip(unfinished, self.ids(starts), strict=True))
            unfinished = [
                index
                for index, start, spare in zip(unfinished, starts, unsure, strict=True)
                if len(start) < len(texts[index]) and len(found[index]) < most + spare
            ]
            length *= 2
        return [ids[:most].copy() if len(ids) > most else ids for ids in found.values()]

    def located(self, texts: Sequence[str]) -> list[TokenSpans]:
        """Tokenize texts, and return each one's token ids with the characters at which each token starts and stops.

        The texts must have been normalized by `as_seen`.
        """
        located = []
        encode = partial(self._backend.encode_batch, add_special_tokens=False)
        for encoding in chain.from_iterable(map(encode, _batches(texts))):
            ids, spans = encoding.ids, encoding.offsets
            if not self._control.isdisjoint(ids):
                spans = [span for token, span in zip(ids, spans, strict=True) for _ in self._plain(token)]
                ids = [plain for token in ids for plain in self._plain(token)]
            located.append(TokenSpans(tuple(ids), spans))
        return located

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Decode tokens one by one, and return the text that each adds. That is empty until a character is complete."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids]

    def plain_word(self, token: int) -> str:
        """Return a token's text without surrounding spaces, or an empty string for a special token."""
        return "" if token in self.special_ids else self._word(token)

    def is_control(self, token: int) -> bool:
        return token in self._control

    def _start(self, text: str, length: int) -> tuple[str, int]:
        """Cut a text after at least `length` characters. Return that start, and how many tokens the cut may alter."""
        if self.splits_at_spaces and (word := BEFORE_WORD.search(text, length, length + _LONGEST_WORD)):
            return text[: word.start()], 0
        return text[: length + _CHARACTERS_PER_TOKEN * _TOKENS_NEAR_CUT], _TOKENS_NEAR_CUT

    def _whole(self, texts: list[str]) -> list[np.ndarray]:
        """Tokenize whole texts with the Hugging Face tokenizer, without the word cache.

        The tokenizer spreads the work over the worker's cores, and does not hold the interpreter meanwhile.
        """
        tokens = (encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        return [
            np.array(ids if self._control.isdisjoint(ids) else list(chain(*map(self._plain, ids))), np.int32)
            for ids in tokens
        ]

    def _word(self, token: int) -> str:
        return self._backend.decode([token], skip_special_tokens=False).strip()

    def _plain(self, token: int) -> list[int]:
        """Return an ordinary token as it is, and a control token as the ordinary tokens that spell it."""
        # A SentencePiece vocabulary holds the control tokens too, and finds them whatever it is told.
        if token not in self._control:
            return [token]
        text = self._backend.id_to_token(token) or ""
        spelt = self._backend.encode(f"{text[:1]} {text[1:]}", add_special_tokens=False).ids
        return [piece for piece in spelt if piece not in self._control]


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """Normalize the texts' characters, and yield the texts in batches that fit the tokenizer's memory."""
    for batch in chunks(texts, len(texts), len, _CHARACTERS_AT_ONCE):
        heartbeat.tick()
        yield list(map(as_seen, batch))
