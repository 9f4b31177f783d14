"""How training workers find each other."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
from ray.train.torch import TorchConfig
from torch import distributed

# Workers wait for each other through a checkpoint's upload, or the slowest one's summaries.
TIMEOUT_SECONDS = 4 * 3600


@dataclass
class FileRendezvous(TorchConfig):
    """For workers on one machine. Torch's own meeting point would listen on every address."""

    path: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, backend_config.backend, backend_config.path, rank, size)
                for rank in range(size)
            ]
        )


def _join(backend: str, path: str, rank: int, size: int) -> None:
    distributed.init_process_group(
        backend, f"file://{path}", timedelta(seconds=TIMEOUT_SECONDS), world_size=size, rank=rank
    )


def torch_config(use_gpu: bool, meeting_file: str | None) -> TorchConfig:
    backend = "nccl" if use_gpu else "gloo"
    if meeting_file:
        return FileRendezvous(backend=backend, path=meeting_file)
    return TorchConfig(backend=backend, timeout_s=TIMEOUT_SECONDS)
