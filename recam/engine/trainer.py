"""Running one function on Ray Train's workers."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ray.train
from ray.train.torch import TorchTrainer

from recam.engine.capacity import Placement, started_here
from recam.engine.rendezvous import torch_config
from recam.store import files

Outcome = TypeVar("Outcome")


def run_on_workers(
    loop: Callable[[dict[str, Any]], Outcome], assignment: Any, placement: Placement, run: str, verbose: bool
) -> Outcome:
    """Each worker gets {"assignment": assignment}. `run` is the folder of the checkpoints, and resumes from them."""
    logging.getLogger("ray.train").setLevel(logging.INFO if verbose else logging.ERROR)
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # a job's own files are named relative to its working folder
    filesystem, storage = files.arrow_location(run.rpartition("/")[0])
    with tempfile.TemporaryDirectory() as scratch, _ordinary_interrupt():
        trainer = TorchTrainer(
            loop,
            train_loop_config={"assignment": assignment},
            torch_config=torch_config(placement.use_gpu, f"{scratch}/workers" if started_here() else None),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.use_gpu,
                resources_per_worker={"CPU": placement.threads, "GPU": int(placement.use_gpu)},
            ),
            run_config=ray.train.RunConfig(
                name=files.basename(run),
                storage_path=storage,
                storage_filesystem=filesystem,
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            ),
        )
        return trainer.fit().return_value


@contextmanager
def _ordinary_interrupt() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting with code 0, and leaves its handler in place afterwards."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as end:
        if end.code:
            raise
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)
