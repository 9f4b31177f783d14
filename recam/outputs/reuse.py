"""This module finds the stored answers of rows. Reusing them only saves time, and no verdict depends on it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from recam.core.formats import ANY_SUBTASK, ScoreSettings
from recam.core.records import Answer, Question, Rejection
from recam.outputs.parts import files_of, read_files
from recam.outputs.predictions import answer_of
from recam.outputs.row_keys import KEY, Keys, are_in, concat_keys, content_key, decode_keys
from recam.outputs.slices.columns import EMPTY_ROW, builtin_names
from recam.outputs.state import Entries
from recam.outputs.stored_rows import DamagedFile
from recam.storage.files import File

_PROVENANCE = ("run", "passage_excerpt")  # the columns that stay with an answer
_READ = ("subtask", "prediction", "probabilities", "decided_by", "truncated", "summary", "top_words", *_PROVENANCE)


class ReusableShards:
    """A `ReusableShards` is an index of a few keys of each stored shard, which finds files with known rows."""

    def __init__(self, data: str, entries: Entries) -> None:
        self._shard_ids: list[str] = []
        self._files: list[list[File]] = []
        samples = []
        for shard_id, entry in entries.items():
            if versions := [version for version in entry.versions if version.reusable]:
                self._shard_ids.append(shard_id)
                self._files.append([file for version in versions for file in files_of(data, version)])
                samples.append(decode_keys(*(version.sample for version in versions)))
        # Each key has only one holder, or a row that recurs each day would have every day's files opened.
        self._keys, first = np.unique(concat_keys(samples), return_index=True)
        self._holders = np.repeat(np.arange(len(samples)), list(map(len, samples)))[first]

    def has_others_than(self, shard_id: str) -> bool:
        return any(other_id != shard_id for other_id in self._shard_ids)

    def holding(self, keys: Keys, apart_from: str) -> list[File]:
        """Return the result files of the stored shards that seem to have some of the rows with the hashes `keys`.

        It goes by a small sample of each shard's hashes. The shard `apart_from` is left out.
        """
        places = np.searchsorted(self._keys, keys[are_in(keys, self._keys)])
        holders = (holder for holder in np.unique(self._holders[places]) if self._shard_ids[holder] != apart_from)
        return [file for holder in holders for file in self._files[holder]]


class EarlierAnswers:
    """An `EarlierAnswers` looks up the answers and rejections in some files of results by the rows' keys."""

    def __init__(self, stored: Sequence[File], wanted: Keys | None = None) -> None:
        """Load the answers and rejections in the result files `stored`, indexed by the hashes of their rows.

        If the sorted hashes `wanted` are given, only the answers of those rows are kept.
        """
        tables, keys = [], []
        self._rejections: dict[int, str] = {}
        with suppress(DamagedFile):  # its rows are scored again
            for rows in read_files(stored, _READ):
                table, table_keys = rows.table.select(builtin_names(rows.table.schema)), rows.keys[rows.places]
                is_wanted = np.full(len(table), True) if wanted is None else are_in(table_keys, wanted)
                tables.append(table.filter(pa.array(is_wanted, pa.bool_())))
                keys.append(table_keys[is_wanted])
                rejected = np.delete(rows.keys, rows.places).tolist()
                reasons = (rejection.reason for rejection in rows.footer.rejections)
                self._rejections.update(zip(rejected, reasons, strict=True))
        self._keys, self._rows = np.unique(concat_keys(keys), return_index=True)
        self._table = pa.concat_tables(tables).combine_chunks() if tables else None

    def find(
        self, questions: Sequence[Question], settings: ScoreSettings, retry_rejected: bool
    ) -> Iterable[tuple[Question, Answer | Rejection, dict[str, Any]]]:
        """Yield each question for which an earlier answer or rejection can be reused, together with that outcome.

        The third value has the stored columns that stay with an answer, such as the run that gave it.
        """
        if self._table is None:
            return
        # With a system for each subtask, a row may have been rejected for its subtask alone.
        keeps_rejections = not retry_rejected and settings.systems.keys() == {ANY_SUBTASK}
        keys = np.array(list(map(content_key, questions)), KEY)
        is_known = are_in(keys, self._keys)
        rows = iter(self._table.take(self._rows[np.searchsorted(self._keys, keys[is_known])]).to_pylist())
        for question, key, has_answer in zip(questions, keys.tolist(), is_known, strict=True):
            if has_answer:
                row = EMPTY_ROW | next(rows)
                if _same_system(settings, row["subtask"], question.subtask):
                    yield question, answer_of(row), {name: row[name] for name in _PROVENANCE}
            elif keeps_rejections and key in self._rejections:
                yield question, question.rejected(self._rejections[key]), {}


def _same_system(settings: ScoreSettings, subtask: str, other_subtask: str) -> bool:
    return subtask == other_subtask or settings.system_for(subtask) == settings.system_for(other_subtask)
