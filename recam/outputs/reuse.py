"""Finding the answers that rows already have. That only saves time, and no verdict depends on it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from recam.core.formats import ANY_SUBTASK, ScoreSettings
from recam.core.records import Answer, Question, Rejection
from recam.outputs.parts import files_of, read_groups
from recam.outputs.predictions import DamagedFile, answer_of
from recam.outputs.row_keys import KEY, Keys, are_in, content_key, decode_keys
from recam.outputs.slices.columns import EMPTY_ROW, own_names
from recam.outputs.state import Entries
from recam.storage.files import File

_ORIGIN = ("run", "passage_excerpt")  # the columns that stay with an answer
_READ = ("subtask", "prediction", "probabilities", "decided_by", "truncated", "summary", "top_words", *_ORIGIN)


class ReusableShards:
    """Tells from a few keys of each stored shard which files may have the answers to some rows."""

    def __init__(self, data: str, entries: Entries) -> None:
        reusable = {name: [one for one in entry.versions if one.reusable] for name, entry in entries.items()}
        self._shard_ids = [name for name, versions in reusable.items() if versions]
        samples = [decode_keys(*(version.sample for version in reusable[name])) for name in self._shard_ids]
        self._files = [[file for one in reusable[name] for file in files_of(data, one)] for name in self._shard_ids]
        # One holder for each key, or a row that recurs each day would have every day's files opened.
        self._keys, first = np.unique(np.concatenate([np.empty(0, KEY), *samples]), return_index=True)
        self._holders = np.repeat(np.arange(len(samples)), list(map(len, samples)))[first]

    def has_others_than(self, shard_id: str) -> bool:
        return any(name != shard_id for name in self._shard_ids)

    def holding(self, keys: Keys, apart_from: str) -> list[File]:
        places = np.searchsorted(self._keys, keys[are_in(keys, self._keys)])
        holders = (holder for holder in np.unique(self._holders[places]) if self._shard_ids[holder] != apart_from)
        return [file for holder in holders for file in self._files[holder]]


class EarlierAnswers:
    """The outcomes that some files hold. With `wanted`, which is sorted, only those of the rows with these keys."""

    def __init__(self, stored: Sequence[File], wanted: Keys | None = None) -> None:
        tables, keys = [], [np.empty(0, KEY)]
        self._rejections: dict[int, str] = {}
        with suppress(DamagedFile):  # its rows are scored again
            for rows in (rows for group in read_groups(stored, _READ) for rows in group):
                table, table_keys = rows.table.select(own_names(rows.table.schema)), rows.keys[rows.places]
                is_wanted = np.full(len(table), True) if wanted is None else are_in(table_keys, wanted)
                tables.append(table.filter(pa.array(is_wanted, pa.bool_())))
                keys.append(table_keys[is_wanted])
                rejected = np.delete(rows.keys, rows.places).tolist()
                self._rejections.update(zip(rejected, (one.reason for one in rows.footer.rejections), strict=True))
        self._keys, self._rows = np.unique(np.concatenate(keys), return_index=True)
        self._table = pa.concat_tables(tables).combine_chunks() if tables else None

    def find(
        self, questions: Sequence[Question], settings: ScoreSettings, retry_rejected: bool
    ) -> Iterable[tuple[Question, Answer | Rejection, dict[str, Any]]]:
        """Yield those of `questions` that have an outcome, with it and with the columns that stay with it."""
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
                    yield question, answer_of(row), {name: row[name] for name in _ORIGIN}
            elif keeps_rejections and key in self._rejections:
                yield question, question.rejected(self._rejections[key]), {}


def _same_system(settings: ScoreSettings, first: str, second: str) -> bool:
    return first == second or settings.system_for(first) == settings.system_for(second)
