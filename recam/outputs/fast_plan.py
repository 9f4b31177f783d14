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
    """Return the confidence thresholds and the audit that a folder stores for --fast with these settings.

    Return None if the file is absent or damaged, since a run can learn them again.
    """
    with suppress(DamagedDocument):
        if document := read_document(_uri(folder, fingerprint), FastDocument):
            return FastDocument.model_validate(document)
    return None


def write_plan(folder: str, fingerprint: str, plan: FastDocument, origins: Iterable[Origin]) -> None:
    """Write the confidence thresholds of --fast to the output folder, with the shard versions they are for.

    A resumed run can then answer in the same way.
    """
    content = {**plan.model_dump(mode="json"), "shards": sorted(_digests(origins))}
    write_document(_uri(folder, fingerprint), {"format_version": RESULTS_FORMAT_VERSION, **content})


def is_plan_for(plan: FastDocument, origins: Iterable[Origin]) -> bool:
    """Return whether the stored thresholds of --fast were chosen for all these versions of input shards."""
    return _digests(origins) <= set(plan.shards)


def describe_plan(folder: str, fingerprint: str) -> dict[str, Any]:
    """Return the stored thresholds and audit of --fast as a dict with the one key `fast`, or an empty dict.

    The result is merged into metrics.json and into a run's record.
    """
    plan = read_plan(folder, fingerprint)
    return {"fast": plan.model_dump(mode="json", exclude={"shards"})} if plan else {}


def _digests(origins: Iterable[Origin]) -> set[str]:
    return {digest(str(origin)) for origin in origins}


def _uri(folder: str, fingerprint: str) -> str:
    return files.join(folder, "fast", f"{fingerprint}.json")
