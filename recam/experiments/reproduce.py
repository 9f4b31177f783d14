"""Training and scoring the rows of the papers' tables. Each step is an ordinary job, and so resumes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from recam.cluster import connection
from recam.cluster.supervision import supervised
from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION
from recam.core.metrics import accuracy_of
from recam.core.papers import COLUMNS, ROW_NAMES, TABLES, PaperTraining, Row, Setup, Split, Table
from recam.core.provenance import library_versions
from recam.core.settings import ModelChoices, ReproduceJob, ScoreJob, TrainJob
from recam.experiments.reproduce_data import OfficialData
from recam.inference.choose import for_member, named_system
from recam.outputs.locations import forbid_cloud_lookups, output_folder
from recam.outputs.runs import FinishedRun
from recam.scoring.job import score_as_step
from recam.storage import files, s3
from recam.storage.documents import read_document, write_document
from recam.systems import is_head, recipe_for, stages_of
from recam.systems.word_vectors import load_vectors
from recam.training.job import smallest_batch, train

log = logging.getLogger(__name__)


def reproduce(job: ReproduceJob) -> dict[str, Any]:
    """Returns the content of reproduce.json."""
    if unknown := [name for name in job.only if name not in ROW_NAMES]:
        raise UsageError(f"No row is called '{unknown[0]}'. Choose from {', '.join(ROW_NAMES)}.")
    forbid_cloud_lookups()
    with s3.short_retries():
        steps = _Steps(job, OfficialData(job.data, job.labels), output_folder(job.output))
        read_document(files.join(steps.output, "reproduce.json"))  # refuses a file of the user's
    tables = [
        replace(table, rows=tuple(row for row in table.rows if row.name in (job.only or ROW_NAMES))) for table in TABLES
    ]
    steps.check({row.setup for table in tables for row in table.rows})
    log.info("Training on the %s files.", steps.data.training)
    with supervised(job.hardware), connection.connected(job.hardware.verbose):
        results = [steps.table(table) for table in tables if table.rows]
    document = {
        "format_version": FORMAT_VERSION,
        "preset": job.choices.preset,
        "overrides": _overrides(job),
        "trained_on": steps.data.training,
        "altered_files": steps.data.altered,
        "versions": library_versions(),
        "tables": results,
    }
    write_document(files.join(steps.output, "reproduce.json"), document)
    return document


def _overrides(job: ReproduceJob) -> dict[str, Any]:
    """The flags that depart from the preset."""
    choices = {"summarizer": job.choices.summarizer, "max_tokens": job.choices.max_tokens}
    models = {role if role == "model" else f"{role}_model": name for role, name in job.models.items()}
    recipe = {name: "all" if value is None else value for name, value in job.recipe.items()}
    return {name: value for name, value in (models | choices | recipe).items() if value}


class _Steps:
    def __init__(self, job: ReproduceJob, data: OfficialData, output: str) -> None:
        self._job, self.data, self.output = job, data, output
        self._shared: dict[str, Any] = {
            "summary_cache": files.join(output, "summaries"),
            "embedding_cache": files.join(output, "embeddings"),
            "overwrite": job.overwrite,
        }
        self._trained, self._scored = cache(self._train), cache(self._score)

    def check(self, setups: set[Setup]) -> None:
        """A model that cannot be had should not show after hours."""
        for setup in sorted(setups, key=str):
            for system in {setup.system, setup.training.system if setup.training else setup.system}:
                for stage in named_system(system, self._choices(system, context=setup.context)).stages:
                    if stage.vectors:
                        load_vectors(stage.vectors)

    def table(self, table: Table) -> dict[str, Any]:
        split = self.data.scored_for(table.split)
        rows = [
            {
                "name": row.name,
                "figures": {
                    column: {
                        "paper": paper and round(paper / 100, 4),
                        **(self._figure(row, column, split) if split else {}),
                    }
                    for column, paper in zip(COLUMNS, row.figures, strict=False)
                },
            }
            for row in table.rows
        ]
        return {"title": table.title, "paper_split": table.split, "split": split, "rows": rows}

    def _figure(self, row: Row, column: str, split: Split) -> dict[str, Any]:
        trained_on, scored_on = COLUMNS[column]
        training = row.setup.training
        run = self._scored(row.setup, trained_on if training else None, split)
        source, labels = self.data.file(split, scored_on), self.data.labels(split, scored_on)
        own = [one for one in FinishedRun.open(run).predictions() if one["source"] == source]
        unseen = labels.keys() - {one["row"] for one in own if one["seen"]}
        correct = sum(
            one["prediction"] == labels[one["row"]] and row.branch in (None, one["decided_by"])
            for one in own
            if one["row"] in unseen
        )
        stages = self._trained(training, trained_on)[1]["stages"] if training else []
        unchanged = [stage["name"] for stage in stages if not stage["kept_step"]]
        return {**accuracy_of(correct, len(unseen)), "run": run, "kept_starting_weights": unchanged}

    def _train(self, training: PaperTraining, subtask: str) -> tuple[str, dict[str, Any]]:
        log.info("Training %s for subtask %s.", training, subtask)
        chosen = dict(self._job.recipe)
        if is_head(training.system):
            chosen.pop("top_layers", None)
        # No row that it may be scored on is trained on, whichever tables are asked for this time.
        scored = {Split.DEV, Split.TEST} | {table.split for table, row in _rows() if row.setup.training == training}
        job = TrainJob(
            training.system,
            [self.data.file(self.data.training, subtask)],
            files.join(self.output, "systems", f"{training}-{subtask}"),
            self.data.files(*sorted(scored - {self.data.training})),
            self._choices(training.system, similarity=training.similarity),
            recipe_for(training.system, self._job.choices.preset, dev_rows=0, **chosen),
            self._job.hardware,
            **self._shared,
        )
        workers = job.hardware.workers and min(job.hardware.workers, smallest_batch(job))
        return job.output, train(replace(job, hardware=replace(job.hardware, workers=workers)))

    def _score(self, setup: Setup, trained_on: str | None, split: Split) -> str:
        system, choices = setup.system, self._choices(setup.system, context=setup.context)
        if setup.training and trained_on:
            folder, _ = self._trained(setup.training, trained_on)
            if setup.training.system == system:
                system, choices = folder, ModelChoices()
            else:
                choices = replace(choices, model=files.join(folder, setup.subfolder))
        # The same files whichever rows are asked for, so that no rerun finds a shard gone.
        subtasks = {
            COLUMNS[column][1]
            for table, row in _rows()
            if row.setup == setup and self.data.scored_for(table.split) is split
            for column in list(COLUMNS)[: len(row.figures)]
            if trained_on in (None, COLUMNS[column][0])
        }
        name = "-".join(filter(None, (str(setup), trained_on, "on", split)))
        log.info("Scoring %s.", name)
        inputs, output = (
            [self.data.file(split, subtask) for subtask in sorted(subtasks)],
            files.join(self.output, "runs", name),
        )
        score_as_step(ScoreJob(inputs, output, [system], choices, self._job.hardware, **self._shared))
        return output

    def _choices(self, system: str, **own: Any) -> ModelChoices:
        model = self._job.models.get(stages_of(system)[0].model)
        return replace(for_member(system, self._job.choices), model=model, **own)


def _rows() -> Iterator[tuple[Table, Row]]:
    return ((table, row) for table in TABLES for row in table.rows)
