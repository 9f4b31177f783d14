"""This module writes a run's answers in the organisers' format: a zip of subtaskN.csv, with `row,option` lines."""

from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION
from recam.core.records import UNSPECIFIED
from recam.core.wording import counted
from recam.outputs.runs import FinishedRun
from recam.storage import files


def write_submission(run: FinishedRun, location: str, subtask: str | None) -> dict[str, Any]:
    """Write a run's answers as the organisers' zip, and return the number of rows in each of its files.

    `subtask` is for the rows that have none. Nothing is written unless every row has an answer.
    """
    output = files.normalize(location)
    run.require_exact_inputs()
    rejection = next(iter(run.rejections()), None)
    if rejection:
        raise UsageError(
            f"{counted(run.counts.rejected, 'row was', 'rows were')} rejected, and so without an answer. "
            f"One is row {rejection.row} of {rejection.source}: {rejection.reason}.\nMend them, and score again."
        )
    names = _file_names(run, subtask)
    with files.drafted(output) as draft:
        _write(run, names, draft)
    rows = {name: run.counts.scored[run_subtask] for run_subtask, name in names.items()}
    return {"format_version": FORMAT_VERSION, "output": output, "files": rows}


def _file_names(run: FinishedRun, given_subtask: str | None) -> dict[str, str]:
    """Return the name of the CSV file for each of a run's subtasks, or raise UsageError if one has no number."""
    found = sorted(run.counts.scored)
    if not found:
        raise UsageError(f"{run.folder} holds no rows.")
    if given_subtask and (UNSPECIFIED not in found or given_subtask in found):
        raise UsageError(f"--subtask is for rows without one, and the run has {', '.join(found[:5])}. Leave it out.")
    names = {}
    for subtask in found:
        number = given_subtask if given_subtask and subtask == UNSPECIFIED else subtask
        if not (number.isascii() and number.isdecimal()):
            remedy = "Say which it is, as in --subtask 1" if subtask == UNSPECIFIED else "Score again with --subtask"
            raise UsageError(f"The organisers number their subtasks, and some rows have '{number}'. {remedy}.")
        names[subtask] = f"subtask{number}.csv"
    return names


def _write(run: FinishedRun, names: dict[str, str], path: Path) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for subtask, name in names.items():
            with archive.open(name, "w", force_zip64=run.counts.scored[subtask] > 100_000_000) as lines:
                for number, row in enumerate(run.predictions(subtask)):
                    if row["gap_number"] is not None:
                        raise UsageError("The organisers' format has one answer for a row, and these have many gaps.")
                    if row["prediction"] is None:
                        abstained = run.counts.scored.total() - run.counts.answered.total()
                        raise UsageError(
                            f"The system abstained on {counted(abstained, 'row')}, "
                            f"such as row {row['row']} of {row['source']}. "
                            "Score with one that always answers, and without --min-confidence."
                        )
                    lines.write(b"%d,%d\n" % (number, row["prediction"]))
