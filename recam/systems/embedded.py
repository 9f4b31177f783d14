"""What `bert-s`, `bert-c` and `mlp` (Markchom and Liang) share: frozen vectors for the gap and for each option."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from recam.core.records import Question
from recam.models.inputs import Input, Task
from recam.models.tokenize.filled import FilledQuestion
from recam.systems.head import HeadProcessor, Network, for_each_option
from recam.systems.processor import EncodedQuestion

_REGULARIZATION = 0.001


class EmbeddingProcessor(HeadProcessor):
    task = Task.VECTORS

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        separator = self.tokenizer.closing
        return [[replace(one, after=one.after + separator) for one in own] for own in super().fill(questions)]

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        """`[CLS] question [SEP] passage [SEP]`, and then `[CLS] option [SEP]` for each."""
        alone = [self.cloze.encode(FilledQuestion((), option.gap, ())) for option in encoding.options]
        return [self.cloze.encode(encoding.with_gap(self.tokenizer.mask_id), encoding.context), *alone]


class VectorNetwork(Network):
    perceptron: nn.Module  # unless a subclass compares in another way

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        # The paper gives only the learning rate. The rest are the defaults of Keras, whose terms it uses.
        return torch.optim.RMSprop(self.parameters(), learning_rate, alpha=0.9, eps=1e-7)

    def forward(self, encodings: Sequence[EncodedQuestion]) -> Tensor:
        vectors = [encoding.vectors for encoding in encodings if encoding.vectors is not None]
        device = next(self.parameters()).device
        gaps, options = torch.stack([own[0] for own in vectors]), torch.cat([own[1:] for own in vectors])
        gaps, options = self.adapt(gaps.to(device), options.to(device))
        return self.compare(for_each_option(gaps, encodings), options)

    def adapt(self, gaps: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        return gaps, options

    def compare(self, gaps: Tensor, options: Tensor) -> Tensor:
        return self.perceptron(torch.cat((gaps, options), 1))


class TanhNetwork(VectorNetwork):
    """A regularized tanh layer for the gap, and one that all options share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gap, self.option = dense(width, width), dense(width, width)

    def adapt(self, gaps: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        return self.gap(gaps).tanh(), self.option(options).tanh()

    def loss(self, logits: Tensor, encodings: Sequence[EncodedQuestion]) -> Tensor:
        weights = (self.gap.weight.flatten(), self.option.weight.flatten())
        l1_and_l2 = sum(weight.abs().sum() + weight @ weight for weight in weights)
        return super().loss(logits, encodings) + len(encodings) * _REGULARIZATION * l1_and_l2


def dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def perceptron(inputs: int) -> nn.Module:
    return nn.Sequential(dense(inputs, 512), nn.ReLU(), dense(512, 128), nn.ReLU(), dense(128, 1), nn.Flatten(0))
