"""`ga-reader` is the Gated-Attention Reader of Dhingra et al. (2017), with the settings of the task's organisers.

Its word vectors are the frozen embedding table of the model that it is given.
Shapes: B rows, P tokens of a passage, Q of a question, L of any text, E the table's width, H both directions' states.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from recam.models.batch import padded
from recam.models.inputs import Input, Task
from recam.models.runtime import Runtime
from recam.systems.head import HeadProcessor, Network, for_each_option
from recam.systems.processor import EncodedQuestion

_STATES = 128
_DROPOUT = 0.5


@dataclass(frozen=True)
class _Texts:
    """A `_Texts` is a padded batch of texts, with a vector for each token and a mask of the real tokens."""

    vectors: Tensor  # [B, L, width]
    present: Tensor  # [B, L]

    def weighed(self, scores: Tensor) -> Tensor:
        """Pool each text's token vectors by attention, with one weighted mean for each row of `scores`, [B, any, L].

        The weights are the softmax of that row over the text's real tokens.
        """
        return scores.masked_fill(~self.present[:, None], -math.inf).softmax(-1) @ self.vectors


class _BiLstm(nn.Module):
    """A `_BiLstm` is a bidirectional LSTM that never reads padding before a text.

    Torch's packed sequences would be several times slower.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.onward, self.back = (nn.LSTM(width, _STATES, batch_first=True) for _ in range(2))
        self.dropout = nn.Dropout(_DROPOUT)

    def train(self, mode: bool = True) -> "_BiLstm":
        self.dropout.train(mode)  # cuDNN gives an LSTM no gradient outside training mode
        return self

    def forward(self, texts: _Texts) -> _Texts:
        vectors, device = self.dropout(texts.vectors), texts.present.device
        rows, places = (torch.arange(size, device=device) for size in texts.present.shape)
        mirrored = rows[:, None], torch.where(texts.present, texts.present.sum(1, keepdim=True) - 1 - places, places)
        states = self.onward(vectors)[0], self.back(vectors[mirrored])[0][mirrored]
        return replace(texts, vectors=torch.cat(states, -1))


class _Reader(Network):
    """A `_Reader` gates the passage by the question, attends to it from the gap, and scores each option by that."""

    def __init__(
        self, width: int, look_up: Callable[[Sequence[EncodedQuestion]], tuple[_Texts, _Texts, _Texts]]
    ) -> None:
        super().__init__()
        self._look_up = look_up
        self.passage, self.gate, self.question, self.option = (_BiLstm(width) for _ in range(4))
        self.gated_passage = _BiLstm(2 * _STATES)
        self.ask, self.compare = nn.Linear(2 * _STATES, 2 * _STATES), nn.Linear(4 * _STATES, 2 * _STATES)

    def forward(self, encodings: Sequence[EncodedQuestion]) -> Tensor:
        passages, questions, options = self._look_up(encodings)
        passages, gates = self.passage(passages), self.gate(questions)
        gated_BPH = passages.vectors * gates.weighed(passages.vectors @ gates.vectors.mT)
        passages = self.gated_passage(replace(passages, vectors=gated_BPH))
        places = [len(encoding.with_gap(0).before) for encoding in encodings]
        gaps_BH = self.question(questions).vectors[range(len(encodings)), places]
        found_BH = passages.weighed(self.ask(gaps_BH)[:, None] @ passages.vectors.mT)[:, 0]
        options = self.option(options)
        meanings = (options.vectors * options.present[..., None]).sum(1) / options.present.sum(1, keepdim=True)
        wanted_BH = self.compare(torch.cat([found_BH, gaps_BH], 1))
        return torch.linalg.vecdot(for_each_option(wanted_BH, encodings), meanings)


class GaReader(HeadProcessor):
    task = Task.MASKED_LM

    def inputs(self, encoding: EncodedQuestion) -> list[Input]:
        """Return an empty list of encoder inputs, since the Gated-Attention Reader needs only the embedding table."""
        return []

    def network(self, embeddings: nn.Embedding, runtime: Runtime) -> _Reader:
        return _Reader(embeddings.embedding_dim, partial(self._look_up, embeddings, runtime))

    def _look_up(
        self, table: nn.Embedding, runtime: Runtime, encodings: Sequence[EncodedQuestion]
    ) -> tuple[_Texts, _Texts, _Texts]:
        """Look up the word vectors of the passages, of the questions and of all options, as three padded batches.

        Each passage keeps its closing token, so that none is empty.
        """
        mask_id = self.tokenizer.mask_id
        inputs = [self.cloze.encode(encoding.with_gap(mask_id), encoding.context).ids for encoding in encodings]
        whole, start = _vectors(inputs, table, runtime).vectors, len(self.tokenizer.opening)
        ends = [start + len(encoding.with_gap(0)) for encoding in encodings]
        return (
            _stacked([vectors[end : len(ids)] for vectors, end, ids in zip(whole, ends, inputs, strict=True)]),
            _stacked([vectors[start:end] for vectors, end in zip(whole, ends, strict=True)]),
            _vectors([option.gap for encoding in encodings for option in encoding.options], table, runtime),
        )


def _vectors(texts: Sequence[Sequence[int] | np.ndarray], table: nn.Embedding, runtime: Runtime) -> _Texts:
    """Look up and normalize the vectors of tokenized texts, and return them as a padded batch."""
    tokens = padded(texts, 0, runtime)
    vectors = table(tokens["input_ids"])
    # BERT's are a tenth the size of GloVe's, and it normalizes them too.
    return _Texts(nn.functional.layer_norm(vectors, vectors.shape[-1:]), tokens["attention_mask"].bool())


def _stacked(texts: list[Tensor]) -> _Texts:
    present = [text.new_ones(len(text), dtype=torch.bool) for text in texts]
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return _Texts(pad(texts), pad(present))
