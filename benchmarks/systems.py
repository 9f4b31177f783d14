"""Measure several systems' rows a second on the same rows, taking turns in this process. Loading is not timed."""

import argparse
import json
import logging

from recam.core.options import LoadOptions
from recam.core.records import Question
from recam.experiments.bench.timing import Contender, LoadedContender, benchmark, with_clock
from recam.experiments.bench.workload import samples
from recam.inference.predict import in_this_process
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.models.runtime import Runtime, wants_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("systems", nargs="+", help="names, or folders from `recam train`")
    parser.add_argument("--rows", type=int, default=48, help="in each of two rounds")
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("recam").setLevel(logging.INFO)

    rows = [row for shard in list_shards([flags.input]) for row in read_shard(shard, None) if isinstance(row, Question)]
    practice, *rounds = samples(rows, 3, flags.rows)

    def contender(system: str) -> Contender:
        # The warm-up has enough rows to load the later stages and members too.
        return Contender(
            system,
            lambda: LoadedContender("", with_clock(in_this_process(LoadOptions([system])).answer), practice[:12]),
        )

    runtime = Runtime.choose(wants_gpu("auto"), "auto")
    result = benchmark(list(map(contender, flags.systems)), rounds, runtime, None)
    print(json.dumps({**runtime.describe(), **result}, indent=2))


if __name__ == "__main__":
    main()
