"""What recam is measured against: Transformers, as a careful engineer would use it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from recam.core.flags import PASSAGE
from recam.core.formats import Precision
from recam.core.records import GAP, chunks
from recam.experiments.bench.timing import Rows
from recam.models.pretrained import position_limit
from recam.models.runtime import Runtime
from recam.models.summarize.prompt import usual_prompt
from recam.models.summarize.summary_model import complete_settings, summary_texts

Ids = list[int]

_LENGTH_STEP = 64


@dataclass
class Plain:
    """A model in padded batches of rows that are sorted by length. It loads when first used."""

    auto_class: ClassVar[Any]

    folder: Path
    device: torch.device
    dtype: torch.dtype
    batch_size: int = 1
    attention: str | None = None
    few_shapes: bool = False  # so that a GPU reuses its attention plans
    least_fill: float = 0  # a batch ends before a row that is shorter than this share of its longest

    def __call__(self, rows: Rows) -> list[Any]:
        raise NotImplementedError

    def __str__(self) -> str:
        batches = f"sorted batches of {self.batch_size}" if self.batch_size > 1 else "one row at a time"
        shapes = f", lengths padded to multiples of {_LENGTH_STEP}" * self.few_shapes
        attention = f", {self.attention} attention" if self.attention else ""
        return f"{precision_name(self.dtype)}, {batches}{shapes}{attention}"

    def resized(self, batch_size: int) -> Self:
        other = replace(self, batch_size=batch_size)
        other.model, other.tokenizer = self.model, self.tokenizer
        return other

    @cached_property
    def model(self) -> Any:
        model = self.auto_class.from_pretrained(self.folder, dtype=self.dtype, attn_implementation=self.attention)
        return model.to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.folder)

    @cached_property
    def outline(self) -> Any:
        """The model without its weights."""
        with torch.device("meta"):
            return self.auto_class.from_config(hf.AutoConfig.from_pretrained(self.folder))

    @cached_property
    def limit(self) -> int:
        return position_limit(vars(self).get("model") or self.outline, self.tokenizer)

    def encode(self, texts: Sequence[str], limit: int | None = None) -> list[Ids]:
        cut = {"truncation": True, "max_length": min(limit or self.limit, self.limit)}
        return self.tokenizer(list(texts), return_attention_mask=False, return_token_type_ids=False, **cut).input_ids

    def padded(self, batch: Sequence[Ids]) -> dict[str, Tensor]:
        width = max(map(len, batch))
        if self.few_shapes:
            width = min(self.limit, -(-width // _LENGTH_STEP) * _LENGTH_STEP)
        ids, mask = np.zeros((2, len(batch), width), np.int64)
        ids.fill(self.tokenizer.pad_token_id or 0)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        return {
            "input_ids": torch.from_numpy(ids).to(self.device),
            "attention_mask": torch.from_numpy(mask).to(self.device),
        }

    def batches(self, encoded: Sequence[Ids]) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Each batch's rows, and the model's arguments. With `few_shapes`, those may end in rows to be ignored."""
        groups: list[list[int]] = []
        for row in sorted(range(len(encoded)), key=lambda row: -len(encoded[row])):
            is_open = groups and len(groups[-1]) < self.batch_size
            if not is_open or len(encoded[row]) < self.least_fill * len(encoded[groups[-1][0]]):
                groups.append([])
            groups[-1].append(row)
        for rows in groups:
            fillers = rows[-1:] * (self.batch_size - len(rows)) * self.few_shapes
            yield rows, self.padded([encoded[row] for row in rows + fillers])


class PlainMlm(Plain):
    """The head runs at the gap alone.

    Each option is scored by its first token, so a row takes one pass, where recam's may take more.
    """

    auto_class = hf.AutoModelForMaskedLM
    library = "Transformers"
    compiled = False

    def __call__(self, rows: Rows) -> list[int]:
        logits = self.gap_logits(self.encode(self.texts(rows)))
        owners = [index for index, row in enumerate(rows) for _ in row.options]
        scores = logits[owners, self.first_tokens([option for row in rows for option in row.options])].cpu()
        return [int(own.argmax()) for own in scores.split([len(row.options) for row in rows])]

    def __str__(self) -> str:
        return super().__str__() + ", compiled" * self.compiled

    def texts(self, rows: Rows) -> list[str]:
        return [f"{self.masked(row.text)} {row.passage}" for row in rows]

    def masked(self, question: str) -> str:
        return question.replace(GAP, self.tokenizer.mask_token)

    def first_tokens(self, options: Sequence[str]) -> list[int]:
        words = list(dict.fromkeys(options))
        encoded = self.tokenizer([f" {word}" for word in words], add_special_tokens=False).input_ids
        first = {word: ids[0] for word, ids in zip(words, encoded, strict=True)}
        return [first[option] for option in options]

    def gaps(self, ids: Tensor) -> Tensor:
        return (ids == self.tokenizer.mask_token_id).int().argmax(1)

    @torch.inference_mode()
    def gap_logits(self, encoded: Sequence[Ids]) -> Tensor:
        order, logits = [], []
        with attention_kernels(self.few_shapes):
            for rows, batch in self.batches(encoded):
                order += rows
                logits.append(self.forward(**batch, gaps=self.gaps(batch["input_ids"]))[: len(rows)])
        return torch.cat(logits)[torch.tensor(order).argsort()]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
        return logits_at_gaps(self.model, input_ids, attention_mask, gaps)

    def set_compiled(self, on: bool) -> None:
        """Layer by layer, so that all layers and shapes share one graph, which takes seconds and not minutes."""
        depth = self.model.config.num_hidden_layers
        stacks = (one for one in self.model.modules() if isinstance(one, nn.ModuleList) and len(one) == depth)
        for layer in next(stacks, [self.model.base_model]):
            vars(layer).pop("forward", None)
            if on:
                vars(layer)["forward"] = torch.compile(layer.forward, dynamic=True)
        self.compiled = on


class PapersMlm(PlainMlm):
    """The head runs at every position."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
        return _at(self.model(input_ids=input_ids, attention_mask=attention_mask).logits, gaps)[:, 0]


class PlainSummarizer(Plain):
    auto_class = hf.AutoModelForSeq2SeqLM

    def __call__(self, rows: Rows) -> list[str]:
        return summary_texts(self.tokenizer, self.search(self.inputs(rows)))

    def inputs(self, rows: Rows) -> list[Ids]:
        prompt = usual_prompt(self.outline.config)
        return self.encode([prompt.replace(PASSAGE, row.passage) for row in rows])

    @torch.inference_mode()
    def search(self, encoded: Sequence[Ids]) -> list[Ids]:
        complete_settings(self.model.generation_config)
        found: dict[int, Ids] = {}
        with attention_kernels(few_shapes=False):
            for rows, batch in self.batches(encoded):
                found.update(zip(rows, self.model.generate(**batch).tolist(), strict=False))
        return [found[row] for row in range(len(encoded))]


class PlainClassifier(Plain):
    auto_class = hf.AutoModelForSequenceClassification

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> list[int]:
        if not rows:
            return []
        self.tokenizer.truncation_side = "left"
        texts = [f"{row.passage} {row.text.replace(GAP, option)}" for row in rows for option in row.options]
        right = torch.empty(len(texts))
        with attention_kernels(self.few_shapes):
            for own, batch in self.batches(self.encode(texts, 128)):
                right[own] = self.model(**batch).logits.float().softmax(-1)[: len(own), 1].cpu()
        return [int(own.argmax()) for own in right.split([len(row.options) for row in rows])]


@dataclass
class PlainCascade:
    """It summarizes every row, as the paper does."""

    mlm: PlainMlm
    summarizer: PlainSummarizer
    classifier: PlainClassifier

    def __call__(self, rows: Rows) -> list[int]:
        summarized = [replace(row, passage=text) for row, text in zip(rows, self.summarizer(rows), strict=True)]
        whole, short = ([f"{row.passage} {self.mlm.masked(row.text)}" for row in each] for each in (rows, summarized))
        both = zip(self.mlm.tokenizer(whole).input_ids, self.mlm.encode(short), strict=True)
        logits = self.mlm.gap_logits([ids if len(ids) <= self.mlm.limit else other for ids, other in both])
        answers = {}
        for index, top in enumerate(logits.topk(5).indices.tolist()):
            options = self.mlm.first_tokens(rows[index].options)
            if hits := [options.index(token) for token in top if token in options]:
                answers[index] = hits[0]
        rest = [index for index in range(len(rows)) if index not in answers]
        answers.update(zip(rest, self.classifier([summarized[index] for index in rest]), strict=True))
        return [answers[index] for index in range(len(rows))]

    def __str__(self) -> str:
        return f"a summary for every row, in {self.summarizer}"


class PlainTraining:
    """fp32 weights under autocast, padded batches, and the model's own loss at the gap."""

    def __init__(self, folder: Path, runtime: Runtime, batch_size: int, learning_rate: float) -> None:
        self._mlm = PlainMlm(folder, runtime.device, torch.float32, few_shapes=not runtime.on_cpu)
        self._adam = torch.optim.Adam(self._mlm.model.train().parameters(), learning_rate, fused=True)
        self._runtime, self._batch_size = runtime, batch_size
        self.pass_size = batch_size  # fewer where a batch does not fit the memory

    def __call__(self, rows: Rows) -> list[float]:
        return [loss for batch in chunks(rows, self._batch_size) for loss in [self._step(batch)] * len(batch)]

    def _step(self, rows: Rows) -> float:
        mlm, losses = self._mlm, []
        self._adam.zero_grad()
        for own in chunks(rows, self.pass_size):
            batch = mlm.padded(mlm.encode(mlm.texts(own)))
            ids = batch["input_ids"]
            right = ids.new_tensor(mlm.first_tokens([row.options[row.label or 0] for row in own]))
            labels = torch.full_like(ids, -100).scatter_(1, mlm.gaps(ids)[:, None], right[:, None])
            with self._runtime.autocast(), attention_kernels(mlm.few_shapes):
                loss = mlm.model(**batch, labels=labels).loss * (len(own) / len(rows))
            loss.backward()
            losses.append(loss.detach())
        self._adam.step()
        return torch.stack(losses).sum().item()


def logits_at_gaps(model: Any, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
    # Each architecture names its head differently, but all feed it the base model's output.
    def keep_gaps(_module: nn.Module, _inputs: Any, output: Any) -> None:
        output.last_hidden_state = _at(output.last_hidden_state, gaps)

    with model.base_model.register_forward_hook(keep_gaps):
        return model(input_ids=input_ids, attention_mask=attention_mask).logits[:, 0]


def _at(states: Tensor, gaps: Tensor) -> Tensor:
    return states.gather(1, gaps[:, None, None].expand(-1, 1, states.shape[-1]))


def attention_kernels(few_shapes: bool) -> AbstractContextManager[Any]:
    """cuDNN's is the fastest on recent GPUs, but plans anew for each shape. Whatever recam has set does not count."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others] if few_shapes else others)


def precision_name(dtype: torch.dtype) -> Precision:
    return "bf16" if dtype is torch.bfloat16 else "fp32"
