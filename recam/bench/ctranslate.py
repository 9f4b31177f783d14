"""CTranslate2 as a peer for summaries on a CPU. It is an optional dependency."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from recam.bench.race import Rows, Run
from recam.nn.beam_rules import Rules
from recam.summarize.policies import task_prefix


def convert(folder: Path, target: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, *arguments: Any, **named: Any) -> Any:
            model = super().load_model(*arguments, **named)
            # It reads two settings that only old configs hold.
            pegasus = model.config.model_type == "pegasus"
            model.config.normalize_before, model.config.normalize_embedding = pegasus, not pegasus
            return model

    Converter(str(folder)).convert(str(target))


def candidates(folder: Path, converted: Path, rules: Rules, limit: int, compute: str) -> Iterator[tuple[str, Run]]:
    """Its threads may share one batch, or take one each."""
    threads = torch.get_num_threads()
    for streams in dict.fromkeys((threads, 1)):
        settings = f"{compute}, {streams} batch{'es' * (streams > 1)} at once"
        yield settings, _Summarizer(folder, converted, rules, limit, compute, streams)


class _Summarizer:
    def __init__(self, folder: Path, converted: Path, rules: Rules, limit: int, compute: str, streams: int) -> None:
        import ctranslate2

        threads = torch.get_num_threads()
        shares = {"inter_threads": streams, "intra_threads": threads // streams}
        self._translator = ctranslate2.Translator(str(converted), compute_type=compute, **shares)
        torch.set_num_threads(threads)  # it shares OpenMP with torch, and has just set that to its own number
        self._tokenizer: Any = hf.AutoTokenizer.from_pretrained(folder)
        self._prefix = task_prefix(hf.AutoConfig.from_pretrained(folder))
        self._rules, self._limit, self._streams = rules, limit, streams

    def __call__(self, rows: Rows) -> list[str]:
        tokenizer, rules = self._tokenizer, self._rules
        inputs = tokenizer([self._prefix + row.passage for row in rows], truncation=True, max_length=self._limit)
        results = self._translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, inputs.input_ids)),
            max_batch_size=min(16, math.ceil(len(rows) / self._streams)),
            beam_size=rules.beams,
            length_penalty=rules.length_penalty,
            no_repeat_ngram_size=rules.no_repeat,
            min_decoding_length=max(0, rules.min_length - 1),
            max_decoding_length=rules.max_length - 1,
        )
        outputs = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
        return [" ".join(text.replace("<n>", " ").split()) for text in texts]
