"""Define the parts that options are declared with: a flag's help, and the types that check its value.

A value is checked and converted once, as it comes in. So a check takes text from the command line too, and a type such
as `str

Any` says that users may give more than the `str` that our code gets.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from inspect import Parameter
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, PlainValidator, TypeAdapter, ValidationError

from recam.core.errors import UsageError

Options = TypeVar("Options")

FIELDS = ("article", "question", "options", "label", "id", "subtask", "summary")
PASSAGE = "{passage}"  # in a prompt
_LONGEST_DURATION = timedelta(days=365)


@dataclass(frozen=True)
class Flag:
    """A `Flag` says how an option appears on the command line and in --help."""

    help: str
    metavar: str | None = None
    is_argument: bool = False  # on the command line it has no name
    name: str | None = None  # on the command line, if that is not the field's


def _location(location: object) -> str:
    if not isinstance(location, str | os.PathLike):
        raise ValueError("That is no name, path or URI. For a list or a DataFrame, use recam.load().predict")
    return os.fspath(location)


def _locations(locations: object) -> list[str]:
    """Convert one path or URI, or an iterable of them, to a list of strings."""
    if isinstance(locations, str | Mapping) or hasattr(locations, "columns") or not isinstance(locations, Iterable):
        return [_location(locations)]
    return list(map(_location, locations))


def _share(value: object) -> float:
    """Parse a share from 0 to 1, given as a number or as a percentage such as "5%"."""
    text = str(value).strip()
    whole = 100 if text.endswith("%") else 1
    with suppress(ValueError):
        share = round(float(text.removesuffix("%")) / whole, 12)
        if 0 <= share <= 1:
            return share
    raise ValueError("Give a share from 0 to 1, or a percentage such as 5%")


def _seconds(duration: object) -> float:
    """Convert a timedelta, a number or a text such as "1h30m" to seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    text = "".join(str(duration).lower().split())
    if parts := re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?", text):
        seconds = sum(float(part) * unit for part, unit in zip(parts.groups("0"), (3600, 60, 1), strict=True))
        if 0 < seconds <= _LONGEST_DURATION.total_seconds():
            return seconds
    raise ValueError("Give a time of up to a year, such as 90s, 30m or 1h30m")


def _layers(value: object) -> int | str:
    if value == "all":
        return "all"
    if not str(value).isdecimal() or int(str(value)) == 0:
        raise ValueError("Give a number from 1, or 'all'")
    return int(str(value))


def _rows_or_share(value: object) -> float:
    """Parse a whole number as a count of rows, and anything else as a share."""
    return int(str(value)) if str(value).strip().isdecimal() else _share(value)


def _names(names: object) -> tuple[str, ...]:
    """Return the distinct names in a text or a list of texts, each of which may separate several by commas."""
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(dict.fromkeys(filter(None, (name.strip() for text in listed for name in str(text).split(",")))))


def _seeds(given: object) -> tuple[int, ...]:
    seeds = " ".join(_names(given)).split()
    if not all(seed.isdecimal() and int(seed) < 2**32 for seed in seeds):
        raise ValueError("Give numbers from 0 to 4294967295, with commas between")
    return tuple(dict.fromkeys(map(int, seeds)))


def _columns(given: object) -> dict[str, tuple[str, ...]]:
    """Parse the value of --column into the names of the input's columns for each field."""
    columns: dict[str, tuple[str, ...]] = {}
    for written, *name in _column_pairs(given):
        field = str(written).strip().lower()
        if field == "passage":
            field = "article"
        if field not in FIELDS or not name:
            raise ValueError(f"Give FIELD=NAME, where FIELD is one of {', '.join(FIELDS)}")
        if field == "options":
            names = _names(name)
        elif field in columns:
            raise ValueError(f"Give one column for {field}")
        else:
            column = str(name[0]).strip()
            names = (column,) if column else ()
        if not names and field in ("question", "options"):
            raise ValueError(f"Give a column for {field}")
        columns[field] = (*columns.get(field, ()), *names)
    return columns


def _column_pairs(given: object) -> list[list[Any]]:
    """Return [field, column] pairs from a mapping or from FIELD=NAME texts. A text without "=" gives only [field]."""
    if not isinstance(given, Mapping):
        return [text.split("=", 1) for text in _locations(given)]
    pairs = []
    for field, names in given.items():
        if isinstance(names, list | tuple):
            pairs += [[field, name] for name in names]
        else:
            pairs.append([field, names or ""])
    return pairs


def _gap(mark: object) -> str:
    if not (text := str(mark).strip()):
        raise ValueError("Give the text that stands for the missing word, such as ___")
    return text


def _prompt(written: object) -> str:
    if str(written).count(PASSAGE) != 1:
        raise ValueError(f"Give a text that holds {PASSAGE} once")
    return str(written).replace("\\n", "\n")  # a shell passes the two characters on


def ending_in(*suffixes: str) -> AfterValidator:
    """Return a validator that requires a file name to end in one of `suffixes`.

    It keeps a slip from overwriting a file of another kind.
    """

    def check(name: str) -> str:
        if not name.lower().endswith(suffixes):
            raise ValueError(f"Give a name that ends in {suffixes[0]}")
        return name

    return AfterValidator(check)


Location = Annotated[str | Any, PlainValidator(_location)]
Locations = Annotated[Sequence[str] | Any, PlainValidator(_locations)]
Share = Annotated[float, PlainValidator(_share)]
RowsOrShare = Annotated[float, PlainValidator(_rows_or_share)]
Seconds = Annotated[float | Any, PlainValidator(_seconds)]
Layers = Annotated[int | str, PlainValidator(_layers)]
Name = Annotated[str | Any, PlainValidator(lambda name: str(name).strip() or None)]
Names = Annotated[Sequence[str] | Any, PlainValidator(_names)]
SeedList = Annotated[Sequence[int] | Any, PlainValidator(_seeds)]
ColumnsByField = Annotated[Sequence[str] | Any, PlainValidator(_columns)]
Gap = Annotated[str, PlainValidator(_gap)]
PromptText = Annotated[str, PlainValidator(_prompt)]
Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
AtLeastZero = Annotated[float, Field(ge=0, lt=math.inf)]
AboveZero = Annotated[float, Field(gt=0, lt=math.inf)]


def checked(
    declared: Mapping[str, Parameter], given: Mapping[str, Any], display_name: Callable[[str], str]
) -> dict[str, Any]:
    """Validate and convert the `given` options against their declarations, or raise a UsageError.

    An optional value of None counts as not given, and is left out. `display_name` gives an option's name for the
    message.
    """
    values = {}
    for name, value in given.items():
        try:
            if value is not None or declared[name].default is Parameter.empty:
                values[name] = TypeAdapter(declared[name].annotation).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            shown = f"a {type(value).__name__}" if hasattr(value, "columns") else f"{value!r:.60}"
            raise UsageError(f"{display_name(name)} cannot be {shown}. {reason}.") from None
    return values


def build(kind: type[Options], *sources: object, **overrides: Any) -> Options:
    """Build the dataclass `kind` from the attributes of `sources` that match its fields, and from `overrides`."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    values = {name: getattr(source, name) for source in sources for name in names if name in vars(source)}
    return kind(**values | overrides)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
