"""Facts are the few fields of each row that matching and counting need, held in a NumPy record array."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recam.core.digests import key_of
from recam.core.metrics import Counts
from recam.core.rouge import ROUGE_TYPES
from recam.core.text import UNKNOWN_LETTER
from recam.outputs.row_keys import KEY
from recam.outputs.slices.columns import builtin_names

# A row's status is NEW, PASSED, HELD_IN followed by a hold's id, or PUBLISHED_BY followed by a run's id.
NEW, PASSED = "new", "passed"
HELD_IN, PUBLISHED_BY = "hold:", "run:"

Facts = NDArray[np.void]  # one record of FACTS for each input row or gap, scored or rejected, in order
FACTS = np.dtype(
    [
        ("number", np.int64),
        ("gap_number", np.int16),  # -1 for none
        ("key", KEY),
        ("identity", KEY),  # a hash of its key, label and subtask together
        ("status", object),
        ("subtask", object),
        ("label", np.int8),  # -1 for none
        ("prediction", np.int8),  # -1 for none
        ("confidence", np.float32),
        ("rouge", np.float32, len(ROUGE_TYPES)),
        *((name, np.bool_) for name in ("scored", "seen", "truncated", "without_passage", "garbled", "has_reference")),
    ]
)
FACT_COLUMNS = (
    "subtask",
    "label",
    "prediction",
    "probabilities",
    "truncated",
    "passage_words",
    "summary",
    "rouge_scores",
)


def fill_facts(facts: Facts, places: NDArray[np.int64], table: pa.Table) -> None:
    """Fill an array of per-row records in place, from a table of predictions whose rows belong at `places`.

    The other records are those of rejected rows. Every record also gets an identity, a hash of its content, label and
    subtask, so all must have their content keys already.
    """
    columns = builtin_names(table.schema)
    facts["status"] = PASSED
    facts["label"] = facts["prediction"] = -1
    facts["scored"][places] = True
    facts["subtask"][places] = _mapped(table["subtask"], lambda subtask: subtask)
    facts["status"][places] = _mapped(table["published_by"], lambda run: PASSED if run is None else PUBLISHED_BY + run)
    facts["truncated"][places] = table["truncated"].fill_null(False).to_numpy()
    facts["without_passage"][places] = table["passage_words"].to_numpy() == 0
    facts["garbled"][places] = pc.match_substring(table["summary"], UNKNOWN_LETTER).fill_null(False).to_numpy()
    if "rouge_scores" in columns:
        judged = places[table["rouge_scores"].is_valid().to_numpy()]
        facts["has_reference"][judged] = True
        facts["rouge"][judged] = pc.list_flatten(table["rouge_scores"]).to_numpy().reshape(-1, len(ROUGE_TYPES))
    if "prediction" in columns and len(table):
        chosen = table["prediction"].fill_null(-1).to_numpy()
        probabilities = table["probabilities"].combine_chunks()
        answered, starts = chosen >= 0, probabilities.offsets.to_numpy()[:-1]
        facts["confidence"][places[answered]] = probabilities.values.to_numpy()[(starts + chosen)[answered]]
        facts["prediction"][places], facts["label"][places] = chosen, table["label"].fill_null(-1).to_numpy()
    label_hashes = map(_label_hash, facts["label"].tolist(), facts["subtask"].tolist())
    facts["identity"] = facts["key"] ^ np.fromiter(label_hashes, KEY, len(facts))


def is_held(facts: Facts) -> NDArray[np.bool_]:
    return np.fromiter((status.startswith(HELD_IN) for status in facts["status"].tolist()), np.bool_, len(facts))


def count(facts: Facts) -> Counts:
    rows = facts[facts["scored"]]
    counts = Counts(rejected=len(facts) - len(rows))
    counts.truncated, counts.without_passage = int(rows["truncated"].sum()), int(rows["without_passage"].sum())
    columns = (rows[name].tolist() for name in ("subtask", "label", "prediction", "confidence", "seen"))
    for subtask, label, prediction, confidence, seen in zip(*columns, strict=True):
        counts.record(subtask, None if label < 0 else label, None if prediction < 0 else prediction, confidence, seen)
    counts.garbled, counts.further_gaps = int(rows["garbled"].sum()), int((facts["gap_number"] > 0).sum())
    if references := int(rows["has_reference"].sum()):
        counts.references = references
        counts.rouge = dict(zip(ROUGE_TYPES, rows["rouge"].sum(0, float).tolist(), strict=True))
    gaps = rows[(rows["gap_number"] >= 0) & (rows["label"] >= 0) & ~rows["seen"]]
    if len(gaps):
        for row_gaps in np.split(gaps, np.flatnonzero(np.diff(gaps["number"])) + 1):
            correct = int((row_gaps["label"] == row_gaps["prediction"]).sum())
            counts.record_gaps(row_gaps["subtask"][0], len(row_gaps), correct)
    return counts


@lru_cache(maxsize=1024)
def _label_hash(label: int, subtask: object) -> int:
    return key_of(label, repr(subtask))


def _mapped(column: pa.ChunkedArray, convert: Callable[[Any], Any]) -> NDArray[np.object_]:
    """Map a column to an array of objects. Each distinct value is converted once, so equal values share an object."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.array(list(map(convert, encoded.dictionary.to_pylist())), object)[encoded.indices.to_numpy()]
