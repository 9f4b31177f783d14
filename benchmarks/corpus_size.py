"""Measure how time and memory grow with the corpus, and what an unchanged rerun costs.

The model is tiny, so that the figures are those of the engine.

python benchmarks/corpus_size.py 100000x1 1000000x1 20000x200 200000x2000 --output runs/corpus-size
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
import pyarrow.parquet as pq
import transformers

WORDS = [f"{first}{vowel}{last}" for first in "bdfgklmnprst" for vowel in "aeiou" for last in "lnrs"]


def write_model(folder: Path) -> None:
    """Save a tiny random BERT, whose vocabulary is WORDS, to `folder`."""
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.set_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(vocabulary), **shape)).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)


def write_corpus(folder: Path, rows: int, shards: int) -> None:
    """Write random labelled questions to a new folder, spread evenly over `shards` files of JSON Lines."""
    random = Random(0)
    folder.mkdir()
    for number in range(shards):
        with (folder / f"{number:05}.jsonl").open("w") as shard:
            for _ in range(number, rows, shards):
                row = {
                    "article": " ".join(random.choices(WORDS, k=20)),
                    "question": " ".join([*random.choices(WORDS, k=4), "@placeholder"]),
                    "options": random.sample(WORDS, 2),
                    "label": random.randrange(2),
                }
                print(json.dumps(row), file=shard)


def measure(command: list[str]) -> dict[str, float]:
    """Run a command, and return its seconds and the peak resident memory of its driver and of its largest worker."""
    peaks = {"driver": 0, "worker": 0}
    started = time.perf_counter()
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while True:
        with suppress(psutil.TimeoutExpired):
            if code := driver.wait(0.2):
                sys.exit(code)
            break
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error, OSError, IndexError):
                if process is driver or process.name().startswith("ray::"):
                    role = "driver" if process is driver else "worker"
                    kibibytes = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    peaks[role] = max(peaks[role], int(kibibytes) // 1024)
    return {"seconds": round(time.perf_counter() - started, 1), **{f"{role}_mib": peaks[role] for role in peaks}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", metavar="ROWSxSHARDS")
    parser.add_argument("--output", required=True, type=Path, help="a new folder")
    parser.add_argument("--workers", default="2")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True)
    write_model(model := arguments.output / "model")
    for size in arguments.sizes:
        rows, shards = map(int, size.split("x"))
        corpus, results = arguments.output / f"{size}-in", arguments.output / f"{size}-out"
        write_corpus(corpus, rows, shards)
        command = [sys.executable, "-m", "recam", "score", str(corpus), "--output", str(results)]
        command += ["--model", str(model), "--workers", arguments.workers]
        first, rerun = measure(command), measure(command)
        stored = pq.read_table(results / "predictions", columns=["source", "row"])
        if not len(stored) == len(stored.group_by(["source", "row"]).aggregate([])) == rows:
            sys.exit(f"{results} does not hold each row once.")
        figures = {"rerun_seconds": rerun["seconds"], "rerun_share": round(rerun["seconds"] / first["seconds"], 4)}
        print(json.dumps({"rows": rows, "shards": shards, **first, **figures}), flush=True)


if __name__ == "__main__":
    main()
