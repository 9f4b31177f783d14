"""The folder that `recam data generate` writes.

As in scoring, a shard's name says what it was made from, and new shards are built aside. What is no shard is hidden, so
that reading the folder passes over it.
"""

import json
from collections.abc import Sequence
from typing import Any

from recam.errors import UsageError
from recam.records import Question, Rejection
from recam.settings import ModelRef, digest
from recam.store import files
from recam.store.documents import read_document, write_document, write_rejections
from recam.store.files import File
from recam.store.question_files import write_questions
from recam.store.readers.parquet import open_parquet
from recam.store.slice_names import STEM, Origin, SliceName, list_slices
from recam.store.slices import Slice

FORMAT_VERSION = 1
_RECORD = ".generated.json"


def stored_models(folder: str) -> list[ModelRef]:
    """Refuses a folder that holds anything else."""
    record = read_document(files.join(folder, _RECORD), FORMAT_VERSION)
    if not record and any(not file.uri.startswith(f"{folder}/.") for file in files.walk(folder)):
        raise UsageError(f"{folder} holds files that were not generated. Choose another --output.")
    return [ModelRef(**record["model"])] if record else []


class Generated:
    def __init__(self, folder: str, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self.rejected, self.staging = files.join(folder, ".rejected"), files.join(folder, ".staging")

    def require_same_origin(self, inputs: Sequence[File]) -> None:
        sources = {digest(shard.uri) for shard in inputs}
        origins = {name.origin for name in list_slices(self._folder)}
        if any(origin.fingerprint != self._fingerprint or origin.source not in sources for origin in origins):
            raise UsageError(
                f"{self._folder} holds questions from other inputs or settings. "
                "Choose another --output, or pass --overwrite to replace them."
            )

    def missing(self, parts: Sequence[Slice]) -> list[Slice]:
        present = self._shards()
        return [part for part in parts if self._name(part) not in present]

    def write(self, part: Slice, made: Sequence[Question | Rejection]) -> None:
        """The shard goes last, since it marks the slice as done."""
        name = self._name(part)
        if rejections := sorted((row for row in made if isinstance(row, Rejection)), key=lambda row: row.row):
            write_rejections(self._listing(name), rejections)
        questions = [row for row in made if isinstance(row, Question)]
        write_questions(files.join(self.staging, str(name)), iter(questions), len(questions), generated=True)

    def count(self, parts: Sequence[Slice]) -> tuple[int, int, Rejection | None]:
        """The numbers of questions and of unused passages, and the first of those."""
        shards, questions, unused, first = self._shards(), 0, 0, None
        for name in map(self._name, parts):
            with open_parquet(shards[name]) as table:
                questions += table.metadata.num_rows
            if listing := files.read_versioned(self._listing(name)):
                lines = listing[0].splitlines()
                unused, first = unused + len(lines), first or Rejection(**json.loads(lines[0]))
        return questions, unused, first

    def publish(self, parts: Sequence[Slice], record: dict[str, Any]) -> None:
        """What is outdated goes first, so that no row is ever there twice."""
        current = set(map(self._name, parts))
        write_document(files.join(self._folder, _RECORD), {"format_version": FORMAT_VERSION, **record})
        files.delete(files.join(self._folder, "_SUCCESS"))
        for name, file in list_slices(self._folder).items():
            if name not in current:
                files.delete(file.uri)
        for name, file in list_slices(self.staging).items():
            if name in current:
                files.move(file.uri, files.join(self._folder, str(name)))
            else:
                files.delete(file.uri)
        listings = set(map(self._listing, current))
        for file in files.matching(self.rejected, rf"{STEM}\.jsonl"):
            if file.uri not in listings:
                files.delete(file.uri)
        files.write(files.join(self._folder, "_SUCCESS"), b"")

    def _shards(self) -> dict[SliceName, File]:
        return list_slices(self.staging) | list_slices(self._folder)

    def _name(self, part: Slice) -> SliceName:
        origin = Origin(digest(part.shard.uri), digest(part.shard.version), self._fingerprint)
        return SliceName(origin, part.index, part.count)

    def _listing(self, name: SliceName) -> str:
        return files.join(self.rejected, str(name).replace(".parquet", ".jsonl"))
