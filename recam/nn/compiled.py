"""Spending less on launching GPU kernels: fusing them by compilation, and replaying them as CUDA graphs."""

import logging
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from recam.errors import first_line
from recam.nn.runtime import Runtime

# A job's length is not known here. One that has run for this long is likely to go on, and to repay a compilation.
REPAID_AFTER_SECONDS = 120

Shape = TypeVar("Shape", bound=Hashable)

log = logging.getLogger(__name__)


class CompiledWhenRepaid:
    """On a CPU nothing is compiled, since nearly all the time there is in products that it cannot speed up."""

    def __init__(self, function: Callable[..., Tensor], runtime: Runtime) -> None:
        self._plain, self._enabled = function, runtime.tuned_gpu
        self._compiled: Callable[..., Tensor] | None = None
        self._first_call: float | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        self._first_call = self._first_call or time.monotonic()
        # Not in training, where a resumed run must round as an unbroken one does.
        if not self._enabled or torch.is_grad_enabled() or time.monotonic() - self._first_call < REPAID_AFTER_SECONDS:
            return self._plain(*arguments)
        self._compiled = self._compiled or torch.compile(self._plain, dynamic=True)
        try:
            return self._compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:  # as where the node has no C compiler
            log.warning("Going on without compilation: %s.", first_line(error))
            self._enabled = False
            return self._plain(*arguments)


class Replayed(Generic[Shape]):
    """Calls `step(shape)`, which must change its tensors in place and never wait for the device.

    A shape's first call runs as it is, to warm its kernels up. The second is recorded, and the rest are replayed.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._enabled = runtime.tuned_gpu
        self._replays: dict[Shape, Callable[[], None] | None] = {}
        self._pool: Any = None

    def __call__(self, step: Callable[[Shape], None], shape: Shape) -> None:
        if not self._enabled or shape not in self._replays:
            self._replays[shape] = None
            step(shape)
            return
        replay = self._replays[shape] = self._replays[shape] or self._record(lambda: step(shape))
        replay()

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        # No step keeps a tensor that it made, so all graphs can share their memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            step()
        return graph.replay
