"""These peers are what recam is measured against: Transformers, as a careful engineer would use it."""

import math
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
    """A `Plain` peer runs a Transformers model on padded batches of rows sorted by length. It loads when first used."""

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
        settings = [precision_name(self.dtype), batches]
        if self.few_shapes:
            settings.append(f"lengths padded to multiples of {_LENGTH_STEP}")
        if self.attention:
            settings.append(f"{self.attention} attention")
        return ", ".join(settings)

    def resized(self, batch_size: int) -> Self:
        """Return a copy of this Transformers baseline with another batch size, which shares the loaded model."""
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
        """Return the model on the meta device, which has its structure and no weights."""
        with torch.device("meta"):
            return self.auto_class.from_config(hf.AutoConfig.from_pretrained(self.folder))

    @cached_property
    def limit(self) -> int:
        """Return the most tokens that the model can read."""
        return position_limit(vars(self).get("model") or self.outline, self.tokenizer)

    def encode(self, texts: Sequence[str], limit: int | None = None) -> list[Ids]:
        cut = {"truncation": True, "max_length": min(limit or self.limit, self.limit)}
        return self.tokenizer(list(texts), return_attention_mask=False, return_token_type_ids=False, **cut).input_ids

    def padded(self, batch: Sequence[Ids]) -> dict[str, Tensor]:
        """Pad the token ids to one length, and return them with their attention mask on the device."""
        width = max(map(len, batch))
        if self.few_shapes:
            width = min(self.limit, math.ceil(width / _LENGTH_STEP) * _LENGTH_STEP)
        ids, mask = np.zeros((2, len(batch), width), np.int64)
        ids.fill(self.tokenizer.pad_token_id or 0)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        return {
            "input_ids": torch.from_numpy(ids).to(self.device),
            "attention_mask": torch.from_numpy(mask).to(self.device),
        }

    def batches(self, encoded: Sequence[Ids]) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Yield batches from the longest rows to the shortest, each as its rows' indices and the model's arguments.

        With `few_shapes`, the arguments of a short batch end in filler rows, whose outputs must be ignored.
        """
        groups: list[list[int]] = []
        for row in sorted(range(len(encoded)), key=lambda row: -len(encoded[row])):
            is_open = groups and len(groups[-1]) < self.batch_size
            if not is_open or len(encoded[row]) < self.least_fill * len(encoded[groups[-1][0]]):
                groups.append([])
            groups[-1].append(row)
        for rows in groups:
            fillers = rows[-1:] * (self.batch_size - len(rows)) if self.few_shapes else []
            yield rows, self.padded([encoded[row] for row in rows + fillers])


class PlainMlm(Plain):
    """A `PlainMlm` picks each row's option with a masked LM, whose head runs at the gap alone.

    Each option is scored by its first token, so a row takes one pass, where recam's may take more.
    """

    auto_class = hf.AutoModelForMaskedLM
    library = "Transformers"
    compiled = False

    def __call__(self, rows: Rows) -> list[int]:
        logits = self.gap_logits(self.encode(self.texts(rows)))
        owners = [index for index, row in enumerate(rows) for _ in row.options]
        scores = logits[owners, self.first_tokens([option for row in rows for option in row.options])].cpu()
        return [int(row_scores.argmax()) for row_scores in scores.split([len(row.options) for row in rows])]

    def __str__(self) -> str:
        return f"{super().__str__()}, compiled" if self.compiled else super().__str__()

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
        """Return the position of the mask token in each row of a batch."""
        return (ids == self.tokenizer.mask_token_id).int().argmax(1)

    @torch.inference_mode()
    def gap_logits(self, encoded: Sequence[Ids]) -> Tensor:
        """Return the logits over the vocabulary at each row's gap, in the rows' own order."""
        order, logits = [], []
        with attention_kernels(self.few_shapes):
            for rows, batch in self.batches(encoded):
                order += rows
                logits.append(self.forward(**batch, gaps=self.gaps(batch["input_ids"]))[: len(rows)])
        return torch.cat(logits)[torch.tensor(order).argsort()]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
        return logits_at_gaps(self.model, input_ids, attention_mask, gaps)

    def set_compiled(self, on: bool) -> None:
        """Turn `torch.compile` on or off for the model's layers.

        They are compiled one by one, so that all layers and shapes share one graph, which takes seconds and not
        minutes.
        """
        depth = self.model.config.num_hidden_layers
        stacks = (
            module for module in self.model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth
        )
        for layer in next(stacks, [self.model.base_model]):
            vars(layer).pop("forward", None)
            if on:
                vars(layer)["forward"] = torch.compile(layer.forward, dynamic=True)
        self.compiled = on


class PapersMlm(PlainMlm):
    """A `PapersMlm` scores as the paper's code does, with the masked LM's head run at every position."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
        return _at(self.model(input_ids=input_ids, attention_mask=attention_mask).logits, gaps)[:, 0]


class PlainSummarizer(Plain):
    """A `PlainSummarizer` summarizes each row's passage with Transformers' `generate`."""

    auto_class = hf.AutoModelForSeq2SeqLM

    def __call__(self, rows: Rows) -> list[str]:
        return summary_texts(self.tokenizer, self.search(self.inputs(rows)))

    def inputs(self, rows: Rows) -> list[Ids]:
        prompt = usual_prompt(self.outline.config)
        return self.encode([prompt.replace(PASSAGE, row.passage) for row in rows])

    @torch.inference_mode()
    def search(self, encoded: Sequence[Ids]) -> list[Ids]:
        """Generate a summary for each encoded passage, and return their token ids in the passages' order."""
        complete_settings(self.model.generation_config)
        found: dict[int, Ids] = {}
        with attention_kernels(few_shapes=False):
            for rows, batch in self.batches(encoded):
                found.update(zip(rows, self.model.generate(**batch).tolist(), strict=False))
        return [found[row] for row in range(len(encoded))]


class PlainClassifier(Plain):
    """A `PlainClassifier` picks the option whose filled question a sequence classifier finds likeliest to be right."""

    auto_class = hf.AutoModelForSequenceClassification

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> list[int]:
        if not rows:
            return []
        self.tokenizer.truncation_side = "left"
        texts = [f"{row.passage} {row.text.replace(GAP, option)}" for row in rows for option in row.options]
        right = torch.empty(len(texts))
        with attention_kernels(self.few_shapes):
            for indices, batch in self.batches(self.encode(texts, 128)):
                right[indices] = self.model(**batch).logits.float().softmax(-1)[: len(indices), 1].cpu()
        return [int(row_scores.argmax()) for row_scores in right.split([len(row.options) for row in rows])]


@dataclass
class PlainCascade:
    """A `PlainCascade` answers by the masked LM's top five words, and by the classifier where they hold no option.

    It summarizes every row, as the paper does.
    """

    mlm: PlainMlm
    summarizer: PlainSummarizer
    classifier: PlainClassifier

    def __call__(self, rows: Rows) -> list[int]:
        summarized = [replace(row, passage=text) for row, text in zip(rows, self.summarizer(rows), strict=True)]
        with_passage = [f"{row.passage} {self.mlm.masked(row.text)}" for row in rows]
        with_summary = [f"{row.passage} {self.mlm.masked(row.text)}" for row in summarized]
        pairs = zip(self.mlm.tokenizer(with_passage).input_ids, self.mlm.encode(with_summary), strict=True)
        logits = self.mlm.gap_logits([whole if len(whole) <= self.mlm.limit else short for whole, short in pairs])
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
    """`PlainTraining` is an ordinary PyTorch loop that fine-tunes a masked LM, and gives each row its batch's loss.

    It has fp32 weights under autocast, padded batches, and the model's own loss at the gap.
    """

    def __init__(self, folder: Path, runtime: Runtime, batch_size: int, learning_rate: float) -> None:
        self._mlm = PlainMlm(folder, runtime.device, torch.float32, few_shapes=not runtime.on_cpu)
        self._adam = torch.optim.Adam(self._mlm.model.train().parameters(), learning_rate, fused=True)
        self._runtime, self._batch_size = runtime, batch_size
        self.pass_size = batch_size  # fewer where a batch does not fit the memory

    def __call__(self, rows: Rows) -> list[float]:
        losses: list[float] = []
        for batch in chunks(rows, self._batch_size):
            losses += [self._step(batch)] * len(batch)
        return losses

    def _step(self, rows: Rows) -> float:
        mlm, losses = self._mlm, []
        self._adam.zero_grad()
        for pass_rows in chunks(rows, self.pass_size):
            batch = mlm.padded(mlm.encode(mlm.texts(pass_rows)))
            ids = batch["input_ids"]
            right = ids.new_tensor(mlm.first_tokens([row.options[row.label or 0] for row in pass_rows]))
            labels = torch.full_like(ids, -100).scatter_(1, mlm.gaps(ids)[:, None], right[:, None])
            with self._runtime.autocast(), attention_kernels(mlm.few_shapes):
                loss = mlm.model(**batch, labels=labels).loss * (len(pass_rows) / len(rows))
            loss.backward()
            losses.append(loss.detach())
        self._adam.step()
        return torch.stack(losses).sum().item()


def logits_at_gaps(model: Any, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
    """Run a masked LM with its head applied only at the gaps, and return one row of logits for each input."""

    # Each architecture names its head differently, but all feed it the base model's output.
    def keep_gaps(_module: nn.Module, _inputs: Any, output: Any) -> None:
        output.last_hidden_state = _at(output.last_hidden_state, gaps)

    with model.base_model.register_forward_hook(keep_gaps):
        return model(input_ids=input_ids, attention_mask=attention_mask).logits[:, 0]


def _at(states: Tensor, gaps: Tensor) -> Tensor:
    """Return each sequence's vector at its gap, as a sequence of length one."""
    return states.gather(1, gaps[:, None, None].expand(-1, 1, states.shape[-1]))


def attention_kernels(few_shapes: bool) -> AbstractContextManager[Any]:
    """Return a context that sets the attention kernels which a peer may use, whatever recam has set.

    cuDNN's is the fastest on recent GPUs, but plans anew for each shape. So it is allowed only with `few_shapes`.
    """
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *others] if few_shapes else others)


def precision_name(dtype: torch.dtype) -> Precision:
    return "bf16" if dtype is torch.bfloat16 else "fp32"
