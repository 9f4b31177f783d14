"""Which of a file's columns stand for the fields of a row, and which are carried along."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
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
    fields: tuple[str, ...]
    kept_as: str | None


@dataclass(frozen=True)
class Columns:
    format: RowFormat = field(default_factory=RowFormat)
    kind: RowKind = "questions"
    _uses: dict[str, ColumnUse | None] = field(default_factory=dict, compare=False, repr=False)

    def use(self, name: str) -> ColumnUse | None:
        """What becomes of the column that a file calls `name`, if anything."""
        if name in self._uses:
            return self._uses[name]
        fields = self._fields(plain_name(name))
        kept = next((own for own in self.format.keep_columns if plain_name(own) == plain_name(name)), None)
        is_usual = fields and fields == QUESTIONS._fields(plain_name(name))  # the results have it as that field
        if not kept and ALL_COLUMNS in self.format.keep_columns and not is_usual:
            kept = name.strip() or None
        use = ColumnUse(fields, kept) if fields or kept else None
        if len(self._uses) < _REMEMBERED_NAMES and len(name) < _REMEMBERED_NAMES:
            self._uses[name] = use
        return use

    @cached_property
    def parents(self) -> frozenset[str]:
        """The plain names of all that the flags reach into: `a` and `a.b`, for the column `a.b.c`."""
        return frozenset(name[:place] for name in self._in_flags for place, sign in enumerate(name) if sign == ".")

    def is_parent(self, name: str) -> bool:
        return plain_name(name) in self.parents

    def is_named(self, name: str) -> bool:
        """True if a flag names this column, or one that is nested in it."""
        return plain_name(name) in self._in_flags or self.is_parent(name)

    def reads(self, name: str) -> bool:
        """True if the column that a file calls `name` is needed, or anything nested in it."""
        return bool(self.use(name)) or self.is_parent(name)

    def missing(self, names: Iterable[str]) -> list[str]:
        """The required fields for which `names` have no column."""
        found = {own for name in names if (use := self.use(name)) for own in use.fields}
        several = len(self.format.column.get("options", ()))
        if {f"option_{index}" for index in range(max(several, 2))} <= found:
            found.add("options")
        return [own for own in _REQUIRED if own in _FIELDS[self.kind] and own not in found and self.names_of(own)]

    def names_of(self, field: str) -> tuple[str, ...]:
        return self.format.column.get(field, (field, "passage") if field == "article" else (field,))

    def why_missing(self, names: Collection[str]) -> str:
        missing = self.missing(names)
        wanted = ", ".join(
            f"{own} ({', '.join(map(repr, self.format.column[own]))})" if own in self.format.column else own
            for own in missing
        )
        forms = {"options": "NAME[,NAME...]"}
        flags = " ".join(f"--column {own}={forms.get(own, 'NAME')}" for own in missing)
        without = ", or leave that NAME out if there are no passages" * (
            self.kind == "questions" and "article" in missing
        )
        return f"it has the columns {listed(names)}, and none for {wanted}. Pass {flags}{without}"

    @property
    def named(self) -> list[str]:
        """The columns that the flags name and that a file may lack."""
        optional = [own for own in _FIELDS[self.kind] if own not in _REQUIRED]
        mapped = [name for own in optional for name in self.format.column.get(own, ())]
        return [name for name in dict.fromkeys([*mapped, *self.format.keep_columns]) if name != ALL_COLUMNS]

    @cached_property
    def _in_flags(self) -> frozenset[str]:
        return frozenset(map(plain_name, chain(*self.format.column.values(), self.format.keep_columns)))

    def _fields(self, name: str) -> tuple[str, ...]:
        """A column that --column names stands only for that, and that field has no other column."""
        named = [
            own if len(names) == 1 else f"option_{index}"
            for own, names in self.format.column.items()
            for index, written in enumerate(names)
            if own in _FIELDS[self.kind] and plain_name(written) == name
        ]
        numbered = OPTION_FIELD.fullmatch(name)
        usual = "options" if numbered else _OTHER_NAMES.get(name, name)
        if named or usual not in _FIELDS[self.kind] or usual in self.format.column:
            return tuple(named)
        return (f"option_{int(numbered[1])}" if numbered else usual,)


QUESTIONS = Columns()


def plain_name(written: str) -> str:
    return "_".join(written.lower().replace("-", " ").split())


def listed(names: Collection[str]) -> str:
    shown = [f"{name[:60]!r}" for name in list(names)[:_SHOWN_NAMES]]
    return ", ".join(shown) + f" and {len(names) - len(shown):,} more" * (len(names) > len(shown))


@lru_cache(maxsize=64)
def path_columns(uri: str) -> dict[str, str | None]:
    """Of folders such as dt=2026-03-01/, as Hive and Spark write them."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in uri.split("/")[:-1] if "=" in folder[1:])
    return {name: None if value == _NULL_IN_PATH else value for name, value in pairs}
