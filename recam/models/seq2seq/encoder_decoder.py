"""Declare what the beam search needs of a model: an encoder for packed passages, and a decoder step for many beams.

Shapes: B passages, K beams, T tokens of all passages, M tokens of a summary, H width, N heads, V words.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from recam.models.batch import Batch
from recam.models.linear import FrozenLinear
from recam.models.runtime import Runtime

WORD_GROUP = 128  # the vocabulary is padded to a multiple of this

# Such a function takes a layer's number and its projected inputs, and returns the attention's result.
Attend = Callable[[int, Tensor], Tensor]


class EncoderDecoder(ABC):
    """An `EncoderDecoder` holds a summarizer's layers for inference.

    It is built from the weights of a Transformers model, which can be dropped afterwards.
    """

    layers: int  # of the decoder, like the next two
    heads: int
    width: int  # of all heads together
    takes_fixed_shapes = True  # its encoder can read a batch that is filled up to a fixed shape

    def __init__(self, runtime: Runtime, head_VH: Tensor, bias_V: Tensor) -> None:
        self.runtime = runtime
        words, spare = len(head_VH), -len(head_VH) % WORD_GROUP
        self.words, self._last_word = words + spare, words - 1
        weight, bias = functional.pad(head_VH, (0, 0, 0, spare)), functional.pad(bias_V, (0, spare), value=-1e30)
        self._head = FrozenLinear(runtime, as_linear(weight, bias), few_rows=True)

    @staticmethod
    @abstractmethod
    def supports(config: Any) -> bool:
        """True if these layers compute the model that a Transformers config describes."""

    @abstractmethod
    def encode(self, batch: Batch) -> Iterator[Tensor]:
        """Run the encoder, and yield the passages' keys and values, [T, 2H], for each layer of the decoder."""

    def decode(self, tokens_BK: Tensor, position: Tensor, attend_self: Attend, attend_source: Attend) -> Tensor:
        """Run the decoder on each beam's newest token, and return the next token's logits, [B, K, V].

        `attend_self` is given queries, keys and values, and `attend_source` is given queries.
        """
        tokens_BK = tokens_BK.clamp(max=self._last_word)  # a beam with no chance may have picked the padding
        return self._head(self._decoder_states(tokens_BK, position, attend_self, attend_source))

    def decoder_bias(self, position: Tensor, steps: int) -> Tensor | None:
        """Return the position bias of the decoder's self-attention, [N, M], or None if the model has none.

        It is added to the scores with which `position` attends to the first `steps` tokens.
        """
        return None

    @abstractmethod
    def _decoder_states(
        self, tokens_BK: Tensor, position: Tensor, attend_self: Attend, attend_source: Attend
    ) -> Tensor:
        """Run the decoder's layers on each beam's newest token, and return the final hidden states, [B, K, H]."""


def as_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Wrap weights in a linear layer, whose bias is zero unless one is given."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight)
    layer.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias)
    return layer
