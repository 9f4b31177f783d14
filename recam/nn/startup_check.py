"""Holding our layers against Transformers' as a model loads, since they may never have met this GPU."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from recam.errors import TunedPathError, first_line
from recam.nn.batch import pack, padded
from recam.nn.beam_rules import Rules
from recam.nn.beam_search import BeamSearch
from recam.nn.inputs import Input, Task
from recam.nn.roberta import Roberta
from recam.nn.runtime import Runtime
from recam.nn.tokens import PlainTokenizer
from recam.nn.transformers_layers import TransformersLayers

Built = TypeVar("Built")

_TEXTS = (
    "The city said on the day that work on the water house would go on for a year, and that it was the reason. " * 30,
    "She said it was a change of form, and he said it was part of the system, as they had said in the city.",
    "Rain fell all day.",
)
_WANTED = 16  # of a text's positions

log = logging.getLogger(__name__)


class Disagreement(Exception):
    pass


def checked(build: Callable[[], Built], check: Callable[[Built], None], name: str, runtime: Runtime) -> Built | None:
    """On a GPU, None if `build` or `check` fails. The runtime then holds the reason."""
    if not runtime.tuned_gpu:
        return build()
    try:
        check(built := build())
        return built
    except Exception as error:  # whatever a new GPU, driver or torch may raise
        log.debug("", exc_info=True)
        cause = str(error) if isinstance(error, Disagreement) else f"failed: {first_line(error)}"
        reason = f"the tuned path for {name} {cause}"
    try:
        torch.ones(1, device=runtime.device).item()
    except RuntimeError:  # after a fault in a kernel, CUDA refuses all that this process asks of it
        raise TunedPathError(reason) from None
    log.warning("Using Transformers' layers, since %s.", reason)
    runtime.fallbacks.append(reason)
    return None


def check_roberta(
    ours: Roberta, model: Any, task: Task, tokenizer: PlainTokenizer, limit: int, runtime: Runtime
) -> None:
    """Ours may be three times as far from Transformers' fp32 result as Transformers is in the same precision."""
    inputs = [
        Input(ids, range(1 if task is Task.CLASSIFIER else min(len(ids), _WANTED))) for ids in _rows(tokenizer, limit)
    ]
    # The lowest layer's gradients have passed back through all the others.
    trained = [weight for name, weight in model.named_parameters() if ".self." in name and weight.requires_grad]
    watched = [weight for weight in trained if weight.ndim == 2][:3]

    def results(layers: Roberta | TransformersLayers) -> dict[str, Tensor]:
        step = 1024 if layers is ours and runtime.has_flash_attention else None
        with torch.set_grad_enabled(bool(watched)):
            logits = layers.logits(pack(inputs, runtime, step))[: sum(len(one.wanted) for one in inputs)]
            if not watched:
                return {"logits": logits}
            gradients = torch.autograd.grad(logits.log_softmax(-1)[:, 0].sum(), watched)
        return {"logits": logits.detach(), "gradients": torch.cat(gradients)}

    theirs = partial(TransformersLayers, model, task, tokenizer, frozen=torch.nn.ModuleList())
    exact, rounded = results(theirs(replace(runtime, dtype=torch.float32))), results(theirs(runtime))
    for name, own in results(ours).items():
        error, usual = (((one - exact[name]).norm() / exact[name].norm()).item() for one in (own, rounded[name]))
        # Weights that make Transformers' result NaN tell nothing about our layers.
        if exact[name].isfinite().all() and not error <= 3 * usual + _rounding(runtime):
            raise Disagreement(f"gave {name} that differ from Transformers' by {error:.1%}")
    if watched:
        ours.set_dropout(True)
        with_dropout = results(ours)["gradients"]
        ours.set_dropout(False)
        if exact["gradients"].isfinite().all() and not with_dropout.isfinite().all():
            raise Disagreement("gave gradients that are not finite with dropout")


@torch.no_grad()
def check_search(
    ours: BeamSearch, model: Any, rules: Rules, tokenizer: PlainTokenizer, limit: int, runtime: Runtime
) -> None:
    """Rounding may rightly change a summary's words. But Transformers must find it as likely as our search did."""
    passages = _rows(tokenizer, limit)
    for passage, best in zip(passages, ours.hypotheses(passages), strict=True):
        if len(best.tokens) < 2:
            raise Disagreement("gave no summary")
        written = runtime.send(np.array([best.tokens]))
        with runtime.attention_kernels():
            logits = model(**padded([passage], 0, runtime), decoder_input_ids=written[:, :-1], use_cache=False).logits
        each = logits[0].float().log_softmax(-1).gather(1, written[0, 1:, None])[:, 0].tolist()
        expected = sum(value for length, value in enumerate(each, 1) if rules.forced(length) is None) / len(each)
        error = abs(best.score * len(each) ** rules.length_penalty / len(each) - expected)
        if not error <= _rounding(runtime) * (10 + 2 * abs(expected)):
            raise Disagreement(f"gave log-probabilities that differ from Transformers' by {error:.2f} a token")


def _rows(tokenizer: PlainTokenizer, limit: int) -> Sequence[np.ndarray]:
    room = limit - tokenizer.overhead
    return [np.array([*tokenizer.opening, *ids[:room], *tokenizer.closing]) for ids in tokenizer.ids(_TEXTS)]


def _rounding(runtime: Runtime) -> float:
    return 1e-3 if runtime.dtype is torch.float32 else 1e-2
