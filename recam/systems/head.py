"""Define the base classes of systems that train a small network of their own on top of a frozen encoder."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recam.core.records import Answer
from recam.models.inputs import Output
from recam.models.runtime import Runtime
from recam.systems.processor import EncodedQuestion, Processor


class Network(nn.Module):
    """A `Network` is a system's small trained model. Its `forward` gives a logit for each option of each question.

    The logits of all questions come in one flat tensor.
    """

    def loss(self, logits: Tensor, encodings: Sequence[EncodedQuestion]) -> Tensor:
        """Return the sum of the questions' cross-entropy losses over their options."""
        rows = nn.utils.rnn.pad_sequence(by_question(logits, encodings), batch_first=True, padding_value=-math.inf)
        labels = torch.tensor([encoding.label for encoding in encodings], device=logits.device)
        return functional.cross_entropy(rows, labels, reduction="sum")

    def optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), learning_rate)


class HeadProcessor(Processor):
    """A `HeadProcessor` is the processor of a system whose own network runs on top of a frozen encoder.

    Its `inputs` are those whose vectors the network takes.
    """

    question_first = True

    @abstractmethod
    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> Network:
        """Build and return the small trainable network that runs on top of the frozen encoder, with new weights.

        `embeddings` is the encoder's embedding table.
        """

    def answer(self, encoding: EncodedQuestion, outputs: Sequence[Output]) -> Answer:
        [logits] = outputs
        return self.likeliest(encoding, logits.scores)

    def examples(self, encoding: EncodedQuestion, random: Random) -> list[Any]:
        return [encoding]


def by_question(per_option: Tensor, encodings: Sequence[EncodedQuestion]) -> list[Tensor]:
    """Split a tensor with a row for each option into one tensor for each question."""
    return list(per_option.split([len(encoding.options) for encoding in encodings]))


def for_each_option(per_question: Tensor, encodings: Sequence[EncodedQuestion]) -> Tensor:
    """Repeat each question's row of a tensor once for each of its options."""
    return per_question[[row for row, encoding in enumerate(encodings) for _ in encoding.options]]
