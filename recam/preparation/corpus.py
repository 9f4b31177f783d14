"""This module fetches, checks and reshards input for `recam data`, in this process, with no model and no Ray."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from recam.cluster.job_context import open_job
from recam.core.errors import ShardError, UsageError
from recam.core.formats import RowFormat
from recam.core.records import Question, Rejection, by_row, chunks, text_size
from recam.core.wording import counted
from recam.inputs import official
from recam.inputs.columns import ALL_COLUMNS, Columns
from recam.inputs.kept import InexactColumn, common_schema, with_text
from recam.inputs.question_files import GROUP_ROWS, one_of_each_row, other_columns
from recam.inputs.shards import list_shards, normalize_input
from recam.inputs.slices import PIECE_BYTES, read_passages, read_shard, read_shards
from recam.inputs.survey import require_named_columns
from recam.outputs.shard_folder import REJECTED_FILE, ShardFolder
from recam.storage import files, s3, swap
from recam.storage.documents import rejection_line
from recam.storage.files import File

log = logging.getLogger(__name__)


def fetch(location: str, source: str | None, overwrite: bool) -> dict[str, Any]:
    """Download the organisers' files into a folder, and return which were downloaded and which were there already."""
    with open_job(location) as context:
        output = context.output
    result: dict[str, Any] = {"output": output, "downloaded": [], "present": []}
    for file in official.FILES:
        state = "downloaded" if official.fetch(file, source or official.SOURCE, output, overwrite) else "present"
        log.info("%s: %s", file.name, state)
        result[state].append(file.name)
    return result


def check(inputs: Sequence[str], form: RowFormat, shown: int, passages: bool) -> dict[str, Any]:
    """Read every row of the inputs, and return each file's counts and the first `shown` rejections.

    If any row or file is bad, or there is no row, it raises a UsageError that carries the same result.
    """
    with s3.short_retries():
        shards = list_shards(inputs, form=form)
    columns = Columns(form, "passages and summaries" if passages else "questions")
    require_named_columns(shards, columns)
    rejections: list[Rejection] = []
    reports = [_check_shard(shard, columns, rejections, shown) for shard in shards]
    rows = {name: sum(report[name] for report in reports) for name in ("read", "usable", "labelled", "rejected")}
    result = {"rows": rows, "files": reports, "rejections": [rejection.describe() for rejection in rejections]}
    unreadable = sum(report["unreadable"] is not None for report in reports)
    if unreadable or rows["rejected"]:
        raise UsageError(
            f"{counted(rows['rejected'], 'row')} would be rejected, and {counted(unreadable, 'file')} cannot be read."
        ).with_result(result)
    if not rows["read"]:
        raise UsageError("The input holds no rows.").with_result(result)
    return result


def _check_shard(shard: File, columns: Columns, rejections: list[Rejection], shown: int) -> dict[str, Any]:
    """Read every row of one input file, and return its counts of usable, labelled and rejected rows.

    The result also gives the reason if the file is unreadable. Its rejections are added to `rejections` until that
    holds `shown`.
    """
    subtasks: Counter[str] = Counter()
    labelled, rejected, unreadable = 0, 0, None
    try:
        rows = read_shard(shard, None, columns) if columns.kind == "questions" else read_passages(shard, columns)
        for row in rows:
            if isinstance(row, Rejection):
                rejected += 1
                if len(rejections) < shown:
                    rejections.append(replace(row, kept=None))
            else:
                subtasks[row.subtask] += 1
                is_labelled = row.label is not None if isinstance(row, Question) else bool(row.summary)
                if is_labelled:
                    labelled += 1
    except ShardError as error:
        subtasks, labelled, rejected, unreadable = Counter(), 0, 0, error.reason
    counts = {"read": subtasks.total() + rejected, "usable": subtasks.total(), "labelled": labelled}
    return {"source": shard.uri, **counts, "rejected": rejected, "subtasks": dict(subtasks), "unreadable": unreadable}


def shard(inputs: Sequence[str], form: RowFormat, location: str, most_rows: int, overwrite: bool) -> dict[str, Any]:
    """Rewrite the inputs' usable rows as Parquet shards of even size, and return the counts.

    The input is read twice: first to count it, type its columns and find any unreadable file, and then to write.
    """
    with open_job(location) as context:
        output, shards = context.output, list_shards(inputs, form=form)
    for file in shards:
        if files.normalize(file.uri).startswith(f"{output}/"):
            raise UsageError(f"{location} holds an input, {file.uri}. Choose an --output outside the inputs.")
    for source in map(normalize_input, inputs):
        if output.startswith(f"{source}/"):  # whoever reads the input next would get every row twice
            raise UsageError(f"{location} lies in the input {source}. Choose an --output outside the inputs.")
    folder = ShardFolder(output)
    swap.require_replaceable(output, folder.conflicts(), overwrite)

    def rows() -> Iterator[Question | Rejection]:
        return read_shards(shards, None, form.model_copy(update={"keep_columns": (ALL_COLUMNS,)}))

    with tempfile.TemporaryDirectory() as scratch:
        usable, rejected, bad_rows = 0, 0, Path(scratch, REJECTED_FILE)
        other_schema = pa.schema([])
        with files.disk_errors_explained(scratch), bad_rows.open("wb") as listing:
            for batch in chunks(by_row(rows()), GROUP_ROWS, lambda gaps: text_size(gaps[0]), PIECE_BYTES):
                good = list(one_of_each_row(gap for gaps in batch for gap in gaps if isinstance(gap, Question)))
                bad = [gap for gaps in batch for gap in gaps if isinstance(gap, Rejection)]
                usable, rejected = usable + len(good), rejected + len(bad)
                listing.writelines(rejection_line(replace(row, kept=None)) for row in bad)
                other_schema = common_schema([other_schema, other_columns(good).schema])
        if not usable:
            raise UsageError("The input holds no usable row. `recam data check` gives the reasons.")
        count = math.ceil(usable / most_rows)
        size, remainder = divmod(usable, count)
        sizes = [size + 1] * remainder + [size] * (count - remainder)
        while True:  # each failure turns one more column into text
            try:
                questions = one_of_each_row(row for row in rows() if isinstance(row, Question))
                folder.replace(questions, other_schema, sizes, bad_rows if rejected else None, overwrite)
                break
            except InexactColumn as error:
                other_schema = with_text(other_schema, error.args[0])
    if rejected:
        log.warning(
            "%s left out. %s gives the reasons.",
            counted(rejected, "row was", "rows were"),
            files.join(output, REJECTED_FILE),
        )
    return {
        "output": output,
        "shards": count,
        "rows": {"read": usable + rejected, "written": usable, "rejected": rejected},
    }
