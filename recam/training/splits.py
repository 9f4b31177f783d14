"""Divide labelled rows into those to train on, those to choose a checkpoint on, and those to report on."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from random import Random

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.records import Question, group_by
from recam.core.text_keys import keys_of, plain_text

MAX_HELD_OUT = 1000  # enough to choose between checkpoints; more would only cost time


@dataclass(frozen=True)
class Splits:
    """`Splits` hold the rows to train on, the held-out rows that choose a checkpoint, and the dev rows to report on."""

    train: Collection[Question]  # on a worker they are not in memory
    held_out: list[Question]
    dev: list[Question]


def without_dev_rows(rows: Sequence[Question], dev: Sequence[Question]) -> list[Question]:
    """Return the rows that share neither their question nor their passage with a row of `dev`."""
    return without(rows, keys_of(dev))


def without(rows: Sequence[Question], keys: set[str]) -> list[Question]:
    """Return the rows for which the hash of neither the question nor the passage is among `keys`."""
    return [row for row in rows if keys.isdisjoint(keys_of([row]))]


def split(rows: Sequence[Question], dev: Sequence[Question], recipe: Recipe) -> Splits:
    """Divide labelled rows at random into training and held-out rows, and return them with the dev rows to report on.

    The training `recipe` gives the share to hold out. Rows about one passage stay together, or the held-out ones would
    flatter the model.
    """
    groups = list(group_by(rows, lambda row: plain_text(row.passage or row.text)).values())
    Random(recipe.seed).shuffle(groups)
    held_out: list[Question] = []
    while len(held_out) < min(math.ceil(recipe.holdout * len(rows)), MAX_HELD_OUT):
        held_out += groups.pop()
    if not groups:
        raise UsageError(
            f"Of {len(rows)} training rows, none is left after holding some out. Add rows, or pass --holdout 0."
        )
    return Splits([row for group in groups for row in group], held_out, reported_rows(dev, recipe))


def without_seen_rows(splits: Splits, seen: set[str]) -> Splits:
    """Return splits whose held-out and dev rows leave out those that the starting model was trained on.

    Such rows would flatter the model. The held-out ones among them are trained on instead.
    """
    held_out = without(splits.held_out, seen)
    still_held_out = set(held_out)
    return Splits(
        [*splits.train, *(row for row in splits.held_out if row not in still_held_out)],
        held_out,
        without(splits.dev, seen),
    )


def reported_rows(dev: Sequence[Question], recipe: Recipe) -> list[Question]:
    """Return the labelled dev rows, or a seeded sample of them if the recipe limits their number."""
    labelled = [row for row in dev if row.label is not None]
    if recipe.dev_rows is not None and recipe.dev_rows < len(labelled):
        return Random(recipe.seed).sample(labelled, recipe.dev_rows)
    return labelled
