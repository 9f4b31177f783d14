"""The small JSON files of an output folder."""

import json
from typing import Any

from pydantic import ValidationError

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, Stored
from recam.core.records import Rejection
from recam.storage import files


class DamagedDocument(UsageError):
    pass


def write_document(uri: str, document: dict[str, Any]) -> None:
    files.write(uri, document_bytes(document))


def document_bytes(document: dict[str, Any]) -> bytes:
    return (json.dumps({"format_version": FORMAT_VERSION, **document}, indent=2) + "\n").encode()


def read_document(uri: str, kind: type[Stored] = Stored) -> dict[str, Any] | None:
    """None if there is no such file."""
    found = files.read_versioned(uri)
    if found is None:
        return None
    try:
        document = json.loads(found[0])
        if (version := int(document["format_version"])) > (newest := kind.newest_format):
            raise UsageError(f"{uri} has format {version}, and this recam reads up to {newest}. Upgrade recam.")
        kind.model_validate(document)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else ""
        raise DamagedDocument(
            f"{uri} is damaged{f' at {place}' * bool(place)}, or was not written by recam. "
            "Restore it, or use another folder."
        ) from error
    return document


def rejection_line(rejection: Rejection) -> bytes:
    return (json.dumps(rejection.describe()) + "\n").encode()
