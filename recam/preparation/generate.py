"""This module runs `recam data generate`, a Ray Data job that makes shards of questions from passages."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from recam.cluster.actors import run_tasks
from recam.cluster.job_context import open_job
from recam.cluster.paths import shared_paths
from recam.cluster.placement import Placement, place
from recam.core.digests import digest
from recam.core.errors import UsageError
from recam.core.formats import StageSpec
from recam.core.imports import importing
from recam.core.options import GenerateOptions
from recam.core.records import Passage, Question, Rejection
from recam.core.text_keys import keys_of, text_key
from recam.core.wording import counted
from recam.inference.choose import named_system
from recam.inputs.columns import Columns
from recam.inputs.shards import OutputFolder, list_shards
from recam.inputs.slices import Slice, SliceReader, cut, read_shard
from recam.inputs.survey import require_named_columns
from recam.outputs.question_folder import OWN_FILES, QuestionFolder, stored_models
from recam.outputs.slices.names import list_slices
from recam.preparation.sentences import sentence_and_rest
from recam.storage import swap

_EXAMPLES = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _GenerateConfig:
    options: GenerateOptions
    stage: StageSpec
    excluded: set[str]  # the keys of the rows of --dev
    repeats: set[tuple[str, int]]  # by source and row
    folder: QuestionFolder
    paths: list[str]
    placement: Placement


def generate(options: GenerateOptions) -> dict[str, Any]:
    """Generate fill-in-the-gap questions from the input's passages on Ray, and publish them as Parquet shards.

    Rows that an earlier run has finished are not done again. Return the counts of questions and passages, and a few
    examples.
    """
    with open_job(options.output, options) as context:
        output = context.output
        known = stored_models(output)
        shards = list_shards(options.inputs, OutputFolder(output, OWN_FILES), form=options.row_format)
        choices = replace(options.choices, context="none")
        [stage] = named_system("mlm", choices, [] if options.overwrite else known).stages
        excluded = _dev_keys(options, output)
        settings: dict[str, Any] = {
            "per_passage": options.per_passage,
            "seed": options.seed,
            "dev": digest(sorted(excluded)),
        }
        columns = Columns(options.row_format, "passages and summaries")
        require_named_columns(shards, columns)
        if form := columns.format.model_dump(mode="json", exclude_defaults=True):
            settings["row_format"] = form
        lease = context.lock(swap.HIDDEN_STAGING)
        folder = QuestionFolder(output, digest([stage.fingerprint, settings]), shards)
        swap.require_replaceable(output, folder.conflicts(), options.overwrite)
        parts = [part for shard in shards for part in cut(shard, columns)]
        if missing := folder.missing(parts):
            # Finished slices go first, since the questions that they have written cannot be taken back as repeats.
            unfinished = {(part.shard, part.index) for part in missing}
            repeats = _repeats(sorted(parts, key=lambda part: (part.shard, part.index) in unfinished))
            with context.connected(), shared_paths([output], [stage.model], [shard.uri for shard in shards]) as paths:
                placement = place(options.execution)
                log.info(
                    "Making questions from %s on %s.", counted(sum(part.rows for part in missing), "passage"), placement
                )
                config = _GenerateConfig(options, stage, excluded, repeats, folder, paths, placement)
                run_tasks(
                    [(part, part.rows) for part in missing], partial(_Generator, config), placement, options.execution
                )
        context.supervisor.let_finish()
        questions, unused, rejection = folder.count(parts)
        cause = "The input holds no rows."
        if rejection:
            cause = f"One is row {rejection.row} of {rejection.source}: {rejection.reason}."
        if not questions:
            raise UsageError(f"No passage gave a question. {cause}")
        folder.publish(parts, {"model": stage.model.model_dump(), **settings}, options.overwrite, lease.require)
        examples = _examples(output)
    if rejection:
        log.warning("%s gave no question, as %s lists. %s", counted(unused, "passage"), folder.rejected, cause)
    read = sum(part.rows for part in parts)
    passages = {"read": read, "used": read - unused, "unused": unused}
    return {"output": output, "questions": questions, "passages": passages, "examples": examples}


def _repeats(parts: list[Slice]) -> set[tuple[str, int]]:
    """Return the source and row of each passage whose summary or first sentence an earlier passage has too."""
    reader, seen, repeats = SliceReader(), set[str](), set()
    for row in (row for part in parts for piece in reader.read_passages(part) for row in piece):
        if isinstance(row, Passage) and (sentence := sentence_and_rest(row)[0]):
            key = text_key(sentence)
            if key in seen:
                repeats.add((row.source, row.row))
            seen.add(key)
    return repeats


def _examples(output: str) -> list[dict[str, Any]]:
    rows = (row for shard in list_slices(output).values() for row in read_shard(shard, None))
    shown = islice((row for row in rows if isinstance(row, Question)), _EXAMPLES)
    return [{"question": row.text, "options": list(row.options), "label": row.label} for row in shown]


def _dev_keys(options: GenerateOptions, output: str) -> set[str]:
    """Return the hashes of the texts in the evaluation rows of --dev, from which no question may be generated.

    Raise UsageError if one of those rows cannot be read.
    """
    shards = list_shards(options.dev, OutputFolder(output, OWN_FILES), form=options.row_format)
    rows = [row for shard in shards for row in read_shard(shard, None, Columns(options.row_format))]
    bad = next((row for row in rows if isinstance(row, Rejection)), None)
    if bad:
        raise UsageError(
            f"The passage in row {bad.row} of {bad.source} could not be kept out, since {bad.reason}. Mend that row."
        )
    return keys_of(row for row in rows if isinstance(row, Question))


class _Generator:
    """A `_Generator` is the worker of the job: it loads the model once, and writes each slice's questions."""

    def __init__(self, config: _GenerateConfig) -> None:
        with importing():
            from recam.cluster.worker import start_worker  # the driver imports this module, and needs no torch
        from recam.preparation.question_maker import QuestionMaker

        options = config.options
        scorer = start_worker(options.execution, config.placement, None, config.paths)
        self._maker = QuestionMaker(scorer.stage(config.stage, None), options.per_passage, options.seed)
        self._config, self._reader = config, SliceReader()

    def __call__(self, part: Slice) -> None:
        made: list[Question | Rejection] = []
        for piece in self._reader.read_passages(part):
            rows = [self._unless_seen(row) if isinstance(row, Passage) else row for row in piece]
            made += self._maker.make([row for row in rows if isinstance(row, Passage)])
            made += [row for row in rows if isinstance(row, Rejection)]
        self._config.folder.write(part, made)

    def _unless_seen(self, passage: Passage) -> Passage | Rejection:
        """Return the passage if questions may be generated from it, or else a rejection that says why not.

        It is rejected if it repeats an earlier passage, or occurs among the evaluation rows of --dev.
        """
        if (passage.source, passage.row) in self._config.repeats:
            return passage.rejected("an earlier passage has the same summary or first sentence")
        is_new = self._config.excluded.isdisjoint(map(text_key, (passage.text, passage.summary)))
        return passage if is_new else passage.rejected("the passage or its summary also occurs in --dev")
