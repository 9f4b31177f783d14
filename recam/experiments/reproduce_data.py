"""Choose which of the organisers' files a reproduction trains and scores on."""

from recam.core.errors import UsageError
from recam.core.papers import Split
from recam.core.records import Question
from recam.core.text_keys import text_key
from recam.inputs import official
from recam.inputs.labels import read_labels
from recam.inputs.question_files import is_shard, write_questions
from recam.inputs.shards import list_shards
from recam.inputs.slices import usable_rows
from recam.storage import files
from recam.training.rows import content_digest

SUBTASKS = ("1", "2")


class OfficialData:
    """`OfficialData` locates the organisers' files and their labels, by split and subtask."""

    folder = ""  # of its systems and runs, in the output

    def __init__(self, location: str, labels: str | None) -> None:
        self._files = official.locate(files.normalize(location))
        self.training = Split.TRAIN if self._has(Split.TRAIN) else Split.TRIAL
        needed = [Split.DEV, self.training]
        if labels:
            needed.append(Split.TEST)
        for split in needed:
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

    def training_files(self, subtask: str) -> list[str]:
        return [self.file(self.training, subtask)]

    def files(self, *splits: Split) -> list[str]:
        """Return the files of both subtasks in the given splits, leaving out any that are missing."""
        return [
            self._files[split, subtask] for split in splits for subtask in SUBTASKS if (split, subtask) in self._files
        ]

    def scored_for(self, split: Split) -> Split | None:
        """Return which data split to score in order to reproduce a paper's figures on `split`, or None if none will do.

        Dev stands in for test files without labels. Nothing stands in for trial files that are trained on.
        """
        if split is Split.TEST and not self._test_labels:
            return Split.DEV
        return split if split is not self.training and self._has(split) else None

    def labels(self, split: Split, subtask: str) -> dict[int, int]:
        """Return the index of the right option for each labelled row of a file, by the row's number."""
        if split is Split.TEST:
            return self._test_labels[subtask]
        return {row.row: row.label for row in self._questions(split, subtask) if row.label is not None}

    def _has(self, split: Split) -> bool:
        return len(self.files(split)) == len(SUBTASKS)

    def _questions(self, split: Split, subtask: str) -> list[Question]:
        return list(usable_rows(list_shards([self.file(split, subtask)])))

    def _checked_labels(self, location: str, subtask: str) -> dict[int, int]:
        """Read the labels of a subtask's test file, and raise an error unless each row has exactly one that fits."""
        labels = read_labels(location, subtask)
        options = {row.row: len(row.options) for row in self._questions(Split.TEST, subtask)}
        for row in sorted(options.keys() | labels.keys()):
            if labels.get(row, -1) not in range(options.get(row, 0)):
                raise UsageError(
                    f"The labels of subtask {subtask} in {location} do not fit the test file at row {row}. "
                    "Each row needs one, and rows and options count from 0."
                )
        return labels


class DevFold(OfficialData):
    """A `DevFold` is the official data with one half of dev to score, and the other half added to training."""

    def __init__(self, whole: OfficialData, fold: int, output: str) -> None:
        vars(self).update(vars(whole))
        self.folder, self._files, self._other_half = f"fold-{fold + 1}", dict(whole._files), {}
        for subtask in SUBTASKS:
            halves = [files.join(output, "dev-halves", str(half), f"Task_{subtask}.parquet") for half in (1, 2)]
            self._files[Split.DEV, subtask], self._other_half[subtask] = halves[fold], halves[1 - fold]
            rows = whole._questions(Split.DEV, subtask)
            # The halves are chosen by passage, so that the rows about one stay together, in both subtasks.
            _write_unless_same(halves[fold], [row for row in rows if int(text_key(row.passage), 16) % 2 == fold])

    def training_files(self, subtask: str) -> list[str]:
        return [*super().training_files(subtask), self._other_half[subtask]]


def _write_unless_same(uri: str, rows: list[Question]) -> None:
    """Write questions to the data file at `uri`, unless it holds them already.

    A file that recam did not write is never replaced, and raises a `UsageError`. So does an empty list of rows.
    """
    if not rows:
        raise UsageError("The dev files have too few passages for --folds.")
    if stored := files.stat(uri):
        if not is_shard(stored):
            raise UsageError(f"{uri} was not written by recam, and is in its way. Choose another --output.")
        if content_digest(usable_rows([stored])) == content_digest(rows):
            return
    write_questions(uri, iter(rows), len(rows))
