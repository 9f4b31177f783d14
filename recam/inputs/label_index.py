"""Labels in a temporary database, so that any number of them can be looked up in little memory."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.core.records import UNSPECIFIED
from recam.inputs.labels import Label, Match, each_label

# Keys are stored as JSON, which can spell any text.
_ANY = ""  # the scope of an id whose subtask is not given


class LabelIndex:
    def __init__(self, database: sqlite3.Connection, match: Match) -> None:
        self._database, self.match = database, match
        self._scopes: set[str] = set()
        database.execute(
            "CREATE TABLE labels (scope, key, gap, option, whole, used, PRIMARY KEY (scope, key, gap)) WITHOUT ROWID"
        )

    def add(self, label: Label, scope: str) -> None:
        if label.match is not self.match:
            raise UsageError(
                f"{label.where} names a row by {label.match.value}, and the lines before by {self.match.value}."
            )
        [(stored,)] = self._database.execute(
            "INSERT INTO labels VALUES (?, ?, ?, ?, ?, 0) ON CONFLICT DO UPDATE SET used = 0 RETURNING option",
            (json.dumps(scope), json.dumps(label.key), label.gap_number, label.option, label.is_of_whole_row),
        )
        self._scopes.add(scope)
        if stored != label.option:
            raise UsageError(f"{label.where} gives row {label.key} a second label.")

    def take(self, scope: str, key: int | str, gap_number: int | None) -> int | str | None:
        query = "UPDATE labels SET used = used + 1 WHERE scope IN (?, ?) AND key = ? AND gap = ? RETURNING option, used"
        row = json.dumps(scope), json.dumps(_ANY), json.dumps(key)
        found = self._database.execute(query, (*row, gap_number or 0)).fetchall()
        if len(found) > 1 or (found and found[0][1] > 1):
            raise UsageError(
                f"The id '{key}' is not one row's alone. Give the labels a subtask, or a source and a row."
            )
        if found:
            return found[0][0]
        query = "SELECT whole AND option IS NOT NULL FROM labels WHERE scope IN (?, ?) AND key = ?"
        others = self._database.execute(query, row).fetchall()
        if any(is_whole for (is_whole,) in others):
            raise UsageError(
                f"Row {key} has more gaps than its {len(others)} labels. Give a list with one for each gap."
            )
        if not others and self.match is Match.LINE and scope in self._scopes:
            raise UsageError(f"The labels go by their order, and have no line for row {key}. Give each row one.")
        return None

    def pass_over(self, scope: str, key: int, gap_number: int | None) -> None:
        """Use up the label of a rejected gap, or all those of a rejected row."""
        query = "UPDATE labels SET used = 1 WHERE scope = ? AND key = ?"
        if gap_number is not None or not self._database.execute(query, (json.dumps(scope), json.dumps(key))).rowcount:
            self.take(scope, key, gap_number)

    def has_labels(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM labels WHERE option IS NOT NULL").fetchone())

    def unused(self) -> int:
        """Return the number of labels that were never taken. Those of a row of which none was taken count as one."""
        by_row = "SELECT iif(max(used), sum(NOT used), 1) AS spare FROM labels GROUP BY scope, key"
        query = f"SELECT coalesce(sum(spare), 0) FROM ({by_row})"
        return self._database.execute(query).fetchone()[0]

    def first_unused(self) -> str:
        scope, key = map(json.loads, self._database.execute("SELECT scope, key FROM labels WHERE NOT used").fetchone())
        owner = scope if self.match is Match.PLACE else f"subtask {scope}"
        return f"{'id' if self.match is Match.ID else 'row'} {key}" + f" of {owner}" * bool(scope)


@contextmanager
def indexed_labels(location: str, subtasks: set[str], form: RowFormat) -> Iterator[LabelIndex]:
    """For a run with these subtasks. Labels that name another are passed over."""
    index: LabelIndex | None = None
    named: set[str | None] = set()
    with closing(sqlite3.connect("")) as database:
        for label in each_label(location, form):
            if (scope := _scope(label, subtasks)) is not None:
                if scope == UNSPECIFIED and len(named := named | {label.scope}) > 1:
                    raise UsageError(
                        f"{location} is for several subtasks, and the run names none. Score with --subtask."
                    )
                index = index or LabelIndex(database, label.match)
                index.add(label, scope)
        if not index or not index.has_labels():
            raise UsageError(f"{location} has no label for the run's subtasks: {', '.join(sorted(subtasks)[:5])}.")
        yield index


def _scope(label: Label, subtasks: set[str]) -> str | None:
    if label.match is Match.PLACE or label.scope in subtasks:
        return label.scope
    if label.scope is not None:
        return UNSPECIFIED if subtasks == {UNSPECIFIED} else None
    if label.match is Match.ID:
        return _ANY
    if len(subtasks) != 1:
        raise UsageError(f"{label.where} does not say its subtask. Name the file subtask1.csv, or add that column.")
    return next(iter(subtasks))
