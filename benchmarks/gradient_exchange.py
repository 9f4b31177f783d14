"""Time training steps on two hosts, with the gradients sent during the backward pass and after it. It needs root."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

from benchmarks.hosts import INTERFACE, hosts

_NAMES = ("first", "second")
_PORT = 29500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of a masked LM")
    parser.add_argument("--rate", default="1gbit", help="of each host's link, as tc takes it")
    parser.add_argument("--rows", type=int, default=2, help="of a step")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.rank is not None:
        return train(flags)
    with hosts(_NAMES, {"PYTHONPATH": str(Path(__file__).parents[1])}) as made:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--address", made.addresses["first"]]
        for name in _NAMES:
            made.run(name, *f"tc qdisc add dev {INTERFACE} root tbf rate {flags.rate} burst 2mb latency 50ms".split())
        workers = [made.start(name, *command, "--rank", rank) for rank, name in enumerate(_NAMES)]
        if any(worker.wait() for worker in workers):
            raise subprocess.SubprocessError("A worker has failed.")


def train(flags: argparse.Namespace) -> None:
    """Time steps as one of the two workers, with the gradients sent during the backward pass and after it.

    The first worker prints the times and their medians.
    """
    from unittest.mock import patch

    import torch

    from recam.experiments.bench import ours
    from recam.experiments.bench.workload import made_up_rows
    from recam.models.runtime import Runtime
    from recam.training.gradients import SharedGradients

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"tcp://{flags.address}:{_PORT}", world_size=2, rank=flags.rank)
    step = ours.TrainingSteps(ours.system("mlm", lambda _: flags.model), Runtime.choose(False, "auto"), flags.rows)
    # The rows have one length, so that neither worker waits for the other's pass.
    rows = list(islice((row for row in made_up_rows() if len(row.passage.split()) == 354), flags.rows))
    step(rows)
    seconds: dict[str, list[float]] = {"during": [], "after": []}
    for _ in range(flags.rounds):
        for name, expect in (("during", SharedGradients.expect_last_pass), ("after", lambda _: None)):
            with patch.object(SharedGradients, "expect_last_pass", expect):
                started = time.perf_counter()
                step(rows)
                seconds[name].append(time.perf_counter() - started)
    if flags.rank == 0:
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        print(json.dumps({"seconds": seconds, "medians": medians, "ratio": medians["after"] / medians["during"]}))


if __name__ == "__main__":
    main()
