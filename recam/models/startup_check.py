"""Check our layers against Transformers' as a model loads, since they may never have run on this kind of GPU."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recam.core.errors import TunedPathError, first_line
from recam.models.attention import attend
from recam.models.batch import Batch, pack, padded
from recam.models.batcher import Batcher
from recam.models.inputs import Input, Task
from recam.models.roberta import Roberta
from recam.models.runtime import Runtime
from recam.models.sample_text import sample_sequences
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.tokenize.tokens import PlainTokenizer
from recam.models.transformers_layers import TransformersLayers

Built = TypeVar("Built")

_PASSAGES = (  # for the check of summaries
    "The city said on the day that work on the water house would go on for a year, and that it was the reason. " * 30,
    "She said it was a change of form, and he said it was part of the system, as they had said in the city.",
    "Rain fell all day.",
)
_SHORT_LENGTHS = (28, 7)  # of RoBERTa's texts beside the longest
# However far Transformers' own rounding strays, zeros (off by 100%) and a wrong sign (200%) must fail.
_MOST_DISTANCE = 0.5
_MOST_ERROR_PER_TOKEN = 1.0  # in log-probability
_WANTED = 16  # of a text's positions

log = logging.getLogger(__name__)


class Disagreement(Exception):
    """A `Disagreement` says that our layers gave results too far from Transformers'."""


def checked(
    build: Callable[[Runtime], Built], check: Callable[[Built], None], name: str, runtime: Runtime
) -> Built | None:
    """Build recam's own model layers with Triton's kernels, or else with torch's, and return the first sound build.

    A build is sound if it passes `check`. The result is None if both fail. Only a GPU is checked. `runtime.fallbacks`
    gets the reason for each failure.
    """
    if not runtime.tuned_gpu:
        return build(runtime)
    attempts = [(runtime, f"the tuned path for {name}", "Transformers' layers")]
    if runtime.has_triton:
        attempts.insert(0, (replace(runtime, triton=True), f"Triton's kernels for {name}", "torch's kernels"))
    for attempt, what, substitute in attempts:
        try:
            return _build_and_check(build, check, attempt)
        except Exception as error:  # whatever a new GPU, driver or torch may raise, or Triton without a C compiler
            log.debug("", exc_info=True)
            reason = f"{what} {error}" if isinstance(error, Disagreement) else f"{what} failed: {first_line(error)}"
        try:
            torch.rand(1, device=runtime.device).item()
        except RuntimeError:  # after a fault in a kernel or in a capture, CUDA refuses this process
            raise TunedPathError(reason) from None
        log.warning("Using %s, since %s.", substitute, reason)
        runtime.fallbacks.append(reason)
    return None


def _build_and_check(build: Callable[[Runtime], Built], check: Callable[[Built], None], runtime: Runtime) -> Built:
    """Build a model's layers with `build`, pass them to `check`, which raises if they are wrong, and return them.

    This is a function of its own so that a failed build's memory is free for the next.
    """
    built = build(runtime)
    check(built)
    return built


def check_roberta(ours: Roberta, model: Any, tokenizer: PlainTokenizer, limit: int, runtime: Runtime) -> None:
    """Raise a `Disagreement` if our RoBERTa's states or gradients are too far from Transformers' on sample text.

    Ours may be three times as far from Transformers' fp32 result as Transformers is in the same precision.
    """
    rows = _rows(tokenizer, limit)
    _check_attention(rows, model.config.hidden_size, model.config.num_attention_heads, ours.runtime)
    inputs = [Input(ids, range(min(len(ids), _WANTED))) for ids in rows]
    wanted = sum(len(sequence.wanted) for sequence in inputs)
    # The lowest layer's gradients have passed back through all the others.
    trained = [weight for name, weight in model.named_parameters() if ".self." in name and weight.requires_grad]
    watched = [weight for weight in trained if weight.ndim == 2][:3]

    def results(layers: Roberta | TransformersLayers) -> dict[str, Tensor]:
        with torch.set_grad_enabled(bool(watched)):
            batch = _packed(inputs, runtime) if layers is ours else pack(inputs, runtime)
            states = layers.hidden_states(batch)[:wanted]
            if not watched:
                return {"states": states}
            gradients = torch.autograd.grad(states, watched, _noise(states.shape, runtime))
        return {"states": states.detach(), "gradients": torch.cat(gradients)}

    reference = partial(TransformersLayers, model, Task.VECTORS, tokenizer, frozen=torch.nn.ModuleList())
    exact, rounded = results(reference(replace(runtime, dtype=torch.float32))), results(reference(runtime))
    if not all(tensor.isfinite().all() for tensor in exact.values()):
        return  # such weights tell nothing about our layers
    for name, actual in results(ours).items():
        _require_near(name, actual, exact[name], 3 * _distance(rounded[name], exact[name]) + _rounding(runtime))
    if watched:
        ours.set_dropout(True)
        with_dropout = results(ours)["gradients"]
        ours.set_dropout(False)
        if not with_dropout.isfinite().all():
            raise Disagreement("gave gradients that are not finite with dropout")
    else:  # a fault may show only in the largest shape
        batcher, positions = Batcher(runtime, uses_our_layers=True), min(4, len(rows[0]))
        full = [Input(rows[0], range(positions))] * max(1, batcher.token_budget // len(rows[0]))
        (copies, states), *_ = batcher.run(full, lambda batch, _: ours.hidden_states(batch))
        actual, expected, usual = (
            states.split(positions)[len(copies) - 1],
            exact["states"][:positions],
            rounded["states"][:positions],
        )
        _require_near("states in a full batch", actual, expected, 3 * _distance(usual, expected) + _rounding(runtime))


@torch.no_grad()
def check_search(
    ours: BeamSearch, model: Any, beam_config: BeamConfig, tokenizer: PlainTokenizer, limit: int, runtime: Runtime
) -> None:
    """Check recam's own beam search against Transformers on sample passages, and raise a `Disagreement` if it fails.

    Transformers must find the search's summaries as likely as the search did. Their words are not compared, since
    rounding may rightly change those.
    """
    starts, config = (ids[: limit - tokenizer.overhead] for ids in tokenizer.ids(_PASSAGES)), model.config
    passages = [np.array([*tokenizer.opening, *ids, *tokenizer.closing]) for ids in starts]
    heads = config.num_attention_heads
    _check_attention(passages, heads * getattr(config, "d_kv", config.d_model // heads), heads, ours.runtime)
    for passage, best in zip(passages, ours.hypotheses(passages), strict=True):
        if len(best.tokens) < 2:
            raise Disagreement("gave no summary")
        written = runtime.send(np.array([best.tokens]))
        with runtime.attention_kernels():
            logits = model(**padded([passage], 0, runtime), decoder_input_ids=written[:, :-1], use_cache=False).logits
        by_token = logits[0].float().log_softmax(-1).gather(1, written[0, 1:, None])[:, 0].tolist()
        expected = sum(value for length, value in enumerate(by_token, 1) if beam_config.forced(length) is None) / len(
            by_token
        )
        error = abs(best.score * len(by_token) ** beam_config.length_penalty / len(by_token) - expected)
        if not error <= min(_rounding(runtime) * (10 + 2 * abs(expected)), _MOST_ERROR_PER_TOKEN):
            raise Disagreement(f"gave log-probabilities that differ from Transformers' by {error:.2f} a token")


def _check_attention(rows: Sequence[np.ndarray], width: int, heads: int, runtime: Runtime) -> None:
    """Raise a `Disagreement` if our attention differs from torch's on random queries, keys and values.

    They are random because some weights attend so evenly that they would hide a fault.
    """
    batch = _packed([Input(ids, range(0)) for ids in rows], runtime)
    qkv_T3H = _noise((len(batch.ids_T), 3 * width), runtime).to(runtime.dtype)
    tokens = sum(batch.lengths)
    by_row = qkv_T3H[:tokens].float().unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3).split(batch.lengths, 2)
    expected = torch.cat([functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]) for qkv in by_row], 1)
    attended = attend(qkv_T3H, heads, batch, runtime)[:tokens]
    _require_near("attention's results", attended, expected.transpose(0, 1).flatten(1), 3 * _rounding(runtime))


def _require_near(name: str, actual: Tensor, expected: Tensor, allowed: float) -> None:
    if not (distance := _distance(actual, expected)) <= min(allowed, _MOST_DISTANCE):
        raise Disagreement(f"gave {name} that are off by {distance:.1%}")


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference between two tensors, relative to the norm of the expected one."""
    return ((actual - expected).norm() / expected.norm()).item()


def _noise(shape: Sequence[int], runtime: Runtime) -> Tensor:
    return runtime.send(np.random.default_rng(0).standard_normal(shape, np.float32))


def _packed(inputs: Sequence[Input], runtime: Runtime) -> Batch:
    return pack(inputs, runtime, 1024 if runtime.has_flash_attention else None)


def _rows(tokenizer: PlainTokenizer, limit: int) -> Sequence[np.ndarray]:
    """Return sample token sequences for checking a model's layers: one of the greatest length, and two short ones.

    They do not repeat themselves, since that would magnify rounding errors many times.
    """
    return sample_sequences(tokenizer, [limit, *(min(length, limit) for length in _SHORT_LENGTHS)])


def _rounding(runtime: Runtime) -> float:
    """Return the relative error that rounding may cause in the runtime's precision."""
    return 1e-3 if runtime.dtype is torch.float32 else 1e-2
