"""This module decides which of a file's columns fill the fields of a row, and which are carried into the results."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import Literal, NamedTuple
from urllib.parse import unquote

from recam.core.formats import RowFormat

RowKind = Literal["questions", "passages", "passages and summaries"]

ALL_COLUMNS = "*"
OPTION_FIELD = re.compile(r"option_?(\d{1,9})")
_FIELDS: dict[RowKind, tuple[str, ...]] = {
    "questions": ("article", "question", "options", "label", "id", "subtask"),
    "passages": ("article", "id", "subtask"),
    "passages and summaries": ("article", "summary", "id", "subtask"),
}
_REQUIRED = ("article", "question", "options")
# A Parquet column has one type, so rows with many gaps need other columns than the rows of one gap beside them.
_OTHER_NAMES = {"passage": "article", "options_by_gap": "options", "labels_by_gap": "label"}
_NULL_IN_PATH = "__HIVE_DEFAULT_PARTITION__"
_REMEMBERED_NAMES, _SHOWN_NAMES = 1024, 20


class ColumnUse(NamedTuple):
    """A `ColumnUse` says which fields of a row a column fills, and under which name the results keep it, if any."""

    fields: tuple[str, ...]
    kept_as: str | None


@dataclasses.dataclass(frozen=True)
class Columns:
    """A `Columns` maps the names in a file to the fields of a row, by the usual names and by the flags in `format`."""

    format: RowFormat = dataclasses.field(default_factory=RowFormat)
    kind: RowKind = "questions"
    _uses: dict[str, ColumnUse | None] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def use(self, name: str) -> ColumnUse | None:
        """Return which fields of a row the input column `name` fills, and under which name the results keep it.

        Return None if recam ignores the column.
        """
        if name in self._uses:
            return self._uses[name]
        plain = plain_name(name)
        fields = self._fields_of(plain)
        kept_as = next((column for column in self.format.keep_columns if plain_name(column) == plain), None)
        is_usual = fields and fields == QUESTIONS._fields_of(plain)  # the results have it as that field
        if not kept_as and ALL_COLUMNS in self.format.keep_columns and not is_usual:
            kept_as = name.strip() or None
        use = ColumnUse(fields, kept_as) if fields or kept_as else None
        if len(self._uses) < _REMEMBERED_NAMES and len(name) < _REMEMBERED_NAMES:
            self._uses[name] = use
        return use

    @cached_property
    def parents(self) -> frozenset[str]:
        """Return the normalized names of the parents of the nested columns that --column or --keep-columns name.

        For `a.b.c`, those are `a` and `a.b`.
        """
        return frozenset(name[: dot.start()] for name in self._names_in_flags for dot in re.finditer(r"\.", name))

    def is_parent(self, name: str) -> bool:
        """Return whether --column or --keep-columns names a field that is nested in this input column."""
        return plain_name(name) in self.parents

    def is_named(self, name: str) -> bool:
        """Return whether --column or --keep-columns names this input column, or a field that is nested in it."""
        return plain_name(name) in self._names_in_flags or self.is_parent(name)

    def reads(self, name: str) -> bool:
        """Return whether recam needs the column that a file calls `name`, or anything nested in it."""
        return bool(self.use(name)) or self.is_parent(name)

    def missing(self, names: Iterable[str]) -> list[str]:
        """Return the required fields that none of the columns `names` fills."""
        found = {field for name in names if (use := self.use(name)) for field in use.fields}
        option_columns = max(len(self.format.column.get("options", ())), 2)
        if {f"option_{index}" for index in range(option_columns)} <= found:
            found.add("options")
        # `--column article=` gives a field no name, and so lets a file go without it.
        return [
            field for field in _REQUIRED if field in _FIELDS[self.kind] and field not in found and self.names_of(field)
        ]

    def names_of(self, field: str) -> tuple[str, ...]:
        """Return the names of the columns that may fill a field: those that --column gives, or else the usual ones."""
        usual = ("article", "passage") if field == "article" else (field,)
        return self.format.column.get(field, usual)

    def describe_missing(self, names: Collection[str]) -> str:
        """Return a clause that lists a file's columns, `names`, and the required fields that they leave unfilled."""
        wanted = []
        for missing in self.missing(names):
            if missing in self.format.column:
                wanted.append(f"{missing} ({', '.join(map(repr, self.format.column[missing]))})")
            else:
                wanted.append(missing)
        return f"it has the columns {listed(names)}, and none for {', '.join(wanted)}"

    def why_missing(self, names: Collection[str]) -> str:
        """Return a message that says which required fields the columns `names` lack, and which flags to pass."""
        missing = self.missing(names)
        flags = [
            "--column options=NAME[,NAME...]" if field == "options" else f"--column {field}=NAME" for field in missing
        ]
        message = f"{self.describe_missing(names)}. Pass {' '.join(flags)}"
        if self.kind == "questions" and "article" in missing:
            message += ", or leave that NAME out if there are no passages"
        return message

    @property
    def optional_in_flags(self) -> list[str]:
        """Return the columns that --column or --keep-columns name, except those for required fields."""
        optional = [field for field in _FIELDS[self.kind] if field not in _REQUIRED]
        mapped = [name for field in optional for name in self.format.column.get(field, ())]
        return [name for name in dict.fromkeys([*mapped, *self.format.keep_columns]) if name != ALL_COLUMNS]

    @cached_property
    def _names_in_flags(self) -> frozenset[str]:
        return frozenset(map(plain_name, chain(*self.format.column.values(), self.format.keep_columns)))

    def _fields_of(self, name: str) -> tuple[str, ...]:
        """Return the fields of a row, such as question or label, that the input column of this name fills.

        The name must be normalized already. A column that --column names fills only the fields that it is named for,
        and no other column fills those.
        """
        mapped = [
            field if len(names) == 1 else f"option_{index}"
            for field, names in self.format.column.items()
            for index, written in enumerate(names)
            if field in _FIELDS[self.kind] and plain_name(written) == name
        ]
        if mapped:
            return tuple(mapped)
        numbered = OPTION_FIELD.fullmatch(name)
        usual = "options" if numbered else _OTHER_NAMES.get(name, name)
        if usual not in _FIELDS[self.kind] or usual in self.format.column:
            return ()
        return (f"option_{int(numbered[1])}" if numbered else usual,)


QUESTIONS = Columns()


def plain_name(written: str) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens, so that names compare."""
    return "_".join(written.lower().replace("-", " ").split())


def listed(names: Collection[str]) -> str:
    """Return the first few names, quoted and joined for a message, with a count of the rest."""
    shown = [f"{name[:60]!r}" for name in list(names)[:_SHOWN_NAMES]]
    if len(names) > len(shown):
        return f"{', '.join(shown)} and {len(names) - len(shown):,} more"
    return ", ".join(shown)


@lru_cache(maxsize=64)
def path_columns(uri: str) -> dict[str, str | None]:
    """Return the columns and values that a path's folders give, as Hive and Spark write dt=2026-03-01/."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in uri.split("/")[:-1] if "=" in folder[1:])
    return {name: None if value == _NULL_IN_PATH else value for name, value in pairs}
