"""This module opens a folder of results: for an overview, for reading, or for writing."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recam.core.digests import differences
from recam.core.formats import ScoreSettings
from recam.outputs import format_1
from recam.outputs.copies import COPY, MANIFEST, METRICS, PREDICTIONS, REPORT, REPORT_MEMO, RUN, Copies
from recam.outputs.fast_plan import FAST_PLANS
from recam.outputs.history import RECORD
from recam.outputs.log import DATA, DATA_FILE, LOG, Log
from recam.outputs.slices.names import SLICE_FILE, SLICES, list_slices
from recam.outputs.state import Overview, describe_hold
from recam.storage import files, lease
from recam.storage.swap import Conflicts, LeaseCheck

SAMPLE = "sample"  # the folder of a run with --limit
SLICE_FILES = f"{SLICES}/{SLICE_FILE}"
_DOCUMENTS = (RUN, METRICS, REPORT, MANIFEST, REPORT_MEMO)
_OWN_FILES = "|".join(
    [
        *map(re.escape, (*_DOCUMENTS, LOG, lease.NAME)),
        *(COPY, f"{DATA}/{DATA_FILE}", SLICE_FILES, f"history/{RECORD}", FAST_PLANS, format_1.FILES),
    ]
)
OWN_FILES = f"({SAMPLE}/)?({_OWN_FILES})"


def overview(folder: str) -> Overview:
    """Return a results folder's settings, metrics, held-back rows and past publications, without reading rows."""
    log = Log.read(folder)
    return _overview_of(log) if log else format_1.overview(folder)


def _overview_of(log: Log) -> Overview:
    head, state = log.head, log.state
    refused = [describe_hold(refusal.hold, refusal.rows) for refusal in state.refusals.values()]
    held = [*(head.metrics or {}).get("held", []), *refused]
    has_work = bool(state.pages or list_slices(files.join(log.folder, SLICES)))
    publications = [{"run": published.run, "time": published.time} for published in head.states if published.time]
    return Overview(state.run_document, head.metrics or {}, held, has_work, publications)


def foreign_files(folder: str, stored: Overview) -> list[str]:
    """Return the files that a run would write over or mix with, in a folder that no run has written."""
    if stored.run or stored.has_work:
        return []
    found = [files.stat(files.join(folder, name)) for name in _DOCUMENTS]
    found += files.matching(files.join(folder, PREDICTIONS), r"[^._].*")
    return [file.uri for file in found if file] + lease.foreign_lease(folder)


def conflicts(stored: Overview, settings: ScoreSettings) -> Conflicts:
    """Return how a run's settings differ from those of the folder's results, which --overwrite must then allow."""
    if not (stored.run and stored.has_work) or stored.run.settings.fingerprint == settings.fingerprint:
        return Conflicts()
    changes = differences(stored.run.settings.model_dump(), settings.model_dump())
    return Conflicts(conflict=f"results with other settings: {changes}")


def read_log(folder: str, description: dict[str, Any] | None = None) -> Log:
    """Return the commit log of a folder of results, for reading only.

    A folder of the old format is converted in a temporary folder. `description` stands in for a run.json that the
    folder lacks.
    """
    return Log.read(folder) or format_1.converted_aside(folder, description)


def take_over(
    folder: str,
    guard: LeaseCheck,
    description: dict[str, Any] | None = None,
    check: Callable[[Overview], None] = lambda _: None,
) -> tuple[Log, Copies]:
    """Become the only writer of a results folder, and return its commit log and its `Copies`.

    The latter keeps the files that users read, such as predictions/, in step with the log.

    A folder of an earlier format is upgraded, and what an earlier writer left undone is finished. The caller must hold
    the folder's lease, and `guard` must ask the storage whether it still does. `check` may raise to refuse the folder,
    and a folder of an earlier format then stays as it is.
    """
    while True:
        if not (log := Log.read(folder)):
            check(format_1.overview(folder))
            log = format_1.upgrade(folder, description, guard)
        with suppress(lease.LeaseLost):  # an earlier writer's last commit may come in between
            log.begin(guard)
            break
        guard()
    if log.head.upgrading:
        format_1.delete_old_files(folder)
        log.commit(upgrading=False)
    copies = Copies(log)
    copies.repair()
    check(_overview_of(log))
    return log, copies
