"""Dividing labelled rows into those to train on, those to choose a checkpoint on, and those to report on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from recam.errors import UsageError
from recam.records import Question
from recam.settings import Recipe

MAX_HELD_OUT = 1000  # enough to choose between checkpoints; more would only cost time


@dataclass(frozen=True)
class Splits:
    train: list[Question]
    held_out: list[Question]
    dev: list[Question]


def without_dev_rows(rows: Sequence[Question], dev: Sequence[Question]) -> list[Question]:
    """The rows that share neither their question nor their passage with a row of `dev`."""
    questions = {_plain(row.text) for row in dev}
    passages = {_plain(row.passage) for row in dev} - {""}
    return [row for row in rows if _plain(row.text) not in questions and _plain(row.passage) not in passages]


def split(rows: Sequence[Question], dev: Sequence[Question], recipe: Recipe) -> Splits:
    """Rows about one passage stay together, or the held-out ones would flatter the model."""
    by_passage = defaultdict(list)
    for row in rows:
        by_passage[_plain(row.passage or row.text)].append(row)
    groups = list(by_passage.values())
    Random(recipe.seed).shuffle(groups)
    held_out: list[Question] = []
    while len(held_out) < min(math.ceil(recipe.holdout * len(rows)), MAX_HELD_OUT):
        held_out += groups.pop()
    if not groups:
        raise UsageError(
            f"Of {len(rows)} training rows, none is left after holding some out. Add rows, or pass --holdout 0."
        )
    reported = [row for row in dev if row.label is not None]
    if recipe.dev_rows is not None and recipe.dev_rows < len(reported):
        reported = Random(recipe.seed).sample(reported, recipe.dev_rows)
    return Splits([row for group in groups for row in group], held_out, reported)


def _plain(text: str) -> str:
    return "".join(text.casefold().split())
