"""held.json: which rows failed a gate, and why. Their slices lie in held/."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from recam.core.errors import UsageError
from recam.core.formats import Gates
from recam.outputs.row_keys import RowRanges, length_of
from recam.storage.documents import DamagedDocument, document_bytes, read_document

NAME = "held.json"


@dataclass(frozen=True)
class HeldRows:
    source: str
    rows: RowRanges


@dataclass(frozen=True)
class Hold:
    """Rows that were judged together."""

    since: str
    gates: Gates
    failed_gates: list[str]
    shards: dict[str, HeldRows]  # by their slices' origin

    @property
    def fingerprint(self) -> str:
        return next(iter(self.shards), "").rpartition("-")[2]

    def describe(self) -> dict[str, Any]:
        shards = dict(sorted((own.source, length_of(own.rows)) for own in self.shards.values()))
        return {"since": self.since, "rows": sum(shards.values()), "failed_gates": self.failed_gates, "shards": shards}


_HOLDS = TypeAdapter(list[Hold])


def read_holds(uri: str) -> list[Hold]:
    try:
        return _HOLDS.validate_python((read_document(uri) or {"holds": []}).get("holds"))
    except (DamagedDocument, ValidationError):
        raise UsageError(f"{uri} is damaged. Delete it, and the held rows are judged again as new ones.") from None


def holds_bytes(holds: list[Hold]) -> bytes:
    return document_bytes({"holds": _HOLDS.dump_python(holds, mode="json")})
