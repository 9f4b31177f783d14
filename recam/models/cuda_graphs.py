"""Record a step's kernels as a CUDA graph, so that the host launches all of them with one call."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from recam.models.runtime import Runtime

Shape = TypeVar("Shape", bound=Hashable)


class CudaGraphRunner(Generic[Shape]):
    """A `CudaGraphRunner` runs a repeated step as a CUDA graph, and keeps one graph for each shape.

    A shape's first call runs eagerly, to warm its kernels up. The second is recorded, and the rest are replayed. The
    step must change its tensors in place, and never wait for the device.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._enabled = runtime.tuned_gpu
        self._replays: dict[Shape, Callable[[], None]] = {}
        self._warm: set[tuple[Shape, int]] = set()  # by thread, since each has its own handles of cuBLAS and cuDNN
        self._largest = 0
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, step: Callable[[Shape], None], shape: Shape, size: int = 0) -> None:
        """Run `step(shape)`, by replaying its graph if there is one.

        If the step allocates large tensors, pass a `size` that they grow with.
        """
        if shape not in self._replays and (shape, threading.get_ident()) in self._warm:
            # A larger step cannot reuse a smaller one's memory, so the graphs start again with the larger.
            if size > self._largest:
                self._replays, self._pool, self._largest = {}, None, size
            self._replays[shape] = self._record(lambda: step(shape))
        if replay := self._replays.get(shape):
            replay()
            return
        step(shape)
        if self._enabled:
            self._warm.add((shape, threading.get_ident()))

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Capture the step as a CUDA graph without running it, and return the function that replays it."""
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
