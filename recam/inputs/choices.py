"""A row's options and its label, in the forms that other programs write them."""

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

FROM_ONE = "if labels count from 1, pass --label-format from-1"
# Of Hugging Face, PyTorch, R, pandas, Hive and SQL.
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
    pass


def as_list(options: Any) -> list[Any]:
    """A cell of text holds a list as JSON, or as one of several programs prints it."""
    if isinstance(options, str):
        options = _parsed(options.strip())
    if not isinstance(options, list):
        raise BadRow("""'options' is not a list such as ["one", "two"]""")
    return options


def as_labels(label: Any) -> list[Any]:
    """Return the labels of a row's gaps, which are in a list or in a cell that prints one, or else its only label."""
    listed = _parsed(label.strip()) if isinstance(label, str) else label
    is_bracketed_word = isinstance(label, str) and _BRACKETED_WORD.fullmatch(label.strip())
    return listed if isinstance(listed, list) and not is_bracketed_word else [label]


def as_sentences(passage: Any) -> list[Any]:
    """A passage may be a list of them, which pandas prints in a CSV cell."""
    if isinstance(passage, str) and passage.startswith(("['", '["')) and passage.endswith(("']", '"]')):
        items = _parsed(passage)
        return items if items and all(isinstance(one, str) for one in items) else [passage]
    return passage if isinstance(passage, list) else [passage]


def _parsed(text: str) -> Any:
    has_thousands = _UNQUOTED_LIST.fullmatch(text) and ", " in text and _THOUSANDS.search(text)
    if has_thousands and not re.search(r",\S", _THOUSANDS.sub("", text)):  # Athena quotes nothing, not even 1,000
        return [None] if _BARE_NULL.search(text) else text[1:-1].split(", ")
    with suppress(ValueError, RecursionError):
        items = json.loads(text, parse_float=str)  # DuckDB writes the text 1.50 without quotes
        return [json.dumps(one) if isinstance(one, bool) else one for one in items] if isinstance(items, list) else None
    with suppress(ValueError, csv.Error):
        if len(text) > _MAX_PRINTED_LIST:
            return None
        if _NESTED_START.match(text):
            return _parsed_lists(text)
        text = _NUMPY_TYPE.sub("", text)
        if _AROUND_LITERALS.fullmatch(_LITERAL.sub("\0", text)):
            return list(map(_text_of, _LITERAL.findall(text)))
        if (quote := _SQL_QUOTES.get(text[:1] + text[-1:])) and _SQL_ITEMS[quote].fullmatch(text[1:-1] + ","):
            if _BARE_NULL.search(_LITERAL.sub("\0", text)):
                return [None]
            return next(csv.reader([text[1:-1]], quotechar=quote, escapechar="\\", skipinitialspace=True))
    return None


def _parsed_lists(text: str) -> list[Any] | None:
    """Parse a printed list of lists, or return None if one of them does not parse."""
    masked = _LITERAL.sub(lambda literal: "x" * len(literal[0]), text)  # so that a bracket in an option does not count
    if not _AROUND_LISTS.fullmatch(_INNER_LIST.sub("\0", masked)):
        return None
    lists = [_parsed(text[found.start() : found.end()]) for found in _INNER_LIST.finditer(masked)]
    return None if None in lists else lists


def _text_of(literal: str) -> str:
    """Not by `ast`, which in Python 3.11 fails now and then when several threads read."""
    if literal[0] not in "'\"":
        return literal
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), literal[1:-1])


def plain_text(option: str) -> str:
    return " ".join(as_seen(option).split())


def whole_number(text: str) -> int | None:
    if text.isdecimal() and len(text) <= _MAX_DIGITS:  # nearly every row's, and a Decimal is slow to make
        return int(text)
    if _NUMBER.fullmatch(text) and abs(number := Decimal(text)) < 10**_MAX_DIGITS and number == int(number):
        return int(number)
    return None


def is_no_label(label: Any) -> bool:
    text = "" if label is None else str(label).strip()
    return text.lower() in _NO_LABEL or whole_number(text) in _NO_LABEL


def option_number(label: Any, options: Sequence[str], form: LabelFormat) -> int | None:
    """`options` are plain texts. A label that could mean two of them is refused."""
    if type(label) is int and 0 <= label < len(options) and form in ("auto", "from-0"):
        return label
    text = "" if label is None else plain_text(str(label))
    readings: dict[str, int] = {}
    number = whole_number(text)
    if form in ("auto", "from-0", "from-1") and number is not None:
        readings["from-1" if form == "from-1" else "from-0"] = number - (form == "from-1")
    if form != "text" and (letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", text)):
        readings["letter"] = ascii_uppercase.index(letter[1].upper())
    if text in options and (form == "text" or (form == "auto" and isinstance(label, str))):
        readings["text"] = options.index(text)
    possible = {name: index for name, index in readings.items() if 0 <= index < len(options)}
    if len(meant := set(possible.values())) == 1:
        return meant.pop()
    if meant:
        raise BadRow(f"{_named(label)} could mean two options; pass --label-format {' or '.join(possible)}")
    if is_no_label(text):
        return None
    wanted = {
        "auto": f"an option's number, 0 to {len(options) - 1}, nor its letter or text",
        "from-0": f"an option's number, 0 to {len(options) - 1}",
        "from-1": f"an option's number, 1 to {len(options)}",
        "letter": f"an option's letter, A to {ascii_uppercase[len(options) - 1]}",
        "text": "an option's text",
    }
    hint = f"; {FROM_ONE}" * (form == "auto" and readings.get("from-0") == len(options))
    if form == "auto" and text in options and not hint:
        raise BadRow(f"{_named(label)} is no option's number; if it is the text, pass --label-format text")
    raise BadRow(f"{_named(label)} is not {wanted[form]}{hint}")


def _named(label: Any) -> str:
    """Quote a label only if it is one short word, since a row whose cells have shifted may have its passage there."""
    return f"the label {label!r}" if re.fullmatch(r"\S{0,20}", str(label)) else "the label"
