"""Set up CTranslate2 as a peer for summaries, and for scoring in int8. It is an optional dependency."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recam.core.errors import first_line
from recam.experiments.bench.peers import Ids, PlainMlm, PlainSummarizer, precision_name
from recam.experiments.bench.timing import LeftOut, Rows, fastest
from recam.experiments.bench.tuning import CPU_BATCH, CPU_LEAST_FILL, typical
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.summarize.summary_model import summary_texts

_CPU_SUMMARY_BATCH = 16
_GPU_BATCHES = (32, 64, 128, 256)


@dataclass(frozen=True)
class CTranslateSummarizer:
    """A `CTranslateSummarizer` summarizes the rows' passages with CTranslate2's beam search."""

    translator: Any
    plain: PlainSummarizer  # for its tokenizer and precision; its weights are never loaded
    config: BeamConfig
    batch_size: int

    def __str__(self) -> str:
        streams = self.translator.num_translators
        return f"{precision_name(self.plain.dtype)}, sorted batches of up to {self.batch_size}, {streams} at once"

    def __call__(self, rows: Rows) -> list[str]:
        tokenizer, config = self.plain.tokenizer, self.config
        results = self.translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, self.plain.inputs(rows))),
            max_batch_size=min(self.batch_size, math.ceil(len(rows) / self.translator.num_translators)),
            beam_size=config.beams,
            length_penalty=config.length_penalty,
            no_repeat_ngram_size=config.no_repeat,
            min_decoding_length=max(0, config.min_length - 1),
            max_decoding_length=config.max_length - 1,
        )
        return summary_texts(tokenizer, [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results])


@dataclass
class CTranslateMlm(PlainMlm):
    """A `CTranslateMlm` answers rows with a masked LM whose layers CTranslate2 runs in int8.

    Each token has its own scale. The head is Transformers', in fp32 and at the gap alone.
    """

    library = "CTranslate2"
    encoder: Any = None
    head: Any = None

    def __str__(self) -> str:
        return f"int8, sorted batches of {self.batch_size}, {self.encoder.num_encoders} at once"

    @torch.inference_mode()
    def gap_logits(self, encoded: Sequence[Ids]) -> Tensor:
        def at_gaps(rows: list[int]) -> Tensor:
            states = torch.tensor(
                np.array(self.encoder.forward_batch([encoded[row] for row in rows]).last_hidden_state)
            )
            return states[range(len(rows)), [encoded[row].index(self.tokenizer.mask_token_id) for row in rows]]

        batches = [rows for rows, _ in self.batches(encoded)]
        with ThreadPoolExecutor(self.encoder.num_encoders) as pool:
            states = torch.cat(list(pool.map(at_gaps, batches)))
        return self.head(states[torch.tensor([row for rows in batches for row in rows]).argsort()])


def int8_mlm(folder: Path, converted: Path, practice: Rows) -> CTranslateMlm:
    """Convert a RoBERTa to CTranslate2's int8 on the CPU, and return a scorer to benchmark recam against.

    Its threads take a row each or share a batch, whichever is faster on the practice rows.
    """
    _require_installed()
    import ctranslate2

    source = PlainMlm(folder, torch.device("cpu"), torch.float32)
    if source.outline.config.model_type != "roberta":
        raise LeftOut("it is set up for RoBERTa alone")
    _convert(folder, converted)
    threads, rows = torch.get_num_threads(), typical(practice)

    def candidate(streams: int, batch_size: int) -> CTranslateMlm:
        shares = {"inter_threads": streams, "intra_threads": threads // streams}
        encoder = ctranslate2.Encoder(str(converted), compute_type="int8", **shares)
        torch.set_num_threads(threads)
        parts = {"encoder": encoder, "head": source.model.lm_head}
        return CTranslateMlm(folder, source.device, source.dtype, batch_size, least_fill=CPU_LEAST_FILL, **parts)

    candidates = (candidate(streams, batch_size) for streams, batch_size in ((threads, 1), (1, CPU_BATCH)))
    return fastest(candidates, rows, rows[:threads])[0]


def at_its_best(
    plain: PlainSummarizer, config: BeamConfig | None, converted: Path, practice: Rows
) -> CTranslateSummarizer:
    """Convert a summarizer to CTranslate2, and return it with the settings that are fastest on the practice rows.

    It runs on the device of `plain`, and in its precision.
    """
    _require_installed()
    if not config:
        raise LeftOut("it lacks the model's settings")
    try:
        _convert(plain.folder, converted)
    except (ValueError, AttributeError) as error:
        raise LeftOut(f"it cannot convert the summarizer: {first_line(error)}") from error
    warm_up: Rows = ()
    if plain.device.type == "cpu":
        rows = typical(practice)
    else:
        rows = practice[: max(_GPU_BATCHES)]
        warm_up = rows[:1]
    try:
        return fastest(_candidates(plain, config, converted), rows, warm_up)[0]
    except (RuntimeError, ValueError) as error:  # as where its CUDA is not torch's
        raise LeftOut(f"it does not run here: {first_line(error)}") from error


def _require_installed() -> None:
    if not find_spec("ctranslate2"):
        raise LeftOut("it is not installed: pip install ctranslate2")


def _convert(folder: Path, target: Path) -> None:
    """Write the Transformers model in `folder` to `target`, in CTranslate2's format."""
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, *arguments: Any, **named: Any) -> Any:
            model = super().load_model(*arguments, **named)
            # The converter reads two settings that only old configs hold.
            pegasus = model.config.model_type == "pegasus"
            model.config.normalize_before, model.config.normalize_embedding = pegasus, not pegasus
            return model

    Converter(str(folder)).convert(str(target))


def _candidates(plain: PlainSummarizer, config: BeamConfig, converted: Path) -> Iterator[CTranslateSummarizer]:
    """Yield a CTranslate2 summarizer for each setup worth timing: thread layouts on a CPU, batch sizes on a GPU."""
    import ctranslate2

    threads, compute = torch.get_num_threads(), str(plain.dtype).removeprefix("torch.")

    def translator(streams: int) -> Any:
        shares = {"inter_threads": streams, "intra_threads": threads // streams}
        loaded = ctranslate2.Translator(str(converted), plain.device.type, compute_type=compute, **shares)
        torch.set_num_threads(threads)  # it shares OpenMP with torch, and has just set that to its own number
        return loaded

    if plain.device.type == "cpu":  # its threads may take a batch each, or share one
        for streams in dict.fromkeys((threads, 1)):
            yield CTranslateSummarizer(translator(streams), plain, config, _CPU_SUMMARY_BATCH)
    else:
        shared = translator(1)
        yield from (CTranslateSummarizer(shared, plain, config, size) for size in _GPU_BATCHES)
