"""Run a summarizer: by our own beam search if that supports the model and its settings, and else by `generate`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from recam.core.errors import UsageError
from recam.core.formats import SummarySettings
from recam.core.records import Summary
from recam.core.text import UNKNOWN_LETTER
from recam.models.architectures import Architecture, require_architecture
from recam.models.batch import padded
from recam.models.batching import run_batches, token_batches
from recam.models.pretrained import CACHE_KEYWORD, load_pretrained, position_limit
from recam.models.runtime import Runtime
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.beam_search import BeamSearch, Passages
from recam.models.seq2seq.pegasus import Pegasus
from recam.models.seq2seq.t5 import T5
from recam.models.startup_check import check_search, checked
from recam.models.summarize.prompt import Prompt, usual_prompt
from recam.models.tokenize.tokens import PlainTokenizer

_UNSTATED_LENGTH = 64  # Pegasus-XSum's; `generate` would stop at 20


class SummaryModel:
    """A `SummaryModel` is a loaded summarizer, which turns passages into summaries and caches nothing."""

    def __init__(
        self, folder: Path, runtime: Runtime, chosen: SummarySettings | None = None, prompt: str | None = None
    ) -> None:
        require_architecture(folder, Architecture.ENCODER_DECODER)
        attention: dict[str, Any] = {} if runtime.fused_attention_pays else {"attn_implementation": "eager"}
        model, self._decoder = load_pretrained(AutoModelForSeq2SeqLM, folder, runtime.dtype, **attention)
        self._tokenizer, self._lock = PlainTokenizer(self._decoder), runtime.model_lock
        limit = position_limit(model, self._decoder)
        self._prompt = Prompt(prompt or usual_prompt(model.config), self._tokenizer, limit - self._tokenizer.overhead)
        settings = complete_settings(model.generation_config)
        if chosen and chosen != SummarySettings():
            _override_settings(chosen, settings, limit)
        model.to(runtime.device)
        our_search = None
        layers_class = next((candidate for candidate in (Pegasus, T5) if candidate.supports(model.config)), None)
        if runtime.tuned and layers_class and (beam_config := BeamConfig.of(settings)):
            our_search = checked(
                lambda attempt: BeamSearch(layers_class(model, attempt), beam_config, limit),
                lambda search: check_search(search, model, beam_config, self._tokenizer, limit, runtime),
                "summaries",
                runtime,
            )
        self.search: Callable[[Passages], list[list[int]]] = our_search or partial(
            _generate, model, self._tokenizer.pad_id, runtime
        )

    def summarize(self, passages: list[str]) -> list[Summary]:
        """Return each passage's summary, which also says whether the passage was cut to fit the model."""
        encoded = self._prompt.encode(passages)
        opening, closing = (np.array(ids, np.int32) for ids in (self._tokenizer.opening, self._tokenizer.closing))
        inputs = [np.concatenate([opening, ids, closing]) for ids, _ in encoded]
        with self._lock:
            summaries = self.search(inputs)
        texts = summary_texts(self._decoder, summaries)
        return [Summary(text, is_cut) for text, (_, is_cut) in zip(texts, encoded, strict=True)]


def summary_texts(tokenizer: Any, summaries: list[list[int]]) -> list[str]:
    """Decode summaries' tokens to texts, with a mark for each token that the vocabulary has no letters for."""
    dropped = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    texts = tokenizer.batch_decode([[token for token in tokens if token not in dropped] for tokens in summaries])
    if tokenizer.unk_token:
        texts = [text.replace(tokenizer.unk_token, UNKNOWN_LETTER) for text in texts]
    return [" ".join(text.replace("<n>", " ").split()) for text in texts]  # <n> is Pegasus's line break


def complete_settings(settings: Any) -> Any:
    """Change a `GenerationConfig` in place to give one summary, without sampling and with a length limit. Return it."""
    settings.update(do_sample=False, num_return_sequences=1, return_dict_in_generate=None)
    # Fine-tuning often leaves the cache off, and `generate` would then feed ours every token again.
    settings.update(use_cache=True, cache_implementation=None)
    if settings.max_length is None and settings.max_new_tokens is None:
        settings.max_new_tokens = _UNSTATED_LENGTH
    return settings


def _override_settings(chosen: SummarySettings, settings: Any, limit: int) -> None:
    """Write the user's chosen lengths and number of beams into a `GenerationConfig`."""
    # `generate` counts the start token in `min_length` and `max_length`, and users do not.
    longest = chosen.max_length or max(settings.max_new_tokens or settings.max_length - 1, chosen.min_length or 0)
    if (chosen.max_length or chosen.min_length) and longest >= limit:
        raise UsageError(f"The summarizer writes at most {limit - 1} tokens. Lower --max-length and --min-length.")
    usual = settings.min_new_tokens or max((settings.min_length or 0) - 1, 0)
    shortest = min(usual, longest) if chosen.min_length is None else chosen.min_length
    settings.update(max_length=None, max_new_tokens=longest, min_length=None, min_new_tokens=shortest or None)
    settings.num_beams = chosen.beams or settings.num_beams


def _generate(model: Any, pad_id: int, runtime: Runtime, inputs: Passages) -> list[list[int]]:
    """Summarize tokenized passages in batches with Transformers' `generate`, and return the summaries' tokens."""

    @torch.inference_mode()
    def run(batch: list[int]) -> list[list[int]]:
        arguments = padded([inputs[index] for index in batch], pad_id, runtime)
        with runtime.attention_kernels():
            return model.generate(
                **arguments, **{CACHE_KEYWORD: _SharedEncoderCache(DynamicCache(), DynamicCache())}
            ).tolist()

    # Each beam holds its own copy of the passage's keys and values, and a short passage still has a summary's.
    budget = (16_384 if runtime.on_cpu else 65_536) // (model.generation_config.num_beams or 1)
    lengths = [max(len(ids), _UNSTATED_LENGTH) for ids in inputs]
    results = run_batches(run, token_batches(lengths, budget, padded=True), lengths)
    summaries = {index: tokens for batch, written in results for index, tokens in zip(batch, written, strict=True)}
    return [summaries[index] for index in range(len(inputs))]


class _SharedEncoderCache(EncoderDecoderCache):
    """A `_SharedEncoderCache` is a key-value cache that reorders only its self-attention part between steps.

    A passage's beams all hold the same encoder keys and values, so reordering those would change nothing.
    """

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)
