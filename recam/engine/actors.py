"""Handing orders to a pool of Ray Data actors, for work that leaves its results in storage and can be repeated."""

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import ray.data

from recam.engine import cluster
from recam.engine.capacity import Placement

Order = TypeVar("Order")


def fulfil(
    orders: Sequence[Order], start: Callable[[], Callable[[Order], None]], placement: Placement, verbose: bool
) -> None:
    """Each actor calls `start` once, and then what that returns with each of its orders."""
    dataset = ray.data.from_items([{"order": pickle.dumps(order)} for order in orders], override_num_blocks=len(orders))
    cluster.quieten(dataset, verbose)
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.map_batches(
        _Actor,
        fn_constructor_args=(start,),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=min(placement.workers, len(orders))),
        num_cpus=placement.threads,
        num_gpus=int(placement.use_gpu),
    ).materialize()


class _Actor:
    def __init__(self, start: Callable[[], Callable[[Any], None]]) -> None:
        self._start = start  # not called here, since Ray would report its error as a dead actor

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bool]]:
        self._work(pickle.loads(batch["order"][0]))
        return {"done": [True]}

    @cached_property
    def _work(self) -> Callable[[Any], None]:
        return self._start()
