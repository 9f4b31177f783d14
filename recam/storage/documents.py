"""Read and write the small JSON files of an output folder."""

import json
from typing import Any, TypeVar

from pydantic import ValidationError

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, Stored
from recam.core.records import Rejection
from recam.storage import files

Document = TypeVar("Document", bound=Stored)


class DamagedDocument(UsageError):
    """`DamagedDocument` says that a stored file is not valid JSON, or lacks the fields of its kind."""


def write_document(uri: str, document: dict[str, Any]) -> None:
    files.write(uri, document_bytes(document))


def document_bytes(document: dict[str, Any]) -> bytes:
    return (json.dumps({"format_version": FORMAT_VERSION, **document}, indent=2) + "\n").encode()


def read_document(uri: str, kind: type[Stored] = Stored) -> dict[str, Any] | None:
    """Read a JSON document and validate it as a `kind`. Return its plain values, or None if there is no such file."""
    found = files.read_versioned(uri)
    return parse_document(uri, found[0], kind)[0] if found else None


def parse_document(uri: str, content: bytes, kind: type[Document]) -> tuple[dict[str, Any], Document]:
    """Parse the `content` of the JSON file `uri`, and return it both as plain values and validated as a `kind`."""
    try:
        document = json.loads(content)
        version, newest = int(document["format_version"]), kind.newest_format
        if version > newest:
            raise UsageError(f"{uri} has format {version}, and this recam reads up to {newest}. Upgrade recam.")
        return document, kind.model_validate(document)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else ""
        where = f" at {place}" if place else ""
        raise DamagedDocument(
            f"{uri} is damaged{where}, or was not written by recam. Restore it, or use another folder."
        ) from error


def rejection_line(rejection: Rejection) -> bytes:
    return (json.dumps(rejection.describe()) + "\n").encode()
