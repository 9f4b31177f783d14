"""A vacuum deletes from a folder of results what its published and held rows do not need."""

from dataclasses import replace
from functools import partial

from recam.outputs.copies import REPORT, REPORT_MEMO, Copies
from recam.outputs.folder import OWN_FILES, SAMPLE, SLICE_FILES
from recam.outputs.locations import CACHES_IN_OUTPUT
from recam.outputs.log import Log
from recam.outputs.parts import Writer, rewrite, write_version
from recam.outputs.slices.columns import decode_schema
from recam.outputs.state import Entry
from recam.storage import files
from recam.storage.files import File


def vacuum(log: Log, copies: Copies, drop_excerpts: bool, drop_caches: bool) -> list[File]:
    """Drop a results folder's rollback history, and delete and return the files that are then not needed.

    `drop_excerpts` also rewrites the results without their excerpts of the input, and `drop_caches` deletes the caches.
    Either one deletes unfinished work and the sample too.
    """
    state, entries = log.state, log.entries()
    if drop_excerpts:
        writer = Writer(log.data, log.writer, drops_excerpts=True)
        entries = dict(
            zip(entries, files.in_parallel(partial(_without_excerpts, writer), entries.values()), strict=True)
        )
    refusals = {fingerprint: replace(refusal, pages=()) for fingerprint, refusal in state.refusals.items()}
    # All entries go into one new page, since the present ones also hold the entries that they overrule.
    log.commit_state(replace(state, pages=(), refusals=refusals), entries, earlier=())
    patterns = [REPORT, REPORT_MEMO]
    if drop_excerpts or drop_caches:
        patterns += [SLICE_FILES, f"(?={SAMPLE}/)({OWN_FILES})"]
    if drop_caches:
        patterns.append(CACHES_IN_OUTPUT)
    others = files.matching(log.folder, "|".join(patterns))
    files.delete_all([file.uri for file in others])
    deleted = copies.update()
    for place in {files.relative(file.uri, log.folder).partition("/")[0] for file in others}:
        files.tidy(files.join(log.folder, place))
    return deleted + [file for file in others if files.relative(file.uri, log.folder) not in (REPORT, REPORT_MEMO)]


def _without_excerpts(writer: Writer, entry: Entry) -> Entry:
    for role, version in entry.by_role.items():
        written = write_version(rewrite(writer.data, entry.uri, version, decode_schema(version.columns)), writer)
        entry = replace(entry, **{role: written.version})  # type: ignore[arg-type]
    return entry
