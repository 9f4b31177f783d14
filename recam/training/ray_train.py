"""Ray Train's workers run one function, under recam's watch."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import ray.train
from ray.exceptions import RayError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed

from recam.cluster.monitor import monitored
from recam.cluster.ray_internals import controller_owned, started_here
from recam.cluster.watchdog import Watchdog
from recam.core import heartbeat
from recam.core.imports import importing
from recam.training.config import TrainingConfig, TrainingResult

Result = TypeVar("Result")

# Workers wait for each other through a checkpoint's upload, or the slowest one's summaries.
_TIMEOUT = timedelta(hours=4)
_SHUTDOWN_SECONDS = 30


@dataclass
class _FileRendezvous(TorchConfig):
    """Workers on one machine meet in a file, since torch's own meeting point would listen on every address."""

    path: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs each worker to see the others' GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        ranks, start = range(len(worker_group)), worker_group.execute_single_async
        group = backend_config.backend, f"file://{backend_config.path}", _TIMEOUT, len(ranks)
        ray.get([start(rank, distributed.init_process_group, *group, rank) for rank in ranks])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        with suppress(RayError):  # the workers are ended next, whatever state they are in
            ray.get(worker_group.execute_async(_leave_process_group), timeout=_SHUTDOWN_SECONDS)


def _leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def run_on_workers(loop: Callable[[TrainingConfig], Result], config: TrainingConfig) -> Result:
    """Run `loop` once on each of Ray Train's workers, and return the first worker's result.

    The caller retries, since Ray's own retries would reuse the rendezvous file, and those at start-up never end.
    """
    placement, execution = config.placement, config.execution
    logging.getLogger("ray.train").setLevel(logging.INFO if execution.verbose else logging.ERROR)
    environment = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a job's own files are named relative to its working folder
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(execution.max_wait + 60),
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, environment),
        monitored(execution, placement) as monitor,
    ):
        is_one_machine = started_here() or ray.util.get_node_ip_address() == "127.0.0.1"
        kind = partial(_FileRendezvous, path=f"{scratch}/workers") if is_one_machine else TorchConfig
        trainer = TorchTrainer(
            _watched,
            train_loop_config={"loop": loop, "config": config, "watch": monitor.watch},
            torch_config=kind(backend="nccl" if placement.use_gpu else "gloo", timeout_s=_TIMEOUT.seconds),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.use_gpu,
                resources_per_worker={"CPU": placement.threads, "GPU": int(placement.use_gpu)},
                placement_strategy="STRICT_PACK" if placement.on_one_node else "PACK",
            ),
            # Checkpoints go through our own storage, since Ray's needs rights to the whole bucket.
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
        try:
            with controller_owned(trainer) as monitor.on_stop:
                return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            if stall := monitor.last_stall():
                raise ray.train.WorkerGroupError(stall, {}) from error
            raise


def _watched(config: dict[str, Any]) -> Any:
    with Watchdog(config["watch"], in_lockstep=True).busy():
        return config["loop"](config["config"])


def train_system(config: TrainingConfig) -> TrainingResult:
    """Train all of a system's stages on this Ray Train worker, and return their figures.

    This is the function that the workers of `recam train` run.
    """
    # The driver and Ray's controller load this module, and need no Transformers.
    with heartbeat.waiting("a worker to import torch"), importing():
        from recam.training.worker import train_stages

    return train_stages(config)
