"""Train and score the rows of the papers' tables. Each step is an ordinary job, and so resumes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from recam.cluster.job_context import open_job
from recam.core.environment import library_versions
from recam.core.errors import RecamError, UsageError
from recam.core.flags import build
from recam.core.formats import REPRODUCTION_FORMAT_VERSION, ReproductionDocument
from recam.core.options import ModelChoices, ScoreOptions, StorageOptions
from recam.core.papers import (
    BEST_VARIANTS,
    COLUMNS,
    OWN_TABLE,
    PAPER_ROWS,
    ROW_NAMES,
    TABLES,
    PaperTraining,
    Row,
    Setup,
    Split,
    Table,
)
from recam.core.presets import BEST_BLENDING
from recam.experiments.options import ReproduceOptions
from recam.experiments.reproduce_data import SUBTASKS, DevFold, OfficialData
from recam.experiments.reproduce_figures import Part, figure_of, part_of
from recam.inference.choose import for_member, named_system
from recam.outputs.runs import FinishedRun
from recam.scoring.job import score_as_step
from recam.storage import files
from recam.storage.documents import read_document, write_document
from recam.systems import DEFAULT_SYSTEM, is_head, recipe_for, stages_of
from recam.systems.word_vectors import load_vectors
from recam.training.best import best_recipe, train_best
from recam.training.config import EnsembleConfig, FineTuneOptions
from recam.training.job import train

# The flags that depart from the preset.
_DEPARTURES = (
    "model",
    "t5_model",
    "bert_model",
    "summarizer",
    "prompt",
    "max_tokens",
    "top_layers",
    "epochs",
    "holdout",
)
_TABLES = (*TABLES, OWN_TABLE)
_BOTH = "both"  # in place of the subtask that a system is trained on

log = logging.getLogger(__name__)


def reproduce(options: ReproduceOptions) -> dict[str, Any]:
    """Train and score the systems of the chosen rows of the papers' tables, and write and return reproduce.json."""
    only = " ".join(options.only).replace(",", " ").split() or PAPER_ROWS
    if unknown := [name for name in only if name not in ROW_NAMES]:
        raise UsageError(f"No row is called '{unknown[0]}'. Choose from {', '.join(ROW_NAMES)}.")
    tables = [
        replace(table, rows=tuple(row for row in table.rows if row.name in only and options.columns_of(row)))
        for table in _TABLES
    ]
    if not any(table.rows for table in tables):
        raise UsageError("No row of --only has a figure for one of --subtasks. Change either.")
    if BEST_VARIANTS.keys() & only:  # check the recipe now, since `best` is trained last, after hours
        best_recipe(_given(options, ["holdout"]))
    with open_job(options.output, options) as context:
        output, data, seeds = context.output, OfficialData(options.data, options.labels), options.seed or (0,)
        read_document(files.join(output, "reproduce.json"), ReproductionDocument)  # refuses a file of the user's
        _Steps(options, data, output, 0).check({row.setup for table in tables for row in table.rows})
        folds = [DevFold(data, fold, output) for fold in (0, 1)] if options.folds else [data]
        by_seed = [[_Steps(options, fold, output, seed) for fold in folds] for seed in seeds]
        if options.folds:
            log.info("Training on the %s files, and on each half of dev in turn.", data.training)
        else:
            log.info("Training on the %s files.", data.training)
        with context.connected():
            results = [_table(table, options, data.scored_for(table.split), by_seed) for table in tables if table.rows]
    document = {
        "format_version": REPRODUCTION_FORMAT_VERSION,
        "preset": options.choices.preset,
        "overrides": _given(options, _DEPARTURES),
        "trained_on": data.training,
        "folds": options.folds,
        "seeds": list(seeds),
        "altered_files": data.altered,
        "versions": library_versions(),
        "tables": results,
    }
    write_document(files.join(output, "reproduce.json"), document)
    return document


def _table(
    table: Table, options: ReproduceOptions, split: Split | None, by_seed: list[list["_Steps"]]
) -> dict[str, Any]:
    """Reproduce one of the papers' tables, and return its entry in reproduce.json.

    Each cell has the published figure. If there is a data `split` to score, the cell's system is trained and scored as
    needed, and recam's figure is added. A row with figures for both subtasks also gets one for the two together.
    """
    rows = []
    for row in table.rows:
        columns = options.columns_of(row)
        figures: dict[str, dict[str, Any]] = {column: {"paper": row.published(column)} for column in columns}
        entry: dict[str, Any] = {"name": row.name, "figures": figures}
        if split:
            for column in columns:
                figures[column] |= _figure(row, [column], split, by_seed)
            if set(SUBTASKS) <= set(columns):
                entry["overall"] = _figure(row, SUBTASKS, split, by_seed)
        rows.append(entry)
    return {"title": table.title, "paper_split": table.split, "split": split, "rows": rows}


def _figure(row: Row, columns: Sequence[str], split: Split, by_seed: list[list["_Steps"]]) -> dict[str, Any]:
    """Train and score the systems behind some cells of a row of a paper's table, and return accuracy and calibration.

    The figures cover those cells together, with all folds and seeds.
    """
    if not row.setup.training:
        by_seed = by_seed[:1]  # no seed changes an untrained system
    if split is not Split.DEV:
        by_seed = [folds[:1] for folds in by_seed]  # both folds would score the same trial rows
    return figure_of([[steps.part(row, column, split) for column in columns for steps in folds] for folds in by_seed])


class _Steps:
    """`_Steps` runs the training and scoring jobs of one fold and one seed, each at most once."""

    def __init__(self, options: ReproduceOptions, data: OfficialData, output: str, seed: int) -> None:
        self._options, self.data, self._seed = options, data, seed
        self._untrained_folder = f"{output}/{data.folder}".removesuffix("/")  # what needs no seed is run once
        self._folder = f"{self._untrained_folder}/seed-{seed}" if seed else self._untrained_folder
        self._storage = StorageOptions(
            summary_cache=files.join(output, "summaries"),
            embedding_cache=files.join(output, "embeddings"),
            overwrite=options.overwrite,
        )
        self._trained, self._scored = cache(self._train), cache(self._score)

    def check(self, setups: set[Setup]) -> None:
        """Look up the models and load the word vectors of every system to reproduce, so that a missing one fails early.

        This runs before any training.
        """
        setups = {Setup(DEFAULT_SYSTEM) if setup.system in BEST_VARIANTS else setup for setup in setups}
        for setup in sorted(setups, key=str):
            for system in {setup.system, setup.training.system if setup.training else setup.system}:
                choices = self._choices(system, context=setup.context)
                for stage in named_system(system, choices, preset_reading=bool(setup.training)).stages:
                    if stage.vectors:
                        load_vectors(stage.vectors)

    def part(self, row: Row, column: str, split: Split) -> Part:
        """Train and score the system behind one cell of a paper's table, and return its answers for this fold and seed.

        Training and scoring that an earlier cell has done are not repeated.
        """
        trained_on, scored_on = COLUMNS[column]
        if row.setup.system in BEST_VARIANTS:
            trained_on = _BOTH
        training = row.setup.training
        run = self._scored(row.setup, trained_on if training else None, split)
        unchanged = []
        if training:
            _, description = self._trained(training, trained_on)
            unchanged = [stage["name"] for stage in description.get("stages", []) if not stage["kept_step"]]
        return part_of(run, self.data.file(split, scored_on), self.data.labels(split, scored_on), row.branch, unchanged)

    def _train(self, training: PaperTraining, subtask: str) -> tuple[str, dict[str, Any]]:
        """Train a system that a paper's table needs, and return its folder and the content of its system.json.

        For one subtask, that is a single system. For both subtasks together, it is the ensemble of `--preset best`,
        whose masked LM is fine-tuned first.
        """
        log.info("Training %s for %s.", training, "both subtasks" if subtask == _BOTH else f"subtask {subtask}")
        chosen = _given(self._options, ("top_layers", "epochs", "holdout"))
        chosen |= {"dev_rows": 0, "seed": self._seed}
        if subtask == _BOTH:
            system, recipe = DEFAULT_SYSTEM, best_recipe(chosen)
        else:
            system = training.system
            if is_head(system):
                chosen.pop("top_layers", None)
            recipe = recipe_for(system, self._options.preset, **chosen)
        # No row that it may be scored on is trained on, whichever tables are asked for this time.
        scored = {Split.DEV, Split.TEST} | {table.split for table, row in _rows() if row.setup.training == training}
        systems = files.join(self._folder, "systems")
        tuning = build(
            FineTuneOptions,
            *(self._options.execution, self._storage, self._choices(system, similarity=training.similarity)),
            system=system,
            train=[file for name in SUBTASKS if subtask in (name, _BOTH) for file in self.data.training_files(name)],
            dev=self.data.files(*sorted(scored - {self.data.training})),
            output=files.join(systems, f"{training}-{subtask}"),
            recipe=recipe,
        )
        if tuning.workers:
            tuning = replace(tuning, workers=min(tuning.workers, tuning.smallest_batch))
        if subtask != _BOTH:
            return tuning.output, train(tuning)
        blending: dict[str, Any] = BEST_BLENDING | BEST_VARIANTS[training.system]
        return tuning.output, train_best(EnsembleConfig(tuning, **blending), files.join(systems, "best-members"))

    def _score(self, setup: Setup, trained_on: str | None, split: Split) -> str:
        """Run a scoring job for one system of the papers' tables, and return the folder of its results.

        The system is trained first if it needs that. The job reads each file of the data split that a chosen cell of
        the tables needs.
        """
        folder = self._trained(setup.training, trained_on)[0] if setup.training and trained_on else None
        if folder and setup.training and setup.training.system == setup.system:
            system, choices = folder, ModelChoices()
        else:
            system, choices = setup.system, self._choices(setup.system, context=setup.context)
            if not named_system(system, choices, preset_reading=bool(folder)).summarizer:
                choices = replace(choices, summarizer=None, prompt=None)  # the job would warn that they are unused
            if folder:  # one stage of a trained system, which reads what it was trained to
                choices = replace(choices, model=files.join(folder, setup.subfolder), **self._reading(system))
        subtasks = {
            COLUMNS[column][1]
            for table, row in _rows()
            if row.setup == setup and self.data.scored_for(table.split) is split
            for column in self._options.columns_of(row)
            if trained_on in (None, _BOTH, COLUMNS[column][0])
        }
        name = "-".join(filter(None, (str(setup), trained_on, "on", split)))
        log.info("Scoring %s.", name)
        output = files.join(self._folder if trained_on else self._untrained_folder, "runs", name)
        inputs = {self.data.file(split, subtask) for subtask in subtasks}
        with suppress(RecamError):  # the files of earlier --subtasks stay inputs, or they would count as gone
            inputs |= {*FinishedRun.open(output).sources} & {*self.data.files(split)}
        shared = self._options.execution, self._storage, choices
        scoring = build(ScoreOptions, *shared, inputs=sorted(inputs), output=output, system=[system])
        score_as_step(replace(scoring, prune=scoring.overwrite))
        return output

    def _reading(self, system: str) -> dict[str, Any]:
        """Return the kind of context, such as a summary, and the token limit that a one-stage system trains with.

        Both come from the chosen preset.
        """
        [stage] = named_system(system, self._choices(system), preset_reading=True).stages
        return {"context": stage.context, "max_tokens": stage.max_tokens}

    def _choices(self, system: str, **overrides: Any) -> ModelChoices:
        """Return the command line's model choices that apply to a system, with `overrides` on top."""
        role = stages_of(system)[0].model
        model = getattr(self._options, role if role == "model" else f"{role}_model")
        return replace(for_member(system, self._options.choices), model=model, **overrides)


def _given(options: ReproduceOptions, names: Iterable[str]) -> dict[str, Any]:
    """Return the value of each option in `names` that the user has set."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _rows() -> Iterator[tuple[Table, Row]]:
    """Yield every row of the papers' result tables that recam can reproduce, each with its table."""
    return ((table, row) for table in _TABLES for row in table.rows)
