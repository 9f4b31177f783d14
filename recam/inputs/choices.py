"""This module parses a row's options and its label, in the forms that other programs write them."""

import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from recam.core.formats import LabelFormat
from recam.core.text import as_seen

# How Hugging Face, PyTorch, R, pandas, Hive and SQL write a missing label.
_NO_LABEL = {-1, -100, "", "na", "n/a", "nan", "<na>", "none", "null", "\\n"}
_MAX_DIGITS = 18
# A decimal column's zero prints as 0E-10, and NumPy saves 1 as 1.000000000000000000e+00.
_NUMBER = re.compile(rf"-?\d{{1,{_MAX_DIGITS}}}(\.\d*)?([eE][+-]?\d\d?)?")
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?<![\w.])-?\d++(?:\.\d++)?""", re.DOTALL)
_ESCAPE = re.compile(r"\\[ -~]\w*+", re.ASCII)
_NUMPY_TYPE = re.compile(r",\s*+dtype=(?:object|'<U\d+')(?=\)$)")
# What Python, NumPy or R prints around the literals, each of which is a NUL here.
_AROUND_LITERALS = re.compile(r"(?:array\(\[|\[|c\()(?:[\s,]*+(?:np\.str_\(\0\)|\0)(?=[\s,\])]))*+[\s,]*+\]?\)?")
_SQL_QUOTES = {"[]": "'", "{}": '"'}  # DuckDB and PostgreSQL quote an item only where they must
_SQL_ITEMS = {
    "'": re.compile(r"""(?:\s*+(?:'(?:[^'\\]|\\.)*+'|[^'",\\\[\]]++),)++"""),
    '"': re.compile(r"""(?:(?:"(?:[^"\\]|\\.)*+"|[^",\\{}\s]++),)++"""),
}
_BARE_NULL = re.compile(r"[\[{,]\s*+NULL\s*+[,\]}]|\0,\s*+(?:None|nan)\s*+[,\]]|[\[,]\s*+(?:None|nan),\s*+\0")
_UNQUOTED_LIST = re.compile(r"""\[[^'"\[\]]*+\]""")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_BRACKETED_WORD = re.compile(r"\[[^\W\d][^,\]]++\]")  # such as the option [sic]
_NESTED_START = re.compile(r"\[\s*+(?:\[|array\(\[|list\(\[)")
_INNER_LIST = re.compile(r"\[[^\[\]]*+\]")
_AROUND_LISTS = re.compile(r"\[(?:[\s,]*+(?:\0|(?:array|list)\(\0(?:,\s*+dtype=\w++)?\)))++\s*+\]")
_MAX_PRINTED_LIST = 64 << 10


class BadRow(ValueError):
    """A row cannot be used. The message becomes the reason of its rejection."""


class LabelOneTooHigh(BadRow):
    """A row's label equals its number of options, as happens where labels count from 1."""


def as_list(options: Any) -> list[Any]:
    """Return a row's options as a list, parsing them if they are a printed list. Anything else raises BadRow."""
    if isinstance(options, str):
        options = _parse_list(options.strip())
    if not isinstance(options, list):
        raise BadRow("""'options' is not a list such as ["one", "two"]""")
    return options


def as_labels(label: Any) -> list[Any]:
    """Return a row's label cell as a list with one label for each gap in its question.

    The cell may hold a list, a list printed as text, or a single label.
    """
    if isinstance(label, list):
        return label
    if isinstance(label, str) and not _BRACKETED_WORD.fullmatch(label.strip()):
        labels = _parse_list(label.strip())
        if labels is not None:
            return labels
    return [label]


def as_sentences(passage: Any) -> list[Any]:
    """Return a passage's sentences if it is a list, or a list as pandas prints it, and else the passage as one item."""
    if isinstance(passage, list):
        return passage
    if isinstance(passage, str) and passage.startswith(("['", '["')) and passage.endswith(("']", '"]')):
        sentences = _parse_list(passage)
        if sentences and all(isinstance(sentence, str) for sentence in sentences):
            return sentences
    return [passage]


def _parse_list(text: str) -> list[Any] | None:
    """Parse a list as JSON, Python, NumPy, R or a SQL engine prints it, or return None if `text` is no such list."""
    if _is_unquoted_with_thousands(text):
        return [None] if _BARE_NULL.search(text) else text[1:-1].split(", ")
    with suppress(ValueError, RecursionError):
        items = json.loads(text, parse_float=str)  # DuckDB writes the text 1.50 without quotes
        if not isinstance(items, list):
            return None
        return [json.dumps(item) if isinstance(item, bool) else item for item in items]
    if len(text) > _MAX_PRINTED_LIST:
        return None
    with suppress(ValueError, csv.Error):
        if _NESTED_START.match(text):
            return _parse_nested_lists(text)
        text = _NUMPY_TYPE.sub("", text)
        if _AROUND_LITERALS.fullmatch(_LITERAL.sub("\0", text)):
            return list(map(_unquote, _LITERAL.findall(text)))
        return _parse_sql_list(text)
    return None


def _is_unquoted_with_thousands(text: str) -> bool:
    """Return whether a list such as [1,000 pounds, little] has commas inside numbers. Athena quotes no item."""
    if not (_UNQUOTED_LIST.fullmatch(text) and ", " in text and _THOUSANDS.search(text)):
        return False
    return not re.search(r",\S", _THOUSANDS.sub("", text))  # a space follows every other comma


def _parse_sql_list(text: str) -> list[Any] | None:
    """Parse DuckDB's [a, 'b, c'] or PostgreSQL's {a,"b, c"}. Any NULL in it gives [None], which callers refuse."""
    brackets, inside = text[:1] + text[-1:], text[1:-1]
    quote = _SQL_QUOTES.get(brackets)
    if not quote or not _SQL_ITEMS[quote].fullmatch(inside + ","):
        return None
    if _BARE_NULL.search(_LITERAL.sub("\0", text)):
        return [None]
    return next(csv.reader([inside], quotechar=quote, escapechar="\\", skipinitialspace=True))


def _parse_nested_lists(text: str) -> list[Any] | None:
    """Parse a printed list of lists, or return None if one of them does not parse."""
    masked = _LITERAL.sub(lambda literal: "x" * len(literal[0]), text)  # so that a bracket in an option does not count
    if not _AROUND_LISTS.fullmatch(_INNER_LIST.sub("\0", masked)):
        return None
    lists = [_parse_list(text[found.start() : found.end()]) for found in _INNER_LIST.finditer(masked)]
    return None if None in lists else lists


def _unquote(literal: str) -> str:
    """Return the text of a Python literal, without its quotes and escapes.

    `ast.literal_eval` would do it, but in Python 3.11 it fails now and then when several threads read.
    """
    if literal[0] not in "'\"":
        return literal
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), literal[1:-1])


def plain_text(option: str) -> str:
    """Return a text with its Unicode normalized and single spaces, so that options and labels can be compared."""
    return " ".join(as_seen(option).split())


def whole_number(text: str) -> int | None:
    """Return the integer that a text such as "3", "3.0" or "3e0" spells, or None if it spells none."""
    if text.isdecimal() and len(text) <= _MAX_DIGITS:  # the usual case, for which a Decimal would be slow
        return int(text)
    if _NUMBER.fullmatch(text):
        number = Decimal(text)
        if abs(number) < 10**_MAX_DIGITS and number == int(number):
            return int(number)
    return None


def is_no_label(label: Any) -> bool:
    """Return whether a value is one of the marks for a missing label, such as -1 or NA."""
    text = "" if label is None else str(label).strip()
    return text.lower() in _NO_LABEL or whole_number(text) in _NO_LABEL


def option_number(label: Any, options: Sequence[str], form: LabelFormat) -> int | None:
    """Return the index of the option that a label names by number, letter or text, or None if it marks no label.

    `options` have passed through `plain_text`. A label that names none of them, or could mean two, raises BadRow.
    """
    if type(label) is int and 0 <= label < len(options) and form in ("auto", "from-0"):
        return label
    text = "" if label is None else plain_text(str(label))
    readings: dict[str, int] = {}  # the index that each label format would make of it
    number = whole_number(text)
    if number is not None and form in ("auto", "from-0"):
        readings["from-0"] = number
    if number is not None and form == "from-1":
        readings["from-1"] = number - 1
    if form != "text" and (letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", text)):
        readings["letter"] = ascii_uppercase.index(letter[1].upper())
    if text in options and (form == "text" or (form == "auto" and isinstance(label, str))):
        readings["text"] = options.index(text)
    possible = {name: index for name, index in readings.items() if 0 <= index < len(options)}
    indexes = set(possible.values())
    if len(indexes) == 1:
        return indexes.pop()
    if indexes:
        raise BadRow(f"{_label_in_message(label)} could mean two options; pass --label-format {' or '.join(possible)}")
    if is_no_label(text):
        return None
    raise _unknown_label_error(label, text, options, form)


def _unknown_label_error(label: Any, text: str, options: Sequence[str], form: LabelFormat) -> BadRow:
    """Return the error for a label that names no option. `text` is the label as plain text."""
    subject = _label_in_message(label)
    wanted = {
        "auto": f"an option's number, 0 to {len(options) - 1}, nor its letter or text",
        "from-0": f"an option's number, 0 to {len(options) - 1}",
        "from-1": f"an option's number, 1 to {len(options)}",
        "letter": f"an option's letter, A to {ascii_uppercase[len(options) - 1]}",
        "text": "an option's text",
    }[form]
    if form == "auto" and whole_number(text) == len(options):
        return LabelOneTooHigh(f"{subject} is not {wanted}; if labels count from 1, pass --label-format from-1")
    if form == "auto" and text in options:
        return BadRow(f"{subject} is no option's number; if it is the text, pass --label-format text")
    return BadRow(f"{subject} is not {wanted}")


def _label_in_message(label: Any) -> str:
    """Return the words that name a label in an error message, quoting the label only if it is one short word.

    A row whose cells have shifted may have its passage there, and no message quotes a passage.
    """
    return f"the label {label!r}" if re.fullmatch(r"\S{0,20}", str(label)) else "the label"
