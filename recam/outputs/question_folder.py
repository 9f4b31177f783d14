"""The folder that `recam data generate` writes.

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
    """Refuses a folder that holds anything else."""
    record = read_document(files.join(folder, _RECORD), GeneratedDocument)
    if not record and files.matching(folder, r"[^.].*"):
        raise ForeignFolder(f"{folder} holds files that were not generated. Choose another --output.")
    return [ModelRef(**record["model"])] if record else []


class QuestionFolder:
    """For the run that has the lease of its staging folder."""

    def __init__(self, folder: str, fingerprint: str, inputs: Sequence[File]) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self.rejected, self.staging = files.join(folder, REJECTED), files.join(folder, swap.HIDDEN_STAGING)
        versions = ShardVersions(folder, inputs, {name.origin[:2] for name in self._shards()})
        versions.save()
        self._origins = {shard.uri: Origin(digest(shard.uri), versions.of(shard), fingerprint) for shard in inputs}

    def conflicts(self) -> swap.Conflicts:
        sources = {origin.source for origin in self._origins.values()}
        origins = {name.origin for name in list_slices(self._folder)}
        is_other = any(origin.fingerprint != self._fingerprint or origin.source not in sources for origin in origins)
        return swap.Conflicts(conflict="questions from other inputs or settings" if is_other else None)

    def missing(self, parts: Sequence[Slice]) -> list[Slice]:
        present = self._shards()
        return [part for part in parts if self._name(part) not in present]

    def write(self, part: Slice, made: Sequence[Question | Rejection]) -> None:
        """The shard goes last, since it marks the slice as done."""
        name = self._name(part)
        if rejections := sorted((row for row in made if isinstance(row, Rejection)), key=lambda row: row.row):
            files.write(files.join(self.staging, listing_name(name)), b"".join(map(rejection_line, rejections)))
        questions = [replace(row, kept={"generated": True}) for row in made if isinstance(row, Question)]
        write_questions(files.join(self.staging, str(name)), iter(questions), len(questions), GENERATED)

    def count(self, parts: Sequence[Slice]) -> tuple[int, int, Rejection | None]:
        """The numbers of questions and of unused passages, and the first of those."""
        names, listings, unused, first = list(map(self._name, parts)), self._listings(), 0, None
        for listing in filter(None, (listings.get(listing_name(name)) for name in names)):
            lines = files.read(listing.uri).splitlines()
            unused, first = unused + len(lines), first or next((Rejection(**json.loads(line)) for line in lines), None)
        shards = self._shards()
        return _questions({name: shards[name] for name in names}).total(), unused, first

    def publish(self, parts: Sequence[Slice], record: dict[str, Any], overwrite: bool, guard: swap.LeaseCheck) -> None:
        shards, listings = self._shards(), self._listings()
        current = {name: shards[name] for name in map(self._name, parts)}
        wanted = {str(name): file for name, file in current.items()}
        wanted |= {f"{REJECTED}/{name}": listings[name] for name in listings.keys() & set(map(listing_name, current))}
        sources = {name: files.relative(file.uri, self._folder) for name, file in wanted.items()}

        def unwanted(pattern: str) -> list[str]:
            found = (files.relative(file.uri, self._folder) for file in files.matching(self._folder, pattern))
            return sorted({*found} - {*sources.values()})

        documents = {_RECORD: document_bytes(record), swap.SUCCESS: b""}
        incoming = {name: source for name, source in sources.items() if name != source}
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
        """An input that gives less than it did may have been emptied or cut."""
        before = _questions({name: file for name, file in list_slices(self._folder).items() if name not in current})
        now = _questions({name: file for name, file in current.items() if name.origin.source in before})
        for uri, origin in self._origins.items():
            if now[origin.source] < before[origin.source]:
                counts = before[origin.source], uri, now[origin.source]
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
    """By the digest of their input's URI."""
    counts: Counter[str] = Counter()
    for name, file in shards.items():
        with open_parquet(file) as table:
            counts[name.origin.source] += table.metadata.num_rows
    return counts
