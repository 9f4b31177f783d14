"""A sequence-to-sequence model, asked how likely it is to write given texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from recam.nn.batching import padded
from recam.nn.encoder import Encoder
from recam.nn.pretrained import load_pretrained
from recam.nn.tokens import Input


@dataclass(frozen=True, eq=False)
class Prompt(Input):
    """Its wanted positions are the tokens of all its continuations."""

    continuations: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, ids: Sequence[int], *continuations: tuple[int, ...]) -> "Prompt":
        return cls(tuple(ids), range(sum(map(len, continuations))), continuations)


class Writer(Encoder):
    """Logits over the vocabulary. A prompt is encoded once for all its continuations."""

    def _load(self, training: bool) -> tuple[Any, Any]:
        return load_pretrained(AutoModelForSeq2SeqLM, self._folder, torch.float32)

    def _padded_logits(self, batch: Sequence[Any]) -> Tensor:
        device, start = self.runtime.device, self.model.generation_config.decoder_start_token_id
        inputs = padded([prompt.ids for prompt in batch], self._pad_id, device)
        owners = [row for row, prompt in enumerate(batch) for _ in prompt.continuations]
        shifted = [(start, *tokens[:-1]) for prompt in batch for tokens in prompt.continuations]
        written = padded(shifted, self._pad_id, device)

        def before_head(_module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            torch.set_autocast_enabled(device.type, False)
            return arguments[0][written["attention_mask"].bool()][None].float()

        with self.runtime.autocast(), self.model.get_output_embeddings().register_forward_pre_hook(before_head):
            encoded = self.model.get_encoder()(**inputs).last_hidden_state
            return self.model(
                encoder_outputs=(encoded[owners],),
                attention_mask=inputs["attention_mask"][owners],
                decoder_input_ids=written["input_ids"],
                use_cache=False,
            ).logits[0]

    def _freeze(self, top_layers: int | None) -> nn.ModuleList:
        """The top layers of the encoder and of the decoder are trained. The head is the embedding table, and is not."""
        frozen = nn.ModuleList()
        if top_layers is not None:
            self.model.requires_grad_(False)
            for stack in (self.model.get_encoder(), self.model.get_decoder()):
                layers = next(child for child in stack.children() if isinstance(child, nn.ModuleList))
                lowest = max(0, len(layers) - top_layers)
                layers[lowest:].requires_grad_(True)
                frozen.extend(layers[:lowest])
        return frozen
