"""The CPU time that scoring spends round the model, which is what can leave a GPU idle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoTokenizer

from recam.core.formats import SystemSpec
from recam.experiments.bench.ours import local_scorer
from recam.experiments.bench.timing import RowFunction
from recam.models.batch import Batch
from recam.models.runner import Runner
from recam.models.runtime import Runtime

_CLASSES = 8
_GPU_BATCH_TOKENS = 1 << 16


class _NoLayers:
    """Even a tiny model's attention and head would cost a CPU as much as tokenizing does."""

    def logits(self, batch: Batch) -> Tensor:
        batch.pick_classes_P.remainder_(_CLASSES)
        return torch.zeros(len(batch.wanted_W), _CLASSES)


def scoring_without_layers(system: SystemSpec) -> RowFunction:
    """Rows are tokenized, packed into batches as large as a GPU's, and decoded. No forward pass is made."""
    scorer = local_scorer(Runtime.choose(False, "fp32"))
    stage = scorer.stage(system.stages[0], None)
    layers: Any = _NoLayers()
    stage.runner = Runner(replace(stage.model, layers=layers))
    stage.runner.batcher.token_budget = _GPU_BATCH_TOKENS
    return lambda rows: scorer.answer(system, rows)


def tokenizing(folder: Path) -> RowFunction:
    backend = Tokenizer.from_str(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    return lambda rows: backend.encode_batch_fast([row.passage for row in rows], add_special_tokens=False)
