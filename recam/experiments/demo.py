"""The demo trains a small model on a bundled sample, and then scores a good night and a bad one.

The sample is model-written and model-labelled. Every figure that the demo shows is measured as it runs.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files as package_files
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.errors import ForeignFolder, GateError
from recam.core.flags import build
from recam.core.options import ExecutionOptions, ScoreOptions, TrainOptions
from recam.outputs.passages import with_passages
from recam.outputs.runs import FinishedRun
from recam.scoring.job import score_as_step
from recam.scoring.maintenance import rollback
from recam.storage import files, swap
from recam.training.dispatch import train

_TRAIN, _TRAIN_NEWS, _DEV = "sample/train.jsonl", "sample/train-news.jsonl", "sample/dev.jsonl"
_NIGHT_1, _NIGHT_2 = "sample/corpus/night-1.jsonl", "sample/corpus/night-2.jsonl"
_AGREEMENT = 0.9  # the highest round share that --fast can promise on the second night's 270 rows
_MAX_DROP = 0.3
_SHOWN_COLUMNS = ("passage", "question", "options", "label", "prediction", "probabilities", "decided_by")

Row = dict[str, Any]


def demo(location: str, execution: ExecutionOptions) -> dict[str, Any]:
    """Run the demo in the folder `location`: train on a bundled sample, and score a few nightly batches of rows.

    One batch is mislabelled, so it is held back, then accepted, rolled back and mended. The result of each step is
    returned.
    """
    rows = _story_rows()
    first_rows, second_rows, training_rows = rows[:30], rows[30:300], rows[300:]
    sample = {
        _TRAIN: _bundled("train"),
        _TRAIN_NEWS: _json_lines(training_rows),
        _DEV: _bundled("dev"),
        _NIGHT_1: _json_lines(first_rows),
        _NIGHT_2: _json_lines(second_rows),
    }
    mislabelled = _json_lines(map(_with_next_label, second_rows))
    with open_job(location, execution) as context:
        output = context.output
        swap.require_replaceable(output, _conflicts(output, sample, mislabelled), overwrite=True)
        # The sample is copied beside the results, where every worker can read it and users can see the format.
        second_shard = files.join(output, _NIGHT_2)
        files.delete(second_shard)
        for name in (_TRAIN, _TRAIN_NEWS, _DEV, _NIGHT_1):
            files.write(files.join(output, name), sample[name])

        nightly = _nightly_options(output, execution)
        with context.connected():
            steps: dict[str, Any] = {"training": train(_training_options(output, execution))}
            # These flags replace an earlier demo's results.
            steps["first_night"] = _run_night(replace(nightly, overwrite=True, prune=True, max_drop=None))

            files.write(second_shard, mislabelled)
            steps["bad_night"] = _run_night(nightly)
            steps["accepted"] = _run_night(replace(nightly, accept=True))
            steps["rollback"] = rollback(nightly.output)

            files.write(second_shard, sample[_NIGHT_2])
            steps["mended_night"] = _run_night(replace(nightly, accept=True))  # no gate can pass what was withdrawn
        return {
            **steps,
            **_examples(FinishedRun.open(nightly.output), first_rows[0]["article"], second_shard),
            "agreement": _AGREEMENT,
            "max_drop": _MAX_DROP,
            "report": files.join(nightly.output, "report.html"),
        }


def _training_options(output: str, execution: ExecutionOptions) -> TrainOptions:
    return build(
        TrainOptions,
        execution,
        system="mlm",
        preset="small",
        context="passage",
        train=[files.join(output, _TRAIN), files.join(output, _TRAIN_NEWS)],
        dev=[files.join(output, _DEV), files.join(output, _NIGHT_1)],
        output=files.join(output, "system"),
        overwrite=True,
        loss="options",
        epochs=1,
        evaluations_per_epoch=1,
        holdout=0.25,
    )


def _nightly_options(output: str, execution: ExecutionOptions) -> ScoreOptions:
    return build(
        ScoreOptions,
        execution,
        inputs=[files.join(output, "sample/corpus")],
        output=files.join(output, "results"),
        system=[files.join(output, "system")],
        nightly=True,
        fast=True,
        agreement=_AGREEMENT,
        max_drop=_MAX_DROP,
    )


def _run_night(options: ScoreOptions) -> dict[str, Any]:
    """Run a nightly scoring job, and return its metrics even if a quality check holds its new results back.

    The message of such a failed check, or None, is added as `gate_error`.
    """
    try:
        score_as_step(options)
        gate_error = None
    except GateError as error:
        gate_error = str(error)
    return {**FinishedRun.open(options.output).metrics, "gate_error": gate_error}


def _examples(run: FinishedRun, first_passage: str, second_shard: str) -> dict[str, Any]:
    """Return the examples that the demo shows from a scoring run: its first answer and its most confident mistake.

    The mistake is None if there is none. The result also counts the second input file's rows by the step that decided
    them.
    """
    predictions = list(run.predictions())
    answer = predictions[0] | {"passage": first_passage}
    mistakes = with_passages(run, run.surest_mistakes(1), looks_up=True)
    return {
        "answer": {name: answer[name] for name in _SHOWN_COLUMNS},
        "mistake": {name: mistakes[0][name] for name in _SHOWN_COLUMNS} if mistakes else None,
        "decided_by": dict(Counter(row["decided_by"] for row in predictions if row["source"] == second_shard)),
    }


def _bundled(name: str) -> bytes:
    return (package_files("recam") / f"sample/{name}.jsonl").read_bytes()


def _story_rows() -> list[Row]:
    """Return one input row for each question of the bundled news stories, which have five questions each."""
    return [
        {"subtask": "news", "article": story["article"], **question, "origin": story["origin"]}
        for story in map(json.loads, _bundled("stories").splitlines())
        for question in story["questions"]
    ]


def _with_next_label(row: Row) -> Row:
    return row | {"label": (row["label"] + 1) % len(row["options"])}


def _json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _conflicts(output: str, sample: Mapping[str, bytes], mislabelled: bytes) -> swap.Conflicts:
    """Return the user's files that the demo's sample data would overwrite in the output folder.

    It raises an error if the folder holds a trained system or results that are not a demo's. A demo writes its sample
    first, so a system or results without that sample come from the user's jobs.
    """
    dev_lines = sample[_DEV].splitlines(keepends=True)
    # An interrupted demo can leave the wrong labels, and that of 0.2.0 made its nights from the dev rows.
    other_versions: dict[str, Sequence[bytes]] = {
        _NIGHT_1: [b"".join(dev_lines[::2])],
        _NIGHT_2: [b"".join(dev_lines[1::2]), mislabelled],
    }
    present = [name for name in sample if files.stat(files.join(output, name))]
    if not present and (foreign := files.matching(output, "(system|results)/.*")):
        raise ForeignFolder(
            f"{foreign[0].uri} was not written by the demo, and is in its way. Choose another --output."
        )
    changed = []
    for name in present:
        uri = files.join(output, name)
        if files.read(uri) not in (sample[name], *other_versions.get(name, ())):
            changed.append(uri)
    return swap.Conflicts(changed)
