"""The folder fast/ holds the thresholds of --fast and their last audit, in one document for each fingerprint."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from recam.core.digests import DIGEST, digest
from recam.core.formats import RESULTS_FORMAT_VERSION, FastDocument
from recam.outputs.slices.names import Origin
from recam.storage import files
from recam.storage.documents import DamagedDocument, read_document, write_document

FAST_PLANS = rf"fast/{DIGEST}\.json"


def read_plan(folder: str, fingerprint: str) -> FastDocument | None:
    """Return the stored plan of --fast, or None if it is absent or damaged, since a run can learn it again."""
    with suppress(DamagedDocument):
        if document := read_document(_uri(folder, fingerprint), FastDocument):
            return FastDocument.model_validate(document)
    return None


def write_plan(folder: str, fingerprint: str, plan: FastDocument, origins: Iterable[Origin]) -> None:
    """Store the plan of --fast with the shard versions that it is for, so that a resumed run answers alike."""
    content = {**plan.model_dump(mode="json"), "shards": sorted(_digests(origins))}
    write_document(_uri(folder, fingerprint), {"format_version": RESULTS_FORMAT_VERSION, **content})


def is_plan_for(plan: FastDocument, origins: Iterable[Origin]) -> bool:
    """Return whether a stored plan of --fast covers all these versions of shards."""
    return _digests(origins) <= set(plan.shards)


def describe_plan(folder: str, fingerprint: str) -> dict[str, Any]:
    """Return the key `fast` of metrics.json and of a run's record, or nothing if there is no plan."""
    plan = read_plan(folder, fingerprint)
    return {"fast": plan.model_dump(mode="json", exclude={"shards"})} if plan else {}


def _digests(origins: Iterable[Origin]) -> set[str]:
    return {digest(str(origin)) for origin in origins}


def _uri(folder: str, fingerprint: str) -> str:
    return files.join(folder, "fast", f"{fingerprint}.json")
