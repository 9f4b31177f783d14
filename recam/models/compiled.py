"""Spending less on launching GPU kernels: fusing them by compilation, and replaying them as CUDA graphs."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from recam.core import heartbeat
from recam.core.errors import first_line
from recam.models.batching import is_out_of_memory
from recam.models.runtime import Runtime

# A job's length is not known here. One that has run for this long is likely to go on, and to repay a compilation.
REPAID_AFTER_SECONDS = 60

Function = Callable[..., tuple[Tensor, ...]]
Shape = TypeVar("Shape", bound=Hashable)

log = logging.getLogger(__name__)


class LazyCompile:
    """On a CPU nothing is compiled, since nearly all the time there is in products that it cannot speed up.

    The sizes are dynamic, so one graph serves all shapes. Its first result is compared with the plain function's.
    """

    def __init__(self, function: Function, runtime: Runtime) -> None:
        self._plain, self._enabled = function, runtime.tuned_gpu
        self._wait = 0 if runtime.compile_at_once else REPAID_AFTER_SECONDS
        self._first_call: float | None = None
        self._compiled: Function | None = None

    def __call__(self, rows: Tensor, *others: Any) -> tuple[Tensor, ...]:
        self._first_call = self._first_call or time.monotonic()
        # Dynamo would take one row, or as many rows as columns, for a rule, and compile again when that is broken.
        if self._enabled and time.monotonic() - self._first_call >= self._wait and len(rows) not in (1, rows.shape[-1]):
            try:
                self._compiled = self._compiled or self._compile(rows, *others)
                return self._compiled(rows, *others)
            except Exception as error:  # as where the node has no C compiler, or Triton does not know the GPU
                if is_out_of_memory(error):
                    raise
                log.warning("Going on without compilation: %s.", first_line(error))
                self._enabled = False
        return self._plain(rows, *others)

    def _compile(self, *arguments: Any) -> Function:
        compiled = torch.compile(self._plain, dynamic=True)
        with heartbeat.waiting("a compilation"):
            first = compiled(*arguments)
        torch.testing.assert_close(first, self._plain(*arguments), atol=1e-2, rtol=1e-2, equal_nan=True)
        return compiled


class CudaGraphRunner(Generic[Shape]):
    """Calls `step(shape)`, which must change its tensors in place and never wait for the device.

    A shape's first call runs as it is, to warm its kernels up. The second is recorded, and the rest are replayed.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._enabled = runtime.tuned_gpu
        self._replays: dict[Shape, Callable[[], None]] = {}
        self._warm: set[tuple[Shape, int]] = set()  # by thread, since each has its own handles of cuBLAS and cuDNN
        self._pool: Any = None

    def __call__(self, step: Callable[[Shape], None], shape: Shape) -> None:
        if shape not in self._replays and (shape, threading.get_ident()) in self._warm:
            self._replays[shape] = self._record(lambda: step(shape))
        if replay := self._replays.get(shape):
            replay()
            return
        step(shape)
        if self._enabled:
            self._warm.add((shape, threading.get_ident()))

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        # No step keeps a tensor that it made, so all graphs can share their memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # A capture that fails would leave its own stream as the current one.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            step()
        return graph.replay
