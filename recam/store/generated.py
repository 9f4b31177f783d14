"""The folder that `recam data generate` writes. As in scoring, a shard's name says what it was made from."""

import json
from collections.abc import Sequence

from recam.errors import UsageError
from recam.records import Question, Rejection
from recam.settings import digest
from recam.store import files
from recam.store.documents import write_rejections
from recam.store.files import File
from recam.store.question_files import write_questions
from recam.store.readers.parquet import open_parquet
from recam.store.slice_names import STEM, Origin, SliceName, list_slices
from recam.store.slices import Slice

_REJECTED = ".rejected"  # hidden, so that reading the folder passes over it


class Generated:
    def __init__(self, folder: str, fingerprint: str, inputs: Sequence[File], overwrite: bool) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self.rejected = files.join(folder, _REJECTED)
        present = list_slices(folder)
        own = {file.uri for file in present.values()} | {files.join(folder, "_SUCCESS")}
        if any(file.uri not in own and not file.uri.startswith(f"{folder}/.") for file in files.walk(folder)):
            raise UsageError(f"{folder} holds files that were not generated. Choose another --output.")
        sources = {digest(shard.uri) for shard in inputs}
        if not overwrite and any(
            name.origin.fingerprint != fingerprint or name.origin.source not in sources for name in present
        ):
            raise UsageError(
                f"{folder} holds questions from other inputs or settings. "
                "Choose another --output, or pass --overwrite to replace them."
            )

    def begin(self, parts: Sequence[Slice]) -> list[tuple[str, Slice]]:
        """The slices that are still to do, each with its destination."""
        files.delete(files.join(self._folder, "_SUCCESS"))
        present = {file.uri for file in list_slices(self._folder).values()}
        return [(uri, part) for part in parts if (uri := self._destination(part)) not in present]

    def complete(self, parts: Sequence[Slice]) -> tuple[int, int, Rejection | None]:
        """Remove what is outdated. Returns the numbers of questions and of unused passages, and the first of those."""
        current, questions = set(map(self._destination, parts)), 0
        for file in list_slices(self._folder).values():
            if file.uri in current:
                with open_parquet(file) as table:
                    questions += table.metadata.num_rows
            else:
                files.delete(file.uri)
        unused, first, listings = 0, None, set(map(_listing, current))
        for file in files.matching(self.rejected, rf"{STEM}\.jsonl"):
            if file.uri in listings:
                lines = files.read(file.uri).splitlines()
                unused, first = unused + len(lines), first or Rejection(**json.loads(lines[0]))
            else:
                files.delete(file.uri)
        if questions:
            files.write(files.join(self._folder, "_SUCCESS"), b"")
        return questions, unused, first

    def _destination(self, part: Slice) -> str:
        origin = Origin(digest(part.shard.uri), digest(part.shard.version), self._fingerprint)
        return files.join(self._folder, str(SliceName(origin, part.index, part.count)))


def write_generated(destination: str, made: Sequence[Question | Rejection]) -> None:
    """The shard goes last, since it marks the slice as done."""
    if rejections := sorted((row for row in made if isinstance(row, Rejection)), key=lambda row: row.row):
        write_rejections(_listing(destination), rejections)
    questions = [row for row in made if isinstance(row, Question)]
    write_questions(destination, iter(questions), len(questions), generated=True)


def _listing(destination: str) -> str:
    folder, _, name = destination.rpartition("/")
    return files.join(folder, _REJECTED, name.replace(".parquet", ".jsonl"))
