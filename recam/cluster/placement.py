"""A job's placement follows from how many workers the cluster has room for, now and at its largest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
import yaml

from recam.cluster.ray_internals import started_here
from recam.core.errors import UsageError
from recam.core.formats import ScoreSettings
from recam.core.options import ExecutionOptions
from recam.core.wording import counted

# Of a training step, for a worker that was not asked for. With fewer, exchanging the gradients outweighs its work.
_EXAMPLES_PER_GPU, _EXAMPLES_PER_NODE = 16, 2
_PROCESSES_PER_GPU = (4, 2, 1)  # each holds the weights, and Ray divides a GPU exactly by these


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int

    @classmethod
    def of(cls, resources: dict[str, float]) -> "Node":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Placement:
    """A placement says how many workers a job has, and what each of them takes."""

    workers: int
    threads: int  # for each worker, and the CPUs that it reserves
    use_gpu: bool
    fallback: str | None = None  # why the job has given up the tuned path
    processes: int = 1  # of each worker, which share its GPU and its threads
    on_one_node: bool = field(default=False, compare=False)  # all the workers must share a node

    @property
    def process_threads(self) -> int:
        return self.threads // self.processes

    @property
    def all_processes(self) -> int:
        return self.workers * self.processes

    @property
    def resources(self) -> dict[str, Any]:
        """Return the Ray options that reserve one process's CPUs and GPU."""
        if self.processes == 1:
            return {"num_cpus": self.threads, "num_gpus": int(self.use_gpu)}
        # Ray Data would spread a GPU's processes over other nodes' GPUs.
        return {"num_cpus": self.process_threads, "num_gpus": 1 / self.processes, "scheduling_strategy": "DEFAULT"}

    def for_fast(self, settings: ScoreSettings, tasks: float = math.inf) -> "Placement":
        """Return a copy of this plan for a job's workers in which up to four processes share each GPU.

        With --fast, one process cannot keep a GPU busy. The plan is returned unchanged on CPUs and for a job that
        summarizes, since a summarizer keeps the GPU busy by itself and plans on half of the GPU's memory.
        """
        summarizes = any(chain.summarizer for system in settings.systems.values() for chain in system.chains)
        if not self.use_gpu or summarizes:
            return self
        most = max(1, min(self.threads, tasks / self.workers))
        return replace(self, processes=next(count for count in _PROCESSES_PER_GPU if count <= most))

    def room_on(self, nodes: Sequence[Node]) -> int:
        """Return how many workers with this plan's CPUs and GPU would fit on the given nodes, if those were idle."""
        return _room(nodes, self.threads, self.use_gpu)

    def at_most(self, workers: int) -> "Placement":
        return replace(self, workers=min(self.workers, workers))

    def __str__(self) -> str:
        workers = counted(self.workers, "GPU worker" if self.use_gpu else "CPU worker")
        each = " each" if self.workers > 1 else ""
        return f"{workers} with {counted(self.threads, 'thread')}{each}"


def place(execution: ExecutionOptions, batch_size: int | None = None) -> Placement:
    """Decide how many workers a job gets on the connected Ray cluster, and the CPUs and GPU of each.

    The plan is returned, and nothing is started. Unless the job asks for more workers, it gets few enough for each to
    have a real share of the training batch of `batch_size`.
    """
    return plan(execution, _live_nodes(), _largest_cluster(), batch_size)


def room_now(placement: Placement) -> int:
    """Return how many of a job's planned workers would fit on the cluster's live nodes, if those were idle."""
    return placement.room_on(_live_nodes())


def plan(
    execution: ExecutionOptions, live: Sequence[Node], largest: Sequence[Node], batch_size: int | None
) -> Placement:
    """Return a plan of how many workers a job gets and the CPUs and GPU of each, or raise a `UsageError`.

    It plans for the live nodes or for the largest cluster that the autoscaler allows, whichever has more room. By
    default a job gets one worker for each GPU, or else for each node. Training keeps to the GPUs of one node.
    """
    nodes = max(largest, live, key=lambda nodes: (_room(nodes, 1, True), _room(nodes, 1, False)))
    use_gpu = execution.device == "gpu" or (execution.device == "auto" and _room(nodes, 1, True) > 0)
    most = _room(nodes, 1, use_gpu)
    kind = "GPU" if use_gpu else "CPU"
    if not most:
        remedy = "Add GPU nodes, or pass --device cpu" if use_gpu else "Add worker nodes"
        raise UsageError(f"This cluster has no {kind} for a worker, and cannot grow to have one. {remedy}.")
    default = most if use_gpu else sum(node.cpus > 0 for node in nodes)
    if batch_size:
        default = min(default, max(1, batch_size // (_EXAMPLES_PER_GPU if use_gpu else _EXAMPLES_PER_NODE)))
    # Between nodes, exchanging the gradients takes longer than a GPU's step.
    if on_one_node := bool(batch_size and use_gpu and not execution.workers):
        default = min(default, max(_room([node], 1, use_gpu) for node in nodes))
    workers = execution.workers or default
    if workers > most:
        raise UsageError(
            f"{workers} workers need a {kind} each, and this cluster can give at most {most}. "
            f"Pass --workers {most} or fewer, or enlarge the cluster."
        )
    # A GPU's worker takes that GPU's share of the cores, and leaves the rest to the other GPUs.
    shares = [max(1, node.cpus // node.gpus) for node in nodes if node.cpus and node.gpus]
    widest = min(shares) if use_gpu else max(node.cpus for node in nodes)
    threads = next(threads for threads in range(widest, 0, -1) if _room(nodes, threads, use_gpu) >= workers)
    return Placement(workers, threads, use_gpu, on_one_node=on_one_node)


def nodes_in_config(config: dict[str, Any]) -> list[Node]:
    """Return the nodes of the largest cluster that an autoscaler's configuration allows, the head first."""
    types = config.get("available_node_types")
    if not types:
        return []
    head, limit = config["head_node_type"], config.get("max_workers", 0)
    workers = [
        Node.of(node_type.get("resources") or {})
        for name, node_type in types.items()
        for _ in range(node_type.get("max_workers", 0 if name == head else limit))
    ]
    workers.sort(key=lambda node: (node.gpus, node.cpus), reverse=True)
    return [Node.of(types[head].get("resources") or {}), *workers[:limit]]


def _room(nodes: Sequence[Node], threads: int, use_gpu: bool) -> int:
    return sum(min(node.cpus // threads, node.gpus) if use_gpu else node.cpus // threads for node in nodes)


def _live_nodes() -> list[Node]:
    return [Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _largest_cluster() -> list[Node]:
    # Ray's autoscaler publishes no limits, but `ray up` leaves its settings on the head, where jobs run.
    config = Path.home() / "ray_bootstrap_config.yaml"
    if started_here() or not config.is_file():
        return []
    return nodes_in_config(yaml.safe_load(config.read_text()) or {})
