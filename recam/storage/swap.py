"""Replace the files of a folder of shards, questions, figures or weights in one step.

New files are built aside. A plan of moves is then written, and that write is the commit: before it the folder holds the
old, and after it whoever opens the folder first finishes the moves. A plan only ever replaces its writer's own empty
one. Whoever takes the lease removes that, so the late write of a driver that has lost the lease is refused.

A folder of results does not use the swap. It has a log of its own.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from recam.core.errors import ForeignFolder, UsageError
from recam.core.formats import FORMAT_VERSION, PlanDocument, PreviousDocument
from recam.storage import files
from recam.storage.documents import document_bytes, parse_document, read_document
from recam.storage.lease import LeaseLost, leased

SCRATCH = ".publishing"
PLAN = f"{SCRATCH}/plan.json"
SUCCESS = "_SUCCESS"  # the marker of a folder of shards
HIDDEN_STAGING = ".staging"  # in such a folder, which is read as a whole
PREVIOUS = ".previous"
_PREVIOUS_RECORD = f"{PREVIOUS}/publication.json"

LeaseCheck = Callable[[], None]  # raises if the run no longer has the folder


@dataclass(frozen=True)
class Conflicts:
    """`Conflicts` lists what stands in the way of a command that writes a folder."""

    foreign: Sequence[str] = ()  # files that recam did not write, where it would
    conflict: str | None = None  # work of recam's that was made otherwise, such as "results with other settings"


@dataclass
class Change:
    """A `Change` lists the files that one publication adds to a folder and removes from it, by relative name."""

    marker: str  # the document that says the folder is complete: it goes first, and comes last
    lease: str = ""  # the subfolder whose lease the writer holds
    incoming: dict[str, str] = field(default_factory=dict)  # from each file's final name to its present one
    documents: dict[str, bytes] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)  # kept for a rollback, in place of what was kept before
    discarded: list[str] = field(default_factory=list)


def require_replaceable(folder: str, conflicts: Conflicts, overwrite: bool) -> None:
    """Raise an error if writing `folder` would replace a user's file, or recam's other work without `overwrite`.

    Jobs also call this before they start, so as not to work in vain.
    """
    if conflicts.foreign:
        raise ForeignFolder(
            f"{conflicts.foreign[0]} was not written by recam, and is in its way. Move it, or choose another --output."
        )
    if conflicts.conflict and not overwrite:
        raise UsageError(
            f"{folder} holds {conflicts.conflict}.\nChoose another --output, or pass --overwrite to replace that."
        )


def publish(folder: str, change: Change, conflicts: Conflicts, overwrite: bool, guard: LeaseCheck) -> None:
    """Add, replace and delete a folder's files in one step as `change` says, keeping replaced ones for rollback.

    It raises first if `conflicts` has a user's file in the way, or other work of recam's without `overwrite`.
    """
    require_replaceable(folder, conflicts, overwrite)
    documents = dict(change.documents)
    if not (change.incoming or change.replaced or change.discarded):
        for name in sorted(documents, key=lambda name: name == change.marker):  # the marker comes last
            guard()
            files.write(files.join(folder, name), documents[name])
        return
    outgoing: dict[str, str | None] = dict.fromkeys(change.discarded)
    fence = _write_fence(folder, change, guard)
    if change.replaced:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        added = sorted([*change.incoming, *documents])
        previous = PreviousDocument(id=uuid.uuid4().hex, published=now, added=added, **vars(change))
        outgoing |= dict.fromkeys(previous_files(folder)) | {name: previous.place(name) for name in change.replaced}
        documents[_PREVIOUS_RECORD] = document_bytes(dict(previous))
    _apply_guarded(
        lambda name: files.write(files.join(folder, SCRATCH, "new", name), documents[name]), documents, guard
    )
    incoming = change.incoming | {name: f"{SCRATCH}/new/{name}" for name in documents}
    plan = PlanDocument(
        marker=change.marker, lease=change.lease, outgoing={change.marker: None} | outgoing, incoming=incoming
    )
    version = _write_plan(folder, plan, fence, guard)  # this is the commit
    _carry_out(folder, plan, version, guard, resuming=False)


def finish(folder: str, guard: LeaseCheck) -> None:
    """Finish the file moves of an interrupted replacement of a folder's files, if there is one.

    The caller must hold the folder's lease.
    """
    if found := _read_plan(folder):
        _carry_out(folder, *found, guard, resuming=True)


def finish_interrupted(folder: str, marker: str | None = None) -> bool:
    """Finish an interrupted replacement of a folder's files, and return whether there was one.

    It takes the folder's lease to do so. With `marker`, it finishes only a replacement whose completion is marked by
    the file of that name.
    """
    plan = pending_plan(folder)
    if not plan or marker not in (None, plan.marker):
        return False
    with leased(files.join(folder, plan.lease)) as lease:
        finish(folder, lease.require)
    return True


def pending_plan(folder: str) -> PlanDocument | None:
    """Return a folder's plan of file moves if it is committed and not yet carried out, and otherwise None."""
    found = _read_plan(folder)
    return found[0] if found and (found[0].outgoing or found[0].incoming) else None


def read_previous(folder: str) -> PreviousDocument | None:
    record = read_document(files.join(folder, _PREVIOUS_RECORD), PreviousDocument)
    return PreviousDocument(**record) if record else None


def previous_files(folder: str) -> list[str]:
    """List the files that the folder keeps for a rollback, relative to the folder."""
    kept = files.matching(files.join(folder, PREVIOUS), r"publication\.json|[0-9a-f]{32}/.*")
    return [files.relative(file.uri, folder) for file in kept]


def _carry_out(folder: str, plan: PlanDocument, version: str, guard: LeaseCheck, resuming: bool) -> None:
    """Move and delete a folder's files as a committed plan says, and then delete the plan and the scratch files.

    The file that marks the folder as complete leaves first and arrives last, so the folder never looks complete
    halfway.
    """

    def move(source: str, target: str | None) -> None:
        if target is None:
            files.delete(files.join(folder, source))
        elif not resuming or files.stat(files.join(folder, source)):
            files.move(files.join(folder, source), files.join(folder, target))

    def marker_apart(moves: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        marker = [plan.marker] if plan.marker in moves else []
        return marker, [name for name in moves if name != plan.marker]

    for names in marker_apart(plan.outgoing):
        _apply_guarded(lambda name: move(name, plan.outgoing[name]), names, guard)
    if plan.outgoing:  # or a second try would take a new file for the old one of that name
        _write_plan(folder, plan.model_copy(update={"outgoing": {}}), version, guard)
    for names in reversed(marker_apart(plan.incoming)):
        _apply_guarded(lambda name: move(plan.incoming[name], name), names, guard)
    guard()
    files.delete(files.join(folder, PLAN))
    files.delete_matching(files.join(folder, SCRATCH), ".*")
    for top in {name.partition("/")[0] for name in (*plan.outgoing, *plan.incoming.values()) if "/" in name}:
        files.tidy(files.join(folder, top))


def _write_fence(folder: str, change: Change, guard: LeaseCheck) -> str:
    """Write an empty plan of file moves to a folder as a placeholder, and return that file's version.

    The real plan may replace only this version, so the late write of a run that has lost the lease is refused. An
    interrupted earlier plan is finished first, and a folder of scoring results raises UsageError.
    """
    uri = files.join(folder, PLAN)
    found = files.read_versioned(uri)
    if found and parse_document(uri, found[0], PlanDocument)[1].format_version > FORMAT_VERSION:
        raise UsageError(f"{folder} holds the results of a scoring run. Choose another --output.")
    finish(folder, guard)
    return _write_plan(
        folder, PlanDocument(marker=change.marker, lease=change.lease, outgoing={}, incoming={}), None, guard
    )


def _write_plan(folder: str, plan: PlanDocument, expected_version: str | None, guard: LeaseCheck) -> str:
    """Write a folder's plan of file moves if that file still has `expected_version`, and return its new version.

    Raise LeaseLost if another run has written it in between.
    """
    guard()
    content = document_bytes({**dict(plan), "write": uuid.uuid4().hex})
    if not (version := files.replace_if(files.join(folder, PLAN), content, expected_version)):
        raise LeaseLost(f"Another run has taken over {folder}, so this one has stopped.")
    return version


def _read_plan(folder: str) -> tuple[PlanDocument, str] | None:
    """Return a folder's stored plan of file moves and that file's version.

    Return None if there is no plan, or if the folder holds scoring results, which do not use one.
    """
    uri = files.join(folder, PLAN)
    if not (found := files.read_versioned(uri)):
        return None
    plan = parse_document(uri, found[0], PlanDocument)[1]
    if plan.format_version > FORMAT_VERSION:
        return None
    # Commands that only read finish a plan too, and the folder may have come from anywhere.
    names = (plan.lease, *plan.outgoing, *plan.outgoing.values(), *plan.incoming, *plan.incoming.values())
    if any(".." in name.split("/") for name in names if name):
        raise UsageError(f"{uri} is damaged or was not written by recam. Use another folder.")
    return plan, found[1]


def _apply_guarded(change: Callable[[str], None], names: Iterable[str], guard: LeaseCheck) -> None:
    """Call `change` on each name in parallel, checking the lease before each call."""

    def guarded(name: str) -> None:
        guard()
        change(name)

    files.in_parallel(guarded, names)
