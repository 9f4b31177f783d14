"""Make a corpus whose passages bury what matters: each begins with the start of another row's passage.

python benchmarks/bury.py Task_1_dev.jsonl buried.jsonl
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, help="a ReCAM file")
    parser.add_argument("output", type=Path)
    parser.add_argument("--words", type=int, default=60, help="of the other passage, and of the row's own")
    flags = parser.parse_args()
    rows = list(map(json.loads, flags.input.read_text().splitlines()))
    with flags.output.open("w") as lines:
        for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
            words = [*other["article"].split()[: flags.words], *row["article"].split()[: flags.words]]
            print(json.dumps(row | {"article": " ".join(words)}), file=lines)


if __name__ == "__main__":
    main()
