"""Training rows travel from the driver to the workers in a file, so that no worker holds them all in memory."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from recam.core.records import Gap, Question
from recam.inputs.readers.base import open_text
from recam.storage import files
from recam.storage.files import File


@dataclass(frozen=True)
class RowFile(Collection[Question]):
    """A `RowFile` is a collection of questions that are stored as JSON lines, and read anew on each iteration."""

    file: File
    count: int

    @classmethod
    def write(cls, uri: str, rows: Collection[Question]) -> "RowFile":
        with files.drafted(uri) as draft, draft.open("w") as lines:
            lines.writelines(f"{json.dumps([getattr(row, name) for name in Question.__slots__])}\n" for row in rows)
        file = files.stat(uri)
        assert file
        return cls(file, len(rows))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Question]:
        with open_text(self.file, None) as lines:
            for passage, text, options, *others, gaps in map(json.loads, lines):
                question = Question(passage, text, tuple(options), *others)
                if gaps:
                    question = replace(question, gaps=tuple(Gap(tuple(choices), label) for choices, label in gaps))
                yield question

    def __contains__(self, row: object) -> bool:
        return any(row == question for question in self)
