"""Cache the attention keys and values of a beam search, in memory that is allocated once and never reordered.

A passage's are kept once, for all its beams. A summary's stay in the slot of the beam and step that made them, and a
beam attends to its ancestors' slots alone.
Shapes: L layers, B passages, K beams, S tokens of a passage, M tokens of a summary, H width, N heads, D = H / N.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recam.models.batch import Batch
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.encoder_decoder import Attend, EncoderDecoder


class BeamCache:
    """A `BeamCache` holds the keys and values of the passages and of their beams' tokens, and attends to them."""

    def __init__(self, model: EncoderDecoder, config: BeamConfig, passages: int, source_length: int) -> None:
        self._model, self._beams = model, config.beams
        like: dict[str, Any] = {"dtype": model.runtime.dtype, "device": model.runtime.device}
        slots, head_width = config.max_length * config.beams, model.width // model.heads
        self._summary_L2BNMD = torch.empty(model.layers, 2, passages, model.heads, slots, head_width, **like)
        self._source = torch.empty(model.layers, 2, passages * source_length * model.width, **like)
        self._padding = torch.empty(passages * source_length, **like)
        self._lengths_B = torch.empty(passages, dtype=torch.long, device=model.runtime.device)
        self._beam_numbers = torch.arange(config.beams, device=model.runtime.device)
        # Skipping does not pay on a GPU, which needs one call for all, nor with plain products, which copy a slice.
        self._skips_padding = model.runtime.fused_attention_pays and not model.runtime.tuned_gpu

    def start(self, lengths: Sequence[int], padded_length: int) -> None:
        """Prepare a beam search's key-value cache for new passages of these lengths."""
        # With the same padded length a passage is always at the same address, as a CUDA graph needs.
        shape = (len(lengths), self._model.heads, padded_length, self._summary_L2BNMD.shape[-1])
        self._source_L2BNSD = self._source[..., : math.prod(shape)].unflatten(2, shape)
        if not self._skips_padding:  # unwritten slots are then read, and a masked NaN would still spread
            self._source_L2BNSD.zero_()
            self._summary_L2BNMD[:, :, : len(lengths)].zero_()
        lengths_B = self._lengths_B[: len(lengths)].copy_(self._model.runtime.send(np.array(lengths)))
        beyond_BS = torch.arange(padded_length, device=lengths_B.device) >= lengths_B[:, None]
        self._padding_BS = self._padding[: beyond_BS.numel()].view(beyond_BS.shape)
        self._padding_BS.zero_().masked_fill_(beyond_BS, -math.inf)

    def keep_sources(self, batch: Batch, passages: Sequence[int]) -> None:
        """Run the encoder on a batch of passages, and cache the keys and values that the decoder will attend to.

        `passages` gives each one's place in the cache.
        """
        owners_T = self._model.runtime.send(np.repeat(passages, batch.lengths))
        places = owners_T, batch.positions_T[: len(owners_T)]
        for kept_2BNSD, packed in zip(self._source_L2BNSD, self._model.encode(batch), strict=True):
            kept_2BNSD.permute(1, 3, 0, 2, 4)[places] = packed[: len(owners_T)].unflatten(1, (2, self._model.heads, -1))

    def by_passage(self, steps: int) -> list[Tensor]:
        """Return views of a beam search's cached keys, values, padding and lengths after `steps` decoding steps.

        Each has the passages along its first axis.
        """
        summary = self._summary_L2BNMD[..., : steps * self._beams, :]
        return [summary.movedim(2, 0), self._source_L2BNSD.movedim(2, 0), self._padding_BS, self._lengths_B]

    def attention(self, ancestors_BKM: Tensor, position: Tensor) -> tuple[Attend, Attend]:
        """Return one decoding step's two attention functions: to a beam's earlier tokens, and to its passage.

        A passage's beams are the queries of one product.
        """
        passages, _, steps = ancestors_BKM.shape
        slots = position * self._beams + self._beam_numbers
        visible = (ancestors_BKM[..., None] == self._beam_numbers).flatten(2)[:, None]
        unrelated = torch.full_like(visible, -math.inf, dtype=self._source.dtype).masked_fill_(visible, 0)
        if (bias_NM := self._model.decoder_bias(position, steps)) is not None:
            unrelated = unrelated + bias_NM[:, None, :, None].expand(-1, -1, -1, self._beams).flatten(2)
        padding, runtime = self._padding_BS[:passages, None, None], self._model.runtime
        filled_slots_B = ((position + 1) * self._beams).repeat(passages)

        def attend_self(layer: int, qkv: Tensor) -> Tensor:
            new_3BNKD = qkv.unflatten(2, (3, self._model.heads, -1)).permute(2, 0, 3, 1, 4)
            kept = self._summary_L2BNMD[layer, :, :passages].index_copy_(3, slots, new_3BNKD[1:])
            key, value = kept[..., : steps * self._beams, :]
            if runtime.triton:
                return _merge_heads(runtime.kernels.attend_cached(new_3BNKD[0], key, value, unrelated, filled_slots_B))
            return _merge_heads(functional.scaled_dot_product_attention(new_3BNKD[0], key, value, unrelated))

        def attend_source(layer: int, queries: Tensor) -> Tensor:
            query = queries.unflatten(2, (self._model.heads, -1)).transpose(1, 2)
            key, value = self._source_L2BNSD[layer, :, :passages]
            if runtime.triton:
                return _merge_heads(runtime.kernels.attend_cached(query, key, value, padding, self._lengths_B))
            if self._skips_padding:
                return _merge_heads(self._attend_unpadded(query, key, value))
            if runtime.fused_attention_pays:
                return _merge_heads(functional.scaled_dot_product_attention(query, key, value, padding))
            return _merge_heads(((query * query.shape[-1] ** -0.5) @ key.mT).add_(padding).softmax(-1) @ value)

        return attend_self, attend_source

    def _attend_unpadded(self, query_BNKD: Tensor, key_BNSD: Tensor, value_BNSD: Tensor) -> Tensor:
        """Attend to the passages' keys and values without their padding, and return [B, N, K, D].

        On a CPU, reading the keys and values takes most of the time. Neighbours of equal length share one call.
        """
        attended, start = [], 0
        for length, neighbours in groupby(self._lengths_B[: len(query_BNKD)].tolist()):
            run = slice(start, start + len(list(neighbours)))
            start = run.stop
            key, value = key_BNSD[run, :, :length], value_BNSD[run, :, :length]
            attended.append(functional.scaled_dot_product_attention(query_BNKD[run], key, value))
        return torch.cat(attended)


def _merge_heads(heads_BNKD: Tensor) -> Tensor:
    return heads_BNKD.transpose(1, 2).flatten(2)
