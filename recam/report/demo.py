"""What the demo did, step by step."""

from typing import Any

from recam.report.scores import print_metrics, print_report
from recam.report.training import print_system


def print_demo(demo: dict[str, Any]) -> None:
    print("1. Training, on each passage's summary\n")
    print_system(demo["training"])
    print("\n2. The first night scores one shard\n")
    print_metrics(demo["first_night"])
    print("\n3. The second night finds one more shard, and scores only that\n")
    print_metrics(demo["metrics"])
    print("\nThe sample is small, easy, model-written and model-labelled, so this accuracy is no benchmark.")
    print_report(demo)
