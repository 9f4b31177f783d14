"""This module looks up the labels of a separate file by row. They wait in a temporary database, to save memory."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.core.records import UNSPECIFIED
from recam.inputs.labels import Label, Match, each_label

_ANY_SUBTASK = ""  # the scope of a label that gives an id and no subtask

# `scope` and `key` are stored as JSON, which can spell any text. SQLite refuses half of a surrogate pair.
_CREATE_TABLE = """
    CREATE TABLE labels (
        scope,            -- the row's subtask, or its source file
        key,              -- the row's id or number within that scope
        gap_number,       -- 0 in a row with one gap
        option,           -- the label itself, or NULL where the file leaves it blank
        is_of_whole_row,  -- whether its line claims to hold all the labels of the row
        times_taken DEFAULT 0,
        PRIMARY KEY (scope, key, gap_number)
    ) WITHOUT ROWID
"""
# The update changes nothing. It is there so that RETURNING also gives the option of a label that was added before.
_INSERT_LABEL = """
    INSERT INTO labels (scope, key, gap_number, option, is_of_whole_row)
    VALUES (:scope, :key, :gap_number, :option, :is_of_whole_row)
    ON CONFLICT DO UPDATE SET option = option
    RETURNING option
"""
_OF_ROW = "scope IN (:scope, :any_subtask) AND key = :key"
_TAKE_LABEL = f"""
    UPDATE labels SET times_taken = times_taken + 1
    WHERE {_OF_ROW} AND gap_number = :gap_number
    RETURNING option, times_taken
"""
_LABELS_OF_ROW = f"SELECT option, is_of_whole_row FROM labels WHERE {_OF_ROW}"
_TAKE_WHOLE_ROW = f"UPDATE labels SET times_taken = 1 WHERE {_OF_ROW}"
_COUNT_UNUSED = """
    SELECT coalesce(sum(CASE WHEN unused = total THEN 1 ELSE unused END), 0)
    FROM (SELECT count(*) AS total, count(*) FILTER (WHERE times_taken = 0) AS unused FROM labels GROUP BY scope, key)
"""


class LabelIndex:
    """A `LabelIndex` holds labels by row and gap, and remembers which of them a run's rows have taken.

    A row is named by a scope and a key, whose meaning depends on `match`:

        match   scope         key
        NUMBER  subtask       the row's number within the subtask
        LINE    subtask       the same number, counted from the order of the lines
        ID      subtask       the row's id. A label without a subtask fits that id in any subtask.
        PLACE   source file   the row's number within the file

    First `add` every label. Then call `take` for each scored gap, and `skip_rejected` for each rejection. Labels
    that are left over then, as `count_unused` tells, show that the file was made for other rows.
    """

    def __init__(self, database: sqlite3.Connection, match: Match) -> None:
        self.match = match
        self._database = database
        self._labelled_scopes: set[str] = set()
        database.execute(_CREATE_TABLE)

    def add(self, label: Label, scope: str) -> None:
        """Add a label to the index under `scope`, which is its row's subtask or source file.

        A label may be repeated, but a different one for the same gap raises UsageError. So does a label that names its
        row in another way than the earlier ones.
        """
        if label.match is not self.match:
            raise UsageError(
                f"{label.where} names a row by {label.match.value}, and the lines before by {self.match.value}."
            )
        values = {"gap_number": label.gap_number, "option": label.option, "is_of_whole_row": label.is_of_whole_row}
        [(first_option,)] = self._database.execute(_INSERT_LABEL, _row_parameters(scope, label.key) | values)
        if first_option != label.option:
            raise UsageError(f"{label.where} gives row {label.key} a second label.")
        self._labelled_scopes.add(scope)

    def take(self, scope: str, key: int | str, gap_number: int | None) -> int | str | None:
        """Look up the label for one gap of a row in the index, mark it as used, and return it.

        Return None if the gap may go without a label. Raise UsageError if it may not, or if the row's id is ambiguous.
        """
        parameters = _row_parameters(scope, key) | {"gap_number": gap_number or 0}
        labels = self._database.execute(_TAKE_LABEL, parameters).fetchall()
        if not labels:
            self._require_label_optional(scope, key)
            return None
        option, times_taken = labels[0]
        if len(labels) > 1 or times_taken > 1:  # two labels fit this row, or this label fits two rows
            raise UsageError(
                f"The id '{key}' is not one row's alone. Give the labels a subtask, or a source and a row."
            )
        return option

    def skip_rejected(self, scope: str, key: int, gap_number: int | None) -> None:
        """Mark the label of a rejected gap as used, so that it does not count as left over in the index.

        If `gap_number` is None, the whole row was rejected, and all its labels are marked.
        """
        if gap_number is not None:
            self.take(scope, key, gap_number)
            return
        labels_taken = self._database.execute(_TAKE_WHOLE_ROW, _row_parameters(scope, key)).rowcount
        if labels_taken == 0:
            self._require_label_optional(scope, key)

    def has_labels(self) -> bool:
        """Return whether any stored label is not blank."""
        return self._database.execute("SELECT 1 FROM labels WHERE option IS NOT NULL").fetchone() is not None

    def count_unused(self) -> int:
        """Return how many labels in the index no row has used. A row with only unused labels counts as one."""
        return self._database.execute(_COUNT_UNUSED).fetchone()[0]

    def name_first_unused(self) -> str:
        """Return the words that name the row of the first unused label in a message, such as "id 7 of subtask 1"."""
        stored = self._database.execute("SELECT scope, key FROM labels WHERE times_taken = 0").fetchone()
        scope, key = map(json.loads, stored)
        row = f"id {key}" if self.match is Match.ID else f"row {key}"
        if scope == _ANY_SUBTASK:
            return row
        if self.match is Match.PLACE:
            return f"{row} of {scope}"
        return f"{row} of subtask {scope}"

    def _require_label_optional(self, scope: str, key: int | str) -> None:
        """Raise UsageError if a row's missing label shows that the file of labels is out of step with the rows.

        That is so if the row has fewer labels than gaps, or if labels go by the order of the lines and the row has no
        line.
        """
        labels_of_row = self._database.execute(_LABELS_OF_ROW, _row_parameters(scope, key)).fetchall()
        if any(is_of_whole_row and option is not None for option, is_of_whole_row in labels_of_row):
            raise UsageError(
                f"Row {key} has more gaps than its {len(labels_of_row)} labels. Give a list with one for each gap."
            )
        if not labels_of_row and self.match is Match.LINE and scope in self._labelled_scopes:
            raise UsageError(f"The labels go by their order, and have no line for row {key}. Give each row one.")


def _row_parameters(scope: str, key: int | str) -> dict[str, object]:
    """Return the SQL parameters that select one row's labels in the index, by its subtask or file and its key."""
    return {"scope": json.dumps(scope), "key": json.dumps(key), "any_subtask": json.dumps(_ANY_SUBTASK)}


@contextmanager
def indexed_labels(location: str, run_subtasks: set[str], form: RowFormat) -> Iterator[LabelIndex]:
    """Read the labels at `location` into a temporary SQLite index, and yield that for the length of the block.

    Labels for a subtask that the run lacks are left out. Raise UsageError if none remains.
    """
    index: LabelIndex | None = None
    # A run without subtasks takes the labels of any one subtask. Those of two could not be told apart.
    subtasks_taken_as_unspecified: set[str | None] = set()
    with closing(sqlite3.connect("")) as database:  # the empty name gives a temporary file
        for label in each_label(location, form):
            scope = _scope_in_run(label, run_subtasks)
            if scope is None:
                continue
            if scope == UNSPECIFIED:
                subtasks_taken_as_unspecified.add(label.scope)
                if len(subtasks_taken_as_unspecified) > 1:
                    raise UsageError(
                        f"{location} is for several subtasks, and the run names none. Score with --subtask."
                    )
            if index is None:  # the first label decides how rows are matched
                index = LabelIndex(database, label.match)
            index.add(label, scope)
        if index is None or not index.has_labels():
            raise UsageError(f"{location} has no label for the run's subtasks: {', '.join(sorted(run_subtasks)[:5])}.")
        yield index


def _scope_in_run(label: Label, run_subtasks: set[str]) -> str | None:
    """Return the subtask or source file under which to index a label, so that a run's rows will find it.

    Return None if the label is for a subtask that the run lacks.
    """
    if label.match is Match.PLACE:
        return label.scope  # a source file

    subtask = label.scope
    if subtask is not None:
        if subtask in run_subtasks:
            return subtask
        if run_subtasks == {UNSPECIFIED}:
            return UNSPECIFIED
        return None

    # The label names no subtask. An id may do without one, but each subtask numbers its rows from 0.
    if label.match is Match.ID:
        return _ANY_SUBTASK
    if len(run_subtasks) != 1:
        raise UsageError(f"{label.where} does not say its subtask. Name the file subtask1.csv, or add that column.")
    [only_subtask] = run_subtasks
    return only_subtask
