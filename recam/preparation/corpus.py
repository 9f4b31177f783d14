"""`recam data`: fetching, checking and resharding input, in this process, with no model and no Ray."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.errors import ShardError, UsageError
from recam.core.records import Question, Rejection
from recam.inputs import official
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.outputs.shard_folder import REJECTED_FILE, ShardFolder
from recam.storage import files, s3, swap
from recam.storage.documents import rejection_line
from recam.storage.files import File

log = logging.getLogger(__name__)


def fetch(location: str, source: str | None, overwrite: bool) -> dict[str, Any]:
    with open_job(location) as context:
        output = context.output
    result: dict[str, Any] = {"output": output, "downloaded": [], "present": []}
    for file in official.FILES:
        state = "downloaded" if official.fetch(file, source or official.SOURCE, output, overwrite) else "present"
        log.info("%s: %s", file.name, state)
        result[state].append(file.name)
    return result


def check(inputs: Sequence[str], shown: int) -> dict[str, Any]:
    """Each file's counts, and the first `shown` bad rows. Raises, with the same as its result, if anything is bad."""
    with s3.short_retries():
        shards = list_shards(inputs)
    rejections: list[Rejection] = []
    reports = [_check_shard(shard, rejections, shown) for shard in shards]
    rows = {name: sum(report[name] for report in reports) for name in ("read", "usable", "labelled", "rejected")}
    result = {"rows": rows, "files": reports, "rejections": [asdict(rejection) for rejection in rejections]}
    unreadable = sum(report["unreadable"] is not None for report in reports)
    if unreadable or rows["rejected"] or not rows["read"]:
        problem = f"{rows['rejected']} rows would be rejected, and {unreadable} files cannot be read."
        error = UsageError(problem if unreadable or rows["read"] else "The input holds no rows.")
        error.result = result
        raise error
    return result


def _check_shard(shard: File, rejections: list[Rejection], shown: int) -> dict[str, Any]:
    subtasks: Counter[str] = Counter()
    labelled, rejected, unreadable = 0, 0, None
    try:
        for row in read_shard(shard, None):
            if isinstance(row, Question):
                subtasks[row.subtask] += 1
                labelled += row.label is not None
            else:
                rejected += 1
                if len(rejections) < shown:
                    rejections.append(row)
    except ShardError as error:
        subtasks, labelled, rejected, unreadable = Counter(), 0, 0, error.reason
    counts = {"read": subtasks.total() + rejected, "usable": subtasks.total(), "labelled": labelled}
    return {"source": shard.uri, **counts, "rejected": rejected, "subtasks": dict(subtasks), "unreadable": unreadable}


def shard(inputs: Sequence[str], location: str, most_rows: int, overwrite: bool) -> dict[str, Any]:
    """The input is read twice: to count it and find any unreadable file, and then to write."""
    with open_job(location) as context:
        output, shards = context.output, list_shards(inputs)
    for file in shards:
        if files.normalize(file.uri).startswith(f"{output}/"):
            raise UsageError(f"{location} holds an input, {file.uri}. Choose an --output outside the inputs.")
    for source in map(files.normalize, inputs):
        if output.startswith(f"{source}/"):  # whoever reads the input next would get every row twice
            raise UsageError(f"{location} lies in the input {source}. Choose an --output outside the inputs.")
    folder = ShardFolder(output)
    swap.require_replaceable(output, folder.conflicts(), overwrite)

    def rows() -> Iterator[Question | Rejection]:
        return (row for file in shards for row in read_shard(file, None))

    with tempfile.TemporaryDirectory() as scratch:
        usable, rejected, bad_rows = 0, 0, Path(scratch, REJECTED_FILE)
        with files.explained(scratch), bad_rows.open("wb") as listing:
            for row in rows():
                usable += isinstance(row, Question)
                if isinstance(row, Rejection):
                    rejected += 1
                    listing.write(rejection_line(row))
        if not usable:
            raise UsageError("The input holds no usable row. `recam data check` gives the reasons.")
        count = math.ceil(usable / most_rows)
        sizes = [usable // count + (number < usable % count) for number in range(count)]
        questions = (row for row in rows() if isinstance(row, Question))
        folder.replace(questions, sizes, bad_rows if rejected else None, overwrite)
    if rejected:
        log.warning("%d rows were left out. %s gives the reasons.", rejected, files.join(output, REJECTED_FILE))
    return {
        "output": output,
        "shards": count,
        "rows": {"read": usable + rejected, "written": usable, "rejected": rejected},
    }
