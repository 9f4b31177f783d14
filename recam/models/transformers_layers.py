"""Compute any model by Transformers' own forward pass. The head runs in fp32, and only at the wanted positions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from recam.models.batch import Batch, padded
from recam.models.inputs import Task
from recam.models.pretrained import CACHE_KEYWORD
from recam.models.runtime import Runtime
from recam.models.tokenize.tokens import PlainTokenizer


class TransformersLayers:
    """A `TransformersLayers` pads a packed batch of an exact shape, and runs a Transformers model on it."""

    def __init__(self, model: Any, task: Task, tokenizer: PlainTokenizer, runtime: Runtime, frozen: nn.Module) -> None:
        self._model, self._task, self._tokenizer, self._runtime, self._frozen = model, task, tokenizer, runtime, frozen

    def set_dropout(self, on: bool) -> None:
        """Turn dropout on or off in the trained layers.

        Frozen layers never drop out: they cannot adapt to it, and it is slow on a CPU.
        """
        self._model.train(on)
        self._frozen.eval()

    def logits(self, batch: Batch) -> Tensor:
        """Run the model, and return its logits, [wanted positions, classes]."""
        if self._task in (Task.SEQ2SEQ, Task.CAUSAL_LM):
            return self._continuations(batch)
        if self._task is Task.CLASSIFIER:
            return self._forward(batch, lambda hidden: hidden)
        logits = self._forward(batch, lambda hidden: _wanted(hidden, batch)[None])[0]
        return logits[:, None] if self._task is Task.DISCRIMINATOR else logits

    def hidden_states(self, batch: Batch) -> Tensor:
        """Run the encoder, and return the last layer's output at the wanted positions."""
        inputs = self._padded(batch)
        config = self._model.config
        # BERT marks what follows the first separator, and RoBERTa does not.
        if getattr(config, "type_vocab_size", 1) > 1 and "roberta" not in config.model_type:
            separators = (inputs["input_ids"] == self._tokenizer.closing[0]).long()
            inputs["token_type_ids"] = (separators.cumsum(1) - separators).clamp(max=1)
        with self._computing():
            return _wanted(self._model.base_model(**inputs).last_hidden_state, batch).float()

    def _forward(self, batch: Batch, select: Callable[[Tensor], Tensor]) -> Tensor:
        """Run the model and return its logits. The head gets only what `select` keeps of the hidden states, in fp32."""

        # Each architecture names its head differently, but all feed it the base model's output.
        def before_head(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output.last_hidden_state = select(output.last_hidden_state).float()
            if getattr(output, "pooler_output", None) is not None:
                output.pooler_output = output.pooler_output.float()
            # In bf16, logits near 30 are 0.125 apart, and options would tie.
            torch.set_autocast_enabled(self._runtime.device.type, False)

        with self._computing(), self._model.base_model.register_forward_hook(before_head):
            return self._model(**self._padded(batch)).logits

    def _continuations(self, batch: Batch) -> Tensor:
        """Run a generative model on each input's candidate continuations, and return the logits at their tokens.

        An input is read once for all its continuations.
        """
        model, runtime, is_causal = self._model, self._runtime, self._task is Task.CAUSAL_LM
        start = model.generation_config.decoder_start_token_id
        shifted = [
            (sequence.ids[-1] if is_causal else start, *tokens[:-1])
            for sequence in batch.inputs
            for tokens in sequence.continuations
        ]
        written, lengths = padded(shifted, self._tokenizer.pad_id, runtime), np.array(list(map(len, shifted)))
        real = runtime.send(np.flatnonzero(np.arange(lengths.max()) < lengths[:, None]))
        owners = runtime.send(
            np.array([row for row, sequence in enumerate(batch.inputs) for _ in sequence.continuations])
        )

        def before_head(_module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            torch.set_autocast_enabled(runtime.device.type, False)
            return arguments[0].flatten(0, 1).index_select(0, real)[None].float()

        with self._computing(), model.get_output_embeddings().register_forward_pre_hook(before_head):
            if is_causal:
                return model(**self._after_prefixes(batch, written, owners)).logits[0]
            return self._encode_and_decode(batch, written, owners)

    def _encode_and_decode(self, batch: Batch, written: dict[str, Tensor], owners: Tensor) -> Tensor:
        """Run the encoder once on each input and the decoder on the continuations `written`, and return the logits."""
        inputs = self._padded(batch)
        encoded = self._model.get_encoder()(**inputs).last_hidden_state
        with _projected_once(self._model.get_decoder(), encoded, owners) as repeated:
            return self._model(
                encoder_outputs=(repeated,),
                attention_mask=inputs["attention_mask"][owners],
                decoder_input_ids=written["input_ids"],
                use_cache=False,
            ).logits[0]

    def _after_prefixes(self, batch: Batch, written: dict[str, Tensor], owners: Tensor) -> dict[str, Any]:
        """Run a causal LM on each prompt up to its last token, to fill a key-value cache for its continuations.

        It returns the arguments with which the model goes on from that cache to the continuations in `written`.
        """
        # Padded on the left, so that no padding stands between an input and its continuations.
        backwards = padded([sequence.ids[-2::-1] for sequence in batch.inputs], self._tokenizer.pad_id, self._runtime)
        ids_BL, mask_BL = backwards["input_ids"].flip(1), backwards["attention_mask"].flip(1)
        cache = DynamicCache(config=self._model.config)
        self._model.base_model(
            input_ids=ids_BL,
            attention_mask=mask_BL,
            position_ids=_positions(mask_BL),
            use_cache=True,
            **{CACHE_KEYWORD: cache},
        )
        cache.reorder_cache(owners)
        mask = torch.cat([mask_BL[owners], written["attention_mask"]], 1)
        return {
            "input_ids": written["input_ids"],
            "attention_mask": mask,
            "position_ids": _positions(mask)[:, mask_BL.shape[1] :],
            CACHE_KEYWORD: cache,
        }

    def _padded(self, batch: Batch) -> dict[str, Tensor]:
        sources_BL, real_BL, _ = batch.padding
        ids_BL = batch.ids_T[sources_BL].masked_fill(~real_BL, self._tokenizer.pad_id)
        return {"input_ids": ids_BL, "attention_mask": real_BL.long()}

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._runtime.autocast(), self._runtime.attention_kernels():
            yield


@contextmanager
def _projected_once(decoder: nn.Module, encoded: Tensor, owners: Tensor) -> Iterator[Tensor]:
    """Yield the encoder's output with a row for each continuation, and have the decoder project each input only once.

    Cross-attention would compute a passage's keys and values for each option, at almost the encoder's own cost.
    """
    repeated = encoded[owners]

    def take_distinct(_module: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        return encoded if arguments[0] is repeated else None

    def repeat(_module: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor | None:
        return output[owners] if arguments[0] is encoded else None

    with ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(take_distinct))
                hooks.enter_context(module.register_forward_hook(repeat))
        yield repeated


def _positions(mask_BL: Tensor) -> Tensor:
    return (mask_BL.cumsum(1) - 1).clamp(min=0)


def _wanted(hidden_BLH: Tensor, batch: Batch) -> Tensor:
    """Pick the wanted positions out of padded hidden states, and return [wanted positions, H]."""
    *_, places_T = batch.padding
    return hidden_BLH.flatten(0, 1).index_select(0, places_T[batch.wanted_W])
