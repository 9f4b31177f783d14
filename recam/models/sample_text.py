"""Provide ordinary text from the bundled sample, on which a model is tried out as it loads."""

import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import accumulate
from typing import Any

import numpy as np

from recam.core.records import GAP
from recam.models.tokenize.tokens import PlainTokenizer


def sample_rows() -> list[dict[str, Any]]:
    """Return the training rows of the bundled sample."""
    return list(map(json.loads, files("recam").joinpath("sample", "train.jsonl").read_text("utf-8").splitlines()))


def sample_sequences(tokenizer: PlainTokenizer, lengths: Sequence[int], masked: bool = False) -> list[np.ndarray]:
    """Return one token sequence of each length, cut from the bundled sample so that they share no text.

    If `masked`, the questions in the text have the mask token in their gaps, and otherwise their right words.
    """
    pieces: list[np.ndarray] = []
    for row in sample_rows():
        before, _, after = row["question"].partition(GAP)
        word = row[f"option_{row['label']}"]
        head, gap, tail = tokenizer.ids([f" {before}".rstrip(), f" {word}", f"{after} {row['article']}"])
        pieces += [head, np.array([tokenizer.mask_id]) if masked else gap, tail]
    rooms = [max(1, length - tokenizer.overhead) for length in lengths]
    text = np.resize(np.concatenate(pieces), sum(rooms))
    parts = np.split(text, list(accumulate(rooms))[:-1])
    return [np.array([*tokenizer.opening, *part, *tokenizer.closing]) for part in parts]
