"""Only this file touches Ray's private names, each for a need that no public setting meets.

Check each of them when Ray is upgraded.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray.util.placement_group import PlacementGroup

FIXED_POOL = "recam_fixed_pool"  # the key in a dataset's context for the resources that it never exceeds


def started_here() -> bool:
    """Return True if this process started the connected Ray, which then has one node and cannot grow."""
    return ray._private.worker._global_node is not None and ray._private.worker._global_node.is_head()


def starting_locally() -> AbstractContextManager[object]:
    """Return a context in which Ray starts on loopback, with its daemons in process groups of their own.

    A SIGTERM to the job's process group must miss the daemons, or Ray may exit before the job has tidied up.
    """
    ray_constants.ENABLE_RAY_CLUSTER = False  # for loopback; this process read the variable when it imported Ray
    if sys.platform != "linux":  # only Linux ends them with their parent; elsewhere Ray finds them by their group
        return nullcontext()
    return patch.object(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True))


def without_data_autoscaler() -> AbstractContextManager[object]:
    """Return a context in which datasets with a FIXED_POOL run without Ray Data's autoscaler.

    That autoscaler asks for one more worker than a busy pool can have, whatever the dataset's `resource_limits`. A
    placement group would stop it, but then no worker would start until all the nodes are up.
    """
    from ray.data._internal.execution import streaming_executor

    usual = streaming_executor.create_cluster_autoscaler

    def create(topology: Any, resources: Any, context: Any, **others: Any) -> Any:
        if not (total := context.get_config(FIXED_POOL)):
            return usual(topology, resources, context, **others)
        # The waiting actors are the demand, so there is nothing to ask for.
        return SimpleNamespace(
            get_total_resources=lambda: total, try_trigger_scaling=lambda: None, on_executor_shutdown=lambda: None
        )

    return patch.object(streaming_executor, "create_cluster_autoscaler", create)


@contextmanager
def controller_owned(trainer: Any) -> Iterator[Callable[[], None]]:
    """End Ray Train's controller after the block, or when the yielded function is called.

    On a Ray that outlives the job, the controller and its placement group would go on asking for nodes. Ray hands it
    over for a SIGINT handler, which would exit with code 0, and does so only in the main thread.

    Ray's own cleaner is left out. It asks any Ray on the machine whether the controller lives, and ends the workers
    if that one has never heard of it.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback

    controllers: list[Any] = []
    trainer._register_sigint_handler = controllers.append
    always_main = SimpleNamespace(current_thread=lambda: None, main_thread=lambda: None)
    try:
        module = "ray.train.v2.api.data_parallel_trainer"
        with patch.multiple(module, threading=always_main, PlacementGroupCleanerCallback=ControllerCallback):
            yield partial(_end, controllers)
    finally:
        _end(controllers)


def _end(controllers: list[Any]) -> None:
    state: Any = ray._private.state
    for controller in controllers:
        ray.kill(controller)
        stored = state.state._connect_and_get_accessor().get_placement_group_table()
        for group in map(state.gcs_pb2.PlacementGroupTableData.FromString, stored):
            if group.creator_actor_id == controller._actor_id.binary():
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
