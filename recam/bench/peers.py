"""What recam is measured against: Transformers, used as its manual shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
import transformers as hf

from recam.bench.race import Rows, fastest
from recam.nn.pretrained import position_limit
from recam.nn.runtime import Runtime
from recam.records import GAP
from recam.summarize.generator import complete_settings
from recam.summarize.policies import task_prefix

Item = TypeVar("Item")


@dataclass
class Plain:
    """A model in padded batches, which loads when first used."""

    auto_class: ClassVar[Any]

    folder: Path
    device: torch.device
    dtype: torch.dtype
    batch_size: int = 1
    attention: str | None = None

    def __call__(self, rows: Rows) -> list[Any]:
        raise NotImplementedError

    def __str__(self) -> str:
        attention = f", {self.attention} attention" if self.attention else ""
        return f"{precision_name(self.dtype)}, batches of {self.batch_size}{attention}"

    @classmethod
    def at_its_best(cls, folder: Path, runtime: Runtime, practice: Rows) -> Self:
        """With the attention and the batch size that are fastest on `practice`."""
        sizes = [
            size for size in ((1, 2, 4, 8, 16) if runtime.on_cpu else (16, 32, 64, 128, 256)) if size <= len(practice)
        ]
        first = cls(folder, runtime.device, runtime.dtype, (sizes or [len(practice)])[0])
        few = practice[: max(2, 2 * first.batch_size)]
        _, best = fastest("(b)", ((str(one), one) for one in (first, replace(first, attention="eager"))), few)
        assert isinstance(best, cls)
        _, best = fastest("(b)", ((str(one), one) for one in map(best.resized, sizes or [first.batch_size])), practice)
        assert isinstance(best, cls)
        return best

    def resized(self, batch_size: int) -> Self:
        other = replace(self, batch_size=batch_size)
        other.model = self.model
        return other

    @cached_property
    def model(self) -> Any:
        model = self.auto_class.from_pretrained(self.folder, dtype=self.dtype, attn_implementation=self.attention)
        return model.to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.folder)

    @property
    def limit(self) -> int:
        return position_limit(self.model, self.tokenizer)

    def batches(self, texts: Sequence[str], limit: int | None = None) -> Iterator[Any]:
        cut = {"truncation": True, "max_length": min(limit or self.limit, self.limit)}
        for batch in chunks(texts, self.batch_size):
            yield self.tokenizer(batch, padding=True, return_tensors="pt", return_token_type_ids=False, **cut).to(
                self.device
            )


class PlainMlm(Plain):
    """Each option is scored by its first token, so a row takes one pass, where recam's may take more."""

    auto_class = hf.AutoModelForMaskedLM

    def __call__(self, rows: Rows) -> list[int]:
        logits = self.gap_logits([f"{self.masked(row.text)} {row.passage}" for row in rows])
        owners = [index for index, row in enumerate(rows) for _ in row.options]
        scores = logits[owners, self.first_tokens([option for row in rows for option in row.options])].cpu()
        return [int(own.argmax()) for own in scores.split([len(row.options) for row in rows])]

    def masked(self, question: str) -> str:
        return question.replace(GAP, self.tokenizer.mask_token)

    def first_tokens(self, options: Sequence[str]) -> list[int]:
        return [ids[0] for ids in self.tokenizer([f" {word}" for word in options], add_special_tokens=False).input_ids]

    def gaps(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        columns = (batch.input_ids == self.tokenizer.mask_token_id).int().argmax(1)
        return torch.arange(len(columns), device=self.device), columns

    @torch.inference_mode()
    def gap_logits(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.cat([self.model(**batch).logits[self.gaps(batch)] for batch in self.batches(texts)])


class PlainSummarizer(Plain):
    auto_class = hf.AutoModelForSeq2SeqLM

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> list[str]:
        complete_settings(self.model.generation_config)
        batches = self.batches([task_prefix(self.model.config) + row.passage for row in rows])
        outputs = (self.model.generate(**batch) for batch in batches)
        texts = (text for output in outputs for text in self.tokenizer.batch_decode(output, skip_special_tokens=True))
        return [" ".join(text.replace("<n>", " ").split()) for text in texts]


class PlainClassifier(Plain):
    auto_class = hf.AutoModelForSequenceClassification

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> list[int]:
        if not rows:
            return []
        self.tokenizer.truncation_side = "left"
        texts = [f"{row.passage} {row.text.replace(GAP, option)}" for row in rows for option in row.options]
        right = torch.cat([self.model(**batch).logits.float().softmax(-1)[:, 1] for batch in self.batches(texts, 128)])
        return [int(own.argmax()) for own in right.cpu().split([len(row.options) for row in rows])]


@dataclass
class PlainCascade:
    """It summarizes every row, as the paper does."""

    mlm: PlainMlm
    summarizer: PlainSummarizer
    classifier: PlainClassifier

    def __call__(self, rows: Rows) -> list[int]:
        summarized = [replace(row, passage=text) for row, text in zip(rows, self.summarizer(rows), strict=True)]
        whole, short = ([f"{row.passage} {self.mlm.masked(row.text)}" for row in each] for each in (rows, summarized))
        fits = [len(ids) <= self.mlm.limit for ids in self.mlm.tokenizer(whole).input_ids]
        logits = self.mlm.gap_logits([whole[index] if fit else short[index] for index, fit in enumerate(fits)])
        answers = {}
        for index, top in enumerate(logits.topk(5).indices.tolist()):
            options = self.mlm.first_tokens(rows[index].options)
            if hits := [options.index(token) for token in top if token in options]:
                answers[index] = hits[0]
        rest = [index for index in range(len(rows)) if index not in answers]
        answers.update(zip(rest, self.classifier([summarized[index] for index in rest]), strict=True))
        return [answers[index] for index in range(len(rows))]

    def unloaded(self) -> "PlainCascade":
        return PlainCascade(replace(self.mlm), replace(self.summarizer), replace(self.classifier))


class PlainTraining:
    """fp32 weights under autocast, padded batches, and the model's own loss at the gap."""

    def __init__(self, folder: Path, runtime: Runtime, batch_size: int, learning_rate: float) -> None:
        self._mlm, self._runtime = PlainMlm(folder, runtime.device, torch.float32, batch_size), runtime
        self._adam = torch.optim.Adam(self._mlm.model.train().parameters(), learning_rate, fused=True)

    def __call__(self, rows: Rows) -> list[float]:
        mlm, losses = self._mlm, []
        batches = mlm.batches([f"{mlm.masked(row.text)} {row.passage}" for row in rows])
        for own, batch in zip(chunks(rows, mlm.batch_size), batches, strict=True):
            labels = torch.full_like(batch.input_ids, -100)
            labels[mlm.gaps(batch)] = labels.new_tensor([mlm.first_tokens(row.options)[row.label or 0] for row in own])
            with self._runtime.autocast():
                loss = mlm.model(**batch, labels=labels).loss
            self._adam.zero_grad()
            loss.backward()
            self._adam.step()
            losses += [loss.item()] * len(own)
        return losses


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def precision_name(dtype: torch.dtype) -> str:
    return "bf16" if dtype is torch.bfloat16 else "fp32"
