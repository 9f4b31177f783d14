"""Which of the organisers' files a reproduction trains and scores on."""

from recam.core.errors import UsageError
from recam.core.papers import Split
from recam.core.records import Question
from recam.inputs import official
from recam.inputs.labels import read_labels
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.storage import files

SUBTASKS = ("1", "2")


class OfficialData:
    def __init__(self, location: str, labels: str | None) -> None:
        self._files = official.locate(files.normalize(location))
        self.training = Split.TRAIN if self._has(Split.TRAIN) else Split.TRIAL
        for split in (Split.DEV, self.training, *[Split.TEST] * bool(labels)):
            if not self._has(split):
                missing = next(
                    file.name
                    for file in official.FILES
                    if file.split is split and (split, file.subtask) not in self._files
                )
                raise UsageError(f"{location} lacks {missing}. Run `recam data fetch`, or give its folder as --data.")
        self.altered = official.altered(self._files)
        self._test_labels = {subtask: self._checked_labels(labels, subtask) for subtask in SUBTASKS} if labels else {}

    def file(self, split: Split, subtask: str) -> str:
        return self._files[split, subtask]

    def files(self, *splits: Split) -> list[str]:
        """Those that are there."""
        return [
            self._files[split, subtask] for split in splits for subtask in SUBTASKS if (split, subtask) in self._files
        ]

    def scored_for(self, split: Split) -> Split | None:
        """Dev stands in for test files without labels. Nothing stands in for trial files that are trained on."""
        if split is Split.TEST and not self._test_labels:
            return Split.DEV
        return split if split is not self.training and self._has(split) else None

    def labels(self, split: Split, subtask: str) -> dict[int, int]:
        if split is Split.TEST:
            return self._test_labels[subtask]
        return {row.row: row.label for row in self._questions(split, subtask) if row.label is not None}

    def _has(self, split: Split) -> bool:
        return len(self.files(split)) == len(SUBTASKS)

    def _questions(self, split: Split, subtask: str) -> list[Question]:
        [shard] = list_shards([self.file(split, subtask)])
        return [row for row in read_shard(shard, None) if isinstance(row, Question)]

    def _checked_labels(self, location: str, subtask: str) -> dict[int, int]:
        labels = read_labels(location, subtask)
        options = {row.row: len(row.options) for row in self._questions(Split.TEST, subtask)}
        for row in sorted(options.keys() | labels.keys()):
            if labels.get(row, -1) not in range(options.get(row, 0)):
                raise UsageError(
                    f"The labels of subtask {subtask} in {location} do not fit the test file at row {row}. "
                    "Each row needs one, and rows and options count from 0."
                )
        return labels
