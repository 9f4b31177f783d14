"""Running a summarizer: by our own beam search where that knows the model and its settings, else by `generate`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from recam.nn import seq2seq
from recam.nn.batching import map_batched, padded
from recam.nn.beam_rules import Rules
from recam.nn.beam_search import BeamSearch
from recam.nn.pretrained import load_pretrained, position_limit
from recam.nn.runtime import Runtime
from recam.nn.tokens import PlainTokenizer
from recam.records import Summary

_UNSTATED_LENGTH = 64  # Pegasus-XSum's; `generate` would stop at 20


class Generator:
    def __init__(self, folder: Path, runtime: Runtime) -> None:
        attention: dict[str, Any] = {} if runtime.fused_attention_pays else {"attn_implementation": "eager"}
        model, self._decoder = load_pretrained(AutoModelForSeq2SeqLM, folder, runtime.dtype, **attention)
        self._tokenizer, self._turn = PlainTokenizer(self._decoder), runtime.turn
        limit = position_limit(model, self._decoder)
        self._room = limit - self._tokenizer.overhead
        self._prefix = task_prefix(model.config)
        settings = complete_settings(model.generation_config)
        rules = Rules.of(settings) if runtime.tuned and seq2seq.is_supported(model.config) else None
        self.search: Callable[[Sequence[Sequence[int]]], list[list[int]]] = (
            BeamSearch(seq2seq.Seq2Seq(model, runtime), rules, limit)
            if rules
            else partial(_generate, model.to(runtime.device), self._decoder.pad_token_id or 0)
        )

    def summarize(self, passages: list[str]) -> list[Summary]:
        tokens = self._tokenizer.ids([self._prefix + passage for passage in passages])
        inputs = [(*self._tokenizer.opening, *ids[: self._room], *self._tokenizer.closing) for ids in tokens]
        with self._turn:
            summaries = self.search(inputs)
        texts = self._decoder.batch_decode(summaries, skip_special_tokens=True)
        return [
            Summary(" ".join(text.replace("<n>", " ").split()), len(ids) > self._room)  # <n> is Pegasus's line break
            for text, ids in zip(texts, tokens, strict=True)
        ]


def task_prefix(config: Any) -> str:
    """T5 must be told what to do."""
    return (getattr(config, "task_specific_params", None) or {}).get("summarization", {}).get("prefix") or ""


def complete_settings(settings: Any) -> Any:
    """One summary, without sampling, of a stated length, and as plain tokens."""
    settings.update(do_sample=False, num_return_sequences=1, return_dict_in_generate=None)
    # Fine-tuning often leaves the cache off, and `generate` would then feed ours every token again.
    settings.update(use_cache=True, cache_implementation=None)
    if settings.max_length is None and settings.max_new_tokens is None:
        settings.max_new_tokens = _UNSTATED_LENGTH
    return settings


def _generate(model: Any, pad_id: int, inputs: Sequence[Sequence[int]]) -> list[list[int]]:
    @torch.inference_mode()
    def run(batch: list[Sequence[int]]) -> list[list[int]]:
        cache = _BeamCache(DynamicCache(), DynamicCache())
        return model.generate(**padded(batch, pad_id, model.device), past_key_values=cache).tolist()

    # Each beam holds its own copy of the passage's keys and values, and a short passage still has a summary's.
    budget = (16_384 if model.device.type == "cpu" else 65_536) // (model.generation_config.num_beams or 1)
    return map_batched(run, inputs, list(map(len, inputs)), budget, shortest=_UNSTATED_LENGTH)


class _BeamCache(EncoderDecoderCache):
    """A passage's beams all hold the same encoder keys and values, so reordering those would change nothing."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)
