"""Read a training job's rows on the driver."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.records import GAP, Passage, Question, Rejection
from recam.core.wording import counted
from recam.inputs.columns import Columns
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_passages, read_shard
from recam.inputs.survey import holds_summaries, require_named_columns
from recam.outputs import trained
from recam.outputs.locations import output_folder, written_folders
from recam.storage.files import File
from recam.systems import SUMMARIZER, why_not_many_gaps
from recam.training.config import FineTuneOptions
from recam.training.splits import without_dev_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRows:
    """`TrainingRows` are the usable rows of `--train` and `--dev`, with an account of those that were left out."""

    labelled: list[Question]  # without those that are also in dev
    dev: list[Question]
    rejections: list[Rejection]
    also_in_dev: int


def read_training_rows(options: FineTuneOptions) -> TrainingRows:
    """Read the `--train` and `--dev` files, and return their usable rows with an account of those left out.

    Training rows without a label are rejected, and those that also occur in dev are dropped. It raises a `UsageError`
    if no training row is left.
    """
    outputs = written_folders(output_folder(options.output), trained.OWN_FILES, options.caches)
    rejections: list[Rejection] = []

    form = options.row_format
    train_shards, dev_shards = (list_shards(inputs, *outputs, form=form) for inputs in (options.train, options.dev))
    shards = [*dev_shards, *train_shards]
    summary_shards = {shard for shard in shards if options.system == SUMMARIZER and holds_summaries(shard, form)}
    question_columns, summary_columns = Columns(form), Columns(form, "passages and summaries")
    require_named_columns([shard for shard in shards if shard not in summary_shards], question_columns)
    if options.system == SUMMARIZER:
        require_named_columns(shards, summary_columns)

    def rows_of(shard: File) -> Iterable[Question | Rejection]:
        if shard in summary_shards:
            return (_as_question(row, options.subtask) for row in read_passages(shard, summary_columns))
        return read_shard(shard, options.subtask, question_columns)

    def read(shards: Iterable[File]) -> list[Question]:
        rows = [row for shard in shards for row in rows_of(shard)]
        rejections.extend(row for row in rows if isinstance(row, Rejection))
        return [row for row in rows if isinstance(row, Question)]

    rows = read(train_shards)
    rejections += [row.rejected("the row has no label to train on") for row in rows if row.label is None]
    labelled = [row for row in rows if row.label is not None]
    if not labelled:
        cause = "It is empty"
        if rejections:
            cause = f"In row {rejections[0].row} of {rejections[0].source}, {rejections[0].reason}"
        raise UsageError(f"The training data has no usable row. {cause}.")
    dev = read(dev_shards)
    if options.dev and not dev:
        raise UsageError("The dev data has no usable row. Check the files, or leave out --dev.")
    if any(row.gaps for row in (*labelled, *dev)) and (reason := why_not_many_gaps(options.system)):
        raise UsageError(f"Some rows have many gaps, and {reason}.")
    kept = without_dev_rows(labelled, dev)
    if not kept:
        raise UsageError("Every training row also occurs in --dev. Give separate data for the two.")
    if dropped := len(labelled) - len(kept):
        log.info("Dropped %s whose question or passage also occurs in --dev.", counted(dropped, "training row"))
    return TrainingRows(kept, dev, rejections, dropped)


def _as_question(row: Passage | Rejection, subtask: str | None) -> Question | Rejection:
    """Turn a passage and its summary into a question whose gap is the summary's first word, or reject the row.

    A summarizer learns to write the filled question, which is then the summary.
    """
    if isinstance(row, Rejection):
        return row
    if not row.summary:
        return row.rejected(
            "the row has no summary to train on; if another column holds it, pass --column summary=NAME"
        )
    if GAP in row.summary:
        return row.rejected(f"the summary holds {GAP}")
    first_word = row.summary.split(maxsplit=1)[0]
    text = GAP + row.summary.removeprefix(first_word)
    return Question(row.text, text, (first_word,), 0, subtask or row.subtask, row.source, row.row, row.id)


def content_digest(*parts: Iterable[Question]) -> str:
    """Return a digest of the rows' passages, questions, options and labels, which ignores where they were read from."""
    return digest([[(row.passage, row.text, row.options, row.label) for row in rows] for rows in parts])
