"""The small JSON files of an output folder."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from recam.errors import UsageError
from recam.records import Rejection
from recam.store import files


class DamagedDocument(UsageError):
    pass


def write_document(uri: str, document: dict[str, Any]) -> None:
    files.write(uri, document_bytes(document))


def document_bytes(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def read_document(uri: str, format_version: int) -> dict[str, Any] | None:
    """None if there is no such file."""
    found = files.read_versioned(uri)
    if found is None:
        return None
    try:
        document = json.loads(found[0])
        version = int(document["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedDocument(f"{uri} is damaged or was not written by recam. Use another folder.") from error
    if version > format_version:
        raise UsageError(f"{uri} has format {version}, and this recam reads up to {format_version}. Upgrade recam.")
    return document


def write_rejections(uri: str, rejections: Iterable[Rejection]) -> None:
    files.write(uri, b"".join(map(rejection_line, rejections)))


def rejection_line(rejection: Rejection) -> bytes:
    return (json.dumps(asdict(rejection)) + "\n").encode()
