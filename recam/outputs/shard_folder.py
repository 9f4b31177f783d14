"""This module writes and replaces the output folder of `recam data shard`."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import pyarrow as pa

from recam.core.errors import UsageError
from recam.core.records import Question
from recam.inputs.question_files import is_shard, write_questions
from recam.outputs.log import LOG
from recam.outputs.slices.names import parse_name
from recam.storage import files, swap
from recam.storage.files import File
from recam.storage.lease import leased

REJECTED_FILE = ".rejected.jsonl"  # hidden, so that scoring the folder passes over it
_SHARD = r"part-\d+\.parquet"
_OWN_FILES = rf"{_SHARD}|{re.escape(REJECTED_FILE)}"


class ShardFolder:
    def __init__(self, folder: str) -> None:
        self._folder, self._staging = folder, files.join(folder, swap.HIDDEN_STAGING)

    def conflicts(self) -> swap.Conflicts:
        """Return what stands in the way of writing shards to the folder: users' files, and any earlier content.

        Raise UsageError if the folder is another command's output.
        """
        visible = files.matching(self._folder, r"[^.].*")
        foreign = [file.uri for file in compress(visible, files.in_parallel(self._is_foreign, visible))]
        for file in visible:
            if parse_name(files.basename(file.uri)) or self._name(file) == LOG:
                raise UsageError(f"{self._folder} holds another command's output, {file.uri}. Choose another --output.")
        return swap.Conflicts(foreign, f"files already, such as {self._name(visible[0])}" if visible else None)

    def replace(
        self,
        questions: Iterator[Question],
        kept_columns: pa.Schema,
        sizes: Sequence[int],
        rejected: Path | None,
        overwrite: bool,
    ) -> None:
        """Write the questions as Parquet shards of `sizes` rows, which replace the folder's shards in one step.

        The file `rejected`, if given, is published with them as the list of rejected rows.
        """
        with leased(self._staging) as lease:
            swap.finish(self._folder, lease.require)
            files.delete_matching(self._staging, _OWN_FILES)
            names = [f"part-{number:05}.parquet" for number in range(len(sizes))]
            for name, size in zip(names, sizes, strict=True):
                lease.require()
                write_questions(files.join(self._staging, name), questions, size, kept_columns)
            if rejected:
                files.copy(str(rejected), files.join(self._staging, REJECTED_FILE))
                names.append(REJECTED_FILE)
            incoming = {name: f"{swap.HIDDEN_STAGING}/{name}" for name in names}
            replaced = list(map(self._name, files.matching(self._folder, _OWN_FILES)))
            change = swap.Change(swap.SUCCESS, swap.HIDDEN_STAGING, incoming, {swap.SUCCESS: b""}, replaced)
            swap.publish(self._folder, change, self.conflicts(), overwrite, lease.require)

    def _is_foreign(self, file: File) -> bool:
        name = self._name(file)
        if re.fullmatch(_SHARD, name):
            return not is_shard(file)
        return name == swap.SUCCESS and file.size > 0

    def _name(self, file: File) -> str:
        return files.relative(file.uri, self._folder)
