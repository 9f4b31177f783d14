"""Give `bert-s`, `bert-c` and `mlp` (Markchom and Liang) their frozen vectors for the gap and for each option."""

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
    """An `EmbeddingProcessor` asks a frozen encoder for one vector of the gap, and one of each option alone."""

    task = Task.VECTORS

    def fill(self, questions: Sequence[Question]) -> list[list[FilledQuestion]]:
        separator = self.tokenizer.closing
        return [
            [replace(option, after=option.after + separator) for option in options]
            for options in super().fill(questions)
        ]

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        """Return the encoder's inputs: `[CLS] question [SEP] passage [SEP]`, then `[CLS] option [SEP]` for each."""
        alone = [self.cloze.encode(FilledQuestion((), option.gap, ())) for option in encoding.options]
        return [self.cloze.encode(encoding.with_gap(self.tokenizer.mask_id), encoding.context), *alone]


class VectorNetwork(Network):
    """A `VectorNetwork` gives each option a logit by comparing its frozen vector with the gap's."""

    perceptron: nn.Module  # unless a subclass compares in another way

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        # The paper gives only the learning rate. The rest are the defaults of Keras, whose terms it uses.
        return torch.optim.RMSprop(self.parameters(), learning_rate, alpha=0.9, eps=1e-7)

    def forward(self, encodings: Sequence[EncodedQuestion]) -> Tensor:
        vectors = [encoding.vectors for encoding in encodings if encoding.vectors is not None]
        device = next(self.parameters()).device
        gaps = torch.stack([gap_and_options[0] for gap_and_options in vectors])
        options = torch.cat([gap_and_options[1:] for gap_and_options in vectors])
        gaps, options = self.adapt(gaps.to(device), options.to(device))
        return self.compare(for_each_option(gaps, encodings), options)

    def adapt(self, gaps: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        """Transform the gaps' and the options' vectors before they are compared. By default they stay as they are."""
        return gaps, options

    def compare(self, gaps: Tensor, options: Tensor) -> Tensor:
        """Return a logit for each pair of a gap's vector and an option's."""
        return self.perceptron(torch.cat((gaps, options), 1))


class TanhNetwork(VectorNetwork):
    """A `TanhNetwork` puts the gap's vector through one regularized tanh layer, and the options' through another."""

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
    """Return a linear layer that is initialized as Keras's `Dense` is."""
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def perceptron(inputs: int) -> nn.Module:
    """Return a perceptron with two hidden layers, which gives one logit for each row."""
    return nn.Sequential(dense(inputs, 512), nn.ReLU(), dense(512, 128), nn.ReLU(), dense(128, 1), nn.Flatten(0))
