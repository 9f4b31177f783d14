"""Before any model loads, a job makes sure that every worker can reach what it reads and writes."""

import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recam.core.errors import NotVisible, RecamError
from recam.core.formats import ModelRef
from recam.storage import files, s3

_PROBE = ".probe-"


@contextmanager
def shared_paths(outputs: Sequence[str], models: Iterable[ModelRef], inputs: Iterable[str] = ()) -> Iterator[list[str]]:
    """Check that every live Ray node can see a job's local inputs, model folders and output folders.

    Each output folder is checked through a probe file, which is deleted after the block. The checked paths are yielded,
    so that nodes that start later can check them too.
    """
    # A file that only this run knows tells a shared disk from a folder of the same name.
    outermost = [output for output in outputs if not output.startswith(tuple(f"{other}/" for other in outputs))]
    probes = [files.join(output, _PROBE + uuid.uuid4().hex) for output in outermost]
    try:
        for probe in probes:
            files.write(probe, b"")
        folders = (model.name for model in models if not model.on_hub)
        local = [uri for uri in (*inputs, *folders, *probes) if not files.is_s3(uri)]
        here = ray.get_runtime_context().get_node_id()
        others = [
            node["NodeID"]
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != here
        ]
        check = ray.remote(num_cpus=0)(require_visible)
        strategies = [NodeAffinitySchedulingStrategy(node, soft=True) for node in others if local]
        ray.get([check.options(scheduling_strategy=strategy).remote(local) for strategy in strategies])
        yield local
    finally:
        for probe in probes:
            with suppress(RecamError), s3.short_retries():  # a leftover is harmless, and must not hide another error
                files.delete(probe)


def require_visible(uris: Sequence[str]) -> None:
    for path in (Path(uri) for uri in uris if not files.is_s3(uri)):
        if not path.exists():
            raise NotVisible(socket.gethostname(), str(path.parent if path.name.startswith(_PROBE) else path))
