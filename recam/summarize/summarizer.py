"""Summaries from any Hugging Face sequence-to-sequence model."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from recam.nn.batching import map_batched, padded
from recam.nn.pretrained import load_pretrained, position_limit
from recam.nn.runtime import Runtime
from recam.nn.tokens import PlainTokenizer
from recam.records import Summary

_REMEMBERED = 100_000
_UNSTATED_LENGTH = 64  # Pegasus-XSum's; `generate` would stop at 20


class Shelf(Protocol):
    """Where one model's summaries outlast a run, by their passages' SHA-256."""

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Summary]: ...

    def add(self, summaries: Mapping[bytes, Summary]) -> None: ...

    def save(self) -> None: ...


class Summarizer:
    """Loads its model at the first passage that it has not met lately, and that is not on the shelf."""

    def __init__(self, fetch: Callable[[], Path], runtime: Runtime, shelf: Shelf | None = None) -> None:
        self._fetch, self._runtime, self._shelf = fetch, runtime, shelf
        self._known: dict[bytes, Summary] = {}

    def __call__(self, passages: Sequence[str]) -> list[Summary]:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        keys = [hashlib.sha256(passage.encode()).digest() for passage in passages]
        if self._shelf and (unknown := [key for key in keys if key not in self._known]):
            self._known.update(self._shelf.find(unknown))
        new = {key: passage for key, passage in zip(keys, passages, strict=True) if key not in self._known}
        if new:
            made = dict(zip(new, self._generator.summarize(list(new.values())), strict=True))
            self._known.update(made)
            if self._shelf:
                self._shelf.add(made)
        return [self._known[key] for key in keys]

    def save(self) -> None:
        if self._shelf:
            self._shelf.save()

    def exercise(self, passage: str) -> None:
        """Run the model, whatever is known already, and keep nothing."""
        self._generator.summarize([passage])

    @cached_property
    def _generator(self) -> "_Generator":
        return _Generator(self._fetch(), self._runtime)


class _Generator:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        attention: dict[str, Any] = {} if runtime.fused_attention_pays else {"attn_implementation": "eager"}
        self._model, self._decoder = load_pretrained(AutoModelForSeq2SeqLM, folder, runtime.dtype, **attention)
        self._model.to(runtime.device)
        self._tokenizer = PlainTokenizer(self._decoder)
        self._room = position_limit(self._model, self._decoder) - self._tokenizer.overhead

        tasks = getattr(self._model.config, "task_specific_params", None) or {}
        self._prefix = tasks.get("summarization", {}).get("prefix") or ""  # T5 must be told what to do
        settings = self._model.generation_config
        settings.update(do_sample=False, num_return_sequences=1)
        if settings.max_length is None and settings.max_new_tokens is None:
            settings.max_new_tokens = _UNSTATED_LENGTH
        # Each beam holds its own copy of the passage's keys and values.
        self._token_budget = (16_384 if runtime.on_cpu else 65_536) // (settings.num_beams or 1)

    def summarize(self, passages: list[str]) -> list[Summary]:
        tokens = self._tokenizer.ids([self._prefix + passage for passage in passages])
        inputs = [(*self._tokenizer.opening, *ids[: self._room], *self._tokenizer.closing) for ids in tokens]
        # A short passage still needs room for its summary's beams.
        lengths = [max(len(ids), _UNSTATED_LENGTH) for ids in inputs]
        texts = map_batched(self._generate, inputs, lengths, self._token_budget)
        return [Summary(text, len(ids) > self._room) for text, ids in zip(texts, tokens, strict=True)]

    @torch.inference_mode()
    def _generate(self, batch: list[tuple[int, ...]]) -> list[str]:
        output = self._model.generate(
            **padded(batch, self._decoder.pad_token_id or 0, self._model.device),
            past_key_values=_BeamCache(DynamicCache(), DynamicCache()),
        )
        texts = self._decoder.batch_decode(output, skip_special_tokens=True)
        return [" ".join(text.replace("<n>", " ").split()) for text in texts]  # <n> is Pegasus's line break


class _BeamCache(EncoderDecoderCache):
    """A passage's beams all hold the same encoder keys and values, so reordering those would change nothing."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)
