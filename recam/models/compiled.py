"""Spending less on launching GPU kernels: fusing them by compilation, and replaying them as CUDA graphs."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from recam.core import heartbeat
from recam.core.errors import first_line
from recam.models.batching import is_out_of_memory
from recam.models.runtime import Runtime

_FEWEST_ROWS = 4096  # of a batch that shows the work to be large enough to repay a compilation
# Compiling waits for the device, which would break another thread's capture of a graph. It also patches torch.
_compiling = threading.Lock()

Function = Callable[..., tuple[Tensor, ...]]
Shape = TypeVar("Shape", bound=Hashable)

log = logging.getLogger(__name__)


class LazyCompile:
    """Runs a function as it is while another thread compiles it, and compiled from then on.

    The sizes are dynamic, so one graph serves all shapes. Its first result is compared with the plain function's.
    On a CPU nothing is compiled, since nearly all the time there is in products that it cannot speed up.
    """

    def __init__(self, function: Function, runtime: Runtime) -> None:
        self._plain, self._runtime = function, runtime
        self._is_due = runtime.tuned_gpu and runtime.compile_at_once
        self._compiled: Function | None = None
        self.compiler: threading.Thread | None = None

    def allow(self) -> None:
        """Let the next large batch start the compilation. Call it once the model has passed its checks."""
        self._is_due = self._runtime.tuned_gpu

    def __call__(self, rows: Tensor, *others: Any) -> tuple[Tensor, ...]:
        # Dynamo would take one row, or as many rows as columns, for a rule, and compile again when that is broken.
        if len(rows) in (1, rows.shape[-1]):
            return self._plain(rows, *others)
        if self._is_due and not self.compiler and (self._runtime.compile_at_once or len(rows) >= _FEWEST_ROWS):
            self.compiler = threading.Thread(target=self._compile, args=(rows, *others), daemon=True)
            self.compiler.start()
            if self._runtime.compile_at_once:
                with heartbeat.waiting("a compilation"):
                    self.compiler.join()
        if self._compiled and not _compiling.locked():
            try:
                return self._compiled(rows, *others)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._give_up(error)
        return self._plain(rows, *others)

    def _compile(self, *arguments: Any) -> None:
        try:
            with _compiling, torch.no_grad():
                compiled = torch.compile(self._plain, dynamic=True)
                first, expected = compiled(*arguments), self._plain(*arguments)
                torch.testing.assert_close(first, expected, atol=1e-2, rtol=1e-2, equal_nan=True)
            self._compiled = compiled
        except Exception as error:  # as where the node has no C compiler, or Triton does not know the GPU
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._compiled = None
        log.warning("Going on without compilation: %s.", first_line(error))
        self._runtime.fallbacks.append(f"compilation failed: {first_line(error)}")


class CudaGraphRunner(Generic[Shape]):
    """Calls `step(shape)`, which must change its tensors in place and never wait for the device.

    A shape's first call runs as it is, to warm its kernels up. The second is recorded, and the rest are replayed.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._enabled = runtime.tuned_gpu
        self._replays: dict[Shape, Callable[[], None]] = {}
        self._warm: set[tuple[Shape, int]] = set()  # by thread, since each has its own handles of cuBLAS and cuDNN
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, step: Callable[[Shape], None], shape: Shape) -> None:
        if shape not in self._replays and (shape, threading.get_ident()) in self._warm and not _compiling.locked():
            with _compiling:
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
        # Destroying a graph frees its stream's cuBLAS workspace, which another runner's graphs must not be using.
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        # A capture that fails would leave its own stream as the current one.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            step()
        return graph.replay
