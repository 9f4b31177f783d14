"""Running one function on Ray Train's workers."""

import logging
import os
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import ray.train
from ray.core.generated import gcs_pb2
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup

from recam.cluster.monitor import monitored
from recam.cluster.placement import Placement, started_here
from recam.cluster.watchdog import Watchdog
from recam.core.settings import Hardware
from recam.training.rendezvous import torch_config

Outcome = TypeVar("Outcome")

_ALWAYS_MAIN = SimpleNamespace(current_thread=lambda: None, main_thread=lambda: None)


def run_on_workers(loop: Callable[[Any], Outcome], config: Any, placement: Placement, hardware: Hardware) -> Outcome:
    """One try. Ray's own retries would reuse the rendezvous file, and those at start-up never end."""
    logging.getLogger("ray.train").setLevel(logging.INFO if hardware.verbose else logging.ERROR)
    environment = {
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a job's own files are named relative to its working folder
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(hardware.max_wait + 60),
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, environment),
        monitored(hardware, placement) as monitor,
    ):
        trainer = _Trainer(
            _watched,
            train_loop_config={"loop": loop, "assignment": config, "watch": monitor.watch},
            torch_config=torch_config(placement.use_gpu, f"{scratch}/workers" if started_here() else None),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.use_gpu,
                resources_per_worker={"CPU": placement.threads, "GPU": int(placement.use_gpu)},
            ),
            # Checkpoints go through our own storage, since Ray's needs rights to the whole bucket.
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
        monitor.on_stop = trainer.end
        try:
            # Ray hands its controller over only in the main thread.
            with patch("ray.train.v2.api.data_parallel_trainer.threading", _ALWAYS_MAIN):
                return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            if stall := monitor.last_stall():
                raise ray.train.WorkerGroupError(stall, {}) from error
            raise
        finally:
            trainer.end()


def _watched(config: dict[str, Any]) -> Any:
    with Watchdog(config["watch"], in_lockstep=True).busy():
        return config["loop"](config["assignment"])


class _Trainer(TorchTrainer):
    _controller = None

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's would answer Ctrl-C by exiting with code 0, and stay in place afterwards."""
        self._controller = controller

    def end(self) -> None:
        """On a Ray that outlives the job, the controller and its placement group would go on asking for nodes."""
        if not self._controller:
            return
        ray.kill(self._controller)
        stored = ray._private.state.state._connect_and_get_accessor().get_placement_group_table()
        for group in map(gcs_pb2.PlacementGroupTableData.FromString, stored):
            if group.creator_actor_id == self._controller._actor_id.binary():
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
