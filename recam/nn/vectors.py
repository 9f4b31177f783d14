"""A frozen encoder's last hidden states as vectors, each computed once."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recam.nn.batching import padded
from recam.nn.encoder import MaskedEncoder
from recam.nn.shelf import Shelf
from recam.nn.tokens import Input


class VectorEncoder(MaskedEncoder):
    identity: str  # of the weights and the precision, whichever folder they came from

    def vectors(self, batch: Sequence[Input]) -> Tensor:
        """For each input, the mean over its wanted positions."""
        with self.runtime.autocast():
            hidden = self.packed.hidden_states(batch) if self.packed else self._padded_states(batch)
        return torch.stack([own.mean(0) for own in hidden.float().split([len(one.wanted) for one in batch])])

    def embed(self, inputs: Sequence[Input], shelf: Shelf[np.ndarray] | None) -> list[np.ndarray]:
        """`vectors` for any number of inputs, of which only those are computed that are not on the shelf."""
        keys = [
            hashlib.sha256(np.array([one.wanted.start, one.wanted.stop, *one.ids], "<i8").tobytes()).digest()
            for one in inputs
        ]
        known = shelf.find(keys) if shelf else {}
        new = {key: one for key, one in zip(keys, inputs, strict=True) if key not in known}
        computed = self.map(lambda batch: list(self.vectors(batch).cpu().numpy()), list(new.values()))
        made = dict(zip(new, computed, strict=True))
        if shelf:
            shelf.add(made)
            shelf.save()
        known |= made
        return [known[key] for key in keys]

    def _load(self, training: bool) -> tuple[Any, Any]:
        model, tokenizer = super()._load(training)
        weights = hashlib.sha256(str(self.runtime.dtype).encode())
        for weight in model.base_model.parameters():
            weights.update(weight.detach().contiguous().numpy())
        self.identity = weights.hexdigest()[:16]
        return model, tokenizer

    def _padded_states(self, batch: Sequence[Input]) -> Tensor:
        inputs = padded([one.ids for one in batch], self._pad_id, self.runtime.device)
        if getattr(self.model.config, "type_vocab_size", 1) > 1:  # BERT marks what follows the first separator
            separators = (inputs["input_ids"] == self.tokenizer.closing[0]).long()
            inputs["token_type_ids"] = (separators.cumsum(1) - separators).clamp(max=1)
        hidden = self.model.base_model(**inputs).last_hidden_state
        return torch.cat([own[one.wanted.start : one.wanted.stop] for own, one in zip(hidden, batch, strict=True)])
