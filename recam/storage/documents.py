"""The small JSON files of an output folder."""

import json
from typing import Any, TypeVar

from pydantic import ValidationError

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, Stored
from recam.core.records import Rejection
from recam.storage import files

Document = TypeVar("Document", bound=Stored)


class DamagedDocument(UsageError):
    pass


def write_document(uri: str, document: dict[str, Any]) -> None:
    files.write(uri, document_bytes(document))


def document_bytes(document: dict[str, Any]) -> bytes:
    return (json.dumps({"format_version": FORMAT_VERSION, **document}, indent=2) + "\n").encode()


def read_document(uri: str, kind: type[Stored] = Stored) -> dict[str, Any] | None:
    """None if there is no such file."""
    found = files.read_versioned(uri)
    return parse_document(uri, found[0], kind)[0] if found else None


def parse_document(uri: str, content: bytes, kind: type[Document]) -> tuple[dict[str, Any], Document]:
    """Return the content of the file `uri` both as plain values and as a `kind`."""
    try:
        document = json.loads(content)
        if (version := int(document["format_version"])) > (newest := kind.newest_format):
            raise UsageError(f"{uri} has format {version}, and this recam reads up to {newest}. Upgrade recam.")
        return document, kind.model_validate(document)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else ""
        raise DamagedDocument(
            f"{uri} is damaged{f' at {place}' * bool(place)}, or was not written by recam. "
            "Restore it, or use another folder."
        ) from error


def rejection_line(rejection: Rejection) -> bytes:
    return (json.dumps(rejection.describe()) + "\n").encode()
