"""This module writes and replaces the output folder of `recam data generate`.

As in scoring, a shard's name says what it was made from, and new shards are built aside. What is no shard is hidden, so
that reading the folder passes over it.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from recam.core.digests import digest
from recam.core.errors import ForeignFolder
from recam.core.formats import GeneratedDocument, ModelRef
from recam.core.records import Question, Rejection
from recam.inputs.question_files import GENERATED, write_questions
from recam.inputs.slices import Slice
from recam.outputs.slices.names import STEM, Origin, SliceName, Slices, list_slices, listing_name
from recam.outputs.slices.versions import ShardVersions
from recam.storage import files, swap
from recam.storage.documents import document_bytes, read_document, rejection_line
from recam.storage.files import File
from recam.storage.parquet import open_parquet

OWN_FILES = rf"{STEM}\.parquet"
REJECTED = ".rejected"
_RECORD = ".generated.json"
_LISTING = rf"{STEM}\.jsonl"


def stored_models(folder: str) -> list[ModelRef]:
    """Return the model that generated a folder's questions, if any. Refuse a folder that holds other files."""
    record = read_document(files.join(folder, _RECORD), GeneratedDocument)
    if not record and files.matching(folder, r"[^.].*"):
        raise ForeignFolder(f"{folder} holds files that were not generated. Choose another --output.")
    return [ModelRef(**record["model"])] if record else []


class QuestionFolder:
    """A `QuestionFolder` stages and publishes generated questions, for the run that has its staging folder's lease."""

    def __init__(self, folder: str, fingerprint: str, inputs: Sequence[File]) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self.rejected, self.staging = files.join(folder, REJECTED), files.join(folder, swap.HIDDEN_STAGING)
        versions = ShardVersions(folder, inputs, {name.origin[:2] for name in self._shards()})
        versions.save()
        self._origins = {shard.uri: Origin(digest(shard.uri), versions.of(shard), fingerprint) for shard in inputs}

    def conflicts(self) -> swap.Conflicts:
        shard_ids = {origin.shard_id for origin in self._origins.values()}
        origins = {name.origin for name in list_slices(self._folder)}
        is_other = any(
            origin.fingerprint != self._fingerprint or origin.shard_id not in shard_ids for origin in origins
        )
        return swap.Conflicts(conflict="questions from other inputs or settings" if is_other else None)

    def missing(self, parts: Sequence[Slice]) -> list[Slice]:
        """Return the slices of input rows for which no generated questions have been written yet."""
        present = self._shards()
        return [part for part in parts if self._name(part) not in present]

    def write(self, part: Slice, made: Sequence[Question | Rejection]) -> None:
        """Write the questions generated from one slice of input rows to the staging folder, as a Parquet file.

        The passages that gave no question are listed in a file beside it.
        """
        name = self._name(part)
        if rejections := sorted((row for row in made if isinstance(row, Rejection)), key=lambda row: row.row):
            files.write(files.join(self.staging, listing_name(name)), b"".join(map(rejection_line, rejections)))
        # The shard goes last, since it marks the slice as done.
        questions = [replace(row, kept={"generated": True}) for row in made if isinstance(row, Question)]
        write_questions(files.join(self.staging, str(name)), iter(questions), len(questions), GENERATED)

    def count(self, parts: Sequence[Slice]) -> tuple[int, int, Rejection | None]:
        """Return how many questions were generated from these slices of input, and how many passages gave none.

        The third value is the rejection of the first such passage, or None.
        """
        names, listings, shards = list(map(self._name, parts)), self._listings(), self._shards()
        unused, first = 0, None
        for listing in filter(None, (listings.get(listing_name(name)) for name in names)):
            lines = files.read(listing.uri).splitlines()
            unused += len(lines)
            if lines and not first:
                first = Rejection(**json.loads(lines[0]))
        return _questions({name: shards[name] for name in names}).total(), unused, first

    def publish(self, parts: Sequence[Slice], record: dict[str, Any], overwrite: bool, guard: swap.LeaseCheck) -> None:
        """Publish the questions generated from these slices of input, replacing all others in the output folder.

        The files change in one step. Without `overwrite`, it refuses to replace questions from other inputs or
        settings, or those of an input that now gives fewer.
        """
        shards, listings = self._shards(), self._listings()
        current = {name: shards[name] for name in map(self._name, parts)}
        wanted = {str(name): file for name, file in current.items()}
        wanted |= {f"{REJECTED}/{name}": listings[name] for name in listings.keys() & set(map(listing_name, current))}
        present_names = {name: files.relative(file.uri, self._folder) for name, file in wanted.items()}

        def unwanted(pattern: str) -> list[str]:
            found = (files.relative(file.uri, self._folder) for file in files.matching(self._folder, pattern))
            return sorted({*found} - {*present_names.values()})

        documents = {_RECORD: document_bytes(record), swap.SUCCESS: b""}
        incoming = {name: present for name, present in present_names.items() if name != present}
        change = swap.Change(swap.SUCCESS, swap.HIDDEN_STAGING, incoming, documents)
        change.discarded = unwanted(rf"\.staging/({OWN_FILES}|{_LISTING})")
        outdated_listings = unwanted(rf"\.rejected/{_LISTING}")
        if outdated := unwanted(OWN_FILES):
            change.replaced = [*outdated, *outdated_listings, _RECORD]
        else:
            change.discarded += outdated_listings
        conflicts = self.conflicts()
        swap.publish(self._folder, change, conflicts if conflicts.conflict else self._losses(current), overwrite, guard)

    def _losses(self, current: Slices) -> swap.Conflicts:
        """Check whether an input file now gives fewer generated questions than the folder holds from it.

        Return a conflict that says so, since the file may have been emptied or cut, and otherwise an empty one.
        """
        before = _questions({name: file for name, file in list_slices(self._folder).items() if name not in current})
        now = _questions({name: file for name, file in current.items() if name.origin.shard_id in before})
        for uri, origin in self._origins.items():
            if now[origin.shard_id] < before[origin.shard_id]:
                counts = before[origin.shard_id], uri, now[origin.shard_id]
                return swap.Conflicts(conflict="{:,} questions from {}, which now gives only {:,}".format(*counts))
        return swap.Conflicts()

    def _shards(self) -> Slices:
        return list_slices(self.staging) | list_slices(self._folder)

    def _listings(self) -> dict[str, File]:
        found = (file for folder in (self.staging, self.rejected) for file in files.matching(folder, _LISTING))
        return {files.basename(file.uri): file for file in found}

    def _name(self, part: Slice) -> SliceName:
        return SliceName(self._origins[part.shard.uri], part.index, part.count)


def _questions(shards: Mapping[SliceName, File]) -> Counter[str]:
    """Count the questions in generated shards, by the shard id of the input that they were made from."""
    counts: Counter[str] = Counter()
    for name, file in shards.items():
        with open_parquet(file) as table:
            counts[name.origin.shard_id] += table.metadata.num_rows
    return counts
