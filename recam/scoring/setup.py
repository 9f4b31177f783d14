"""A run's settings and shards follow from its options, and from what its output folder already holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from shlex import quote

from recam.core.errors import UsageError
from recam.core.flags import as_flag
from recam.core.formats import ANY_SUBTASK, RowFormat, ScoreSettings, SummarySettings, SystemSpec
from recam.core.options import ScoreOptions, ShardJobOptions
from recam.core.presets import PRESETS
from recam.inference.choose import choose_settings, choose_summarizer, trained_rows_by_subtask, without_vector_digests
from recam.inputs.columns import Columns, RowKind
from recam.inputs.sample import sample_of
from recam.inputs.shards import Listing, list_inputs
from recam.inputs.survey import require_named_columns
from recam.outputs.folder import OWN_FILES
from recam.outputs.locations import cache_folders, written_folders
from recam.outputs.state import Overview
from recam.storage.cache_files import Caches

# The keys of what each system was trained on, which only new work needs.
TrainedRows = Callable[[], dict[str, set[str]]]


@dataclass(frozen=True)
class Corpus:
    listing: Listing
    columns: Columns
    caches: Caches


def find_corpus(options: ShardJobOptions, output: str, stored: Overview) -> Corpus:
    """List a scoring run's input files, and return them with how their columns are read and where the caches are.

    `output` is the folder of a full run, even for a sample, so that the two share their summaries.
    """
    embedding_cache = options.embedding_cache if isinstance(options, ScoreOptions) else None
    caches = cache_folders(output, options.summary_cache, embedding_cache)
    earlier = stored.run.row_format if stored.run else RowFormat()
    form = options.row_format
    has_no_answers = stored.metrics and not stored.metrics["rows"]["scored"] and not stored.held
    if form != earlier and not options.limit and stored.has_work and not has_no_answers:
        form = _without_losses(options, earlier, output)
    listing = list_inputs(options.inputs, *written_folders(output, OWN_FILES, caches), form=form)
    of_passages: RowKind = "passages and summaries" if form.column.get("summary") else "passages"
    columns = Columns(form, "questions" if isinstance(options, ScoreOptions) else of_passages)
    if form != earlier:
        require_named_columns(listing.shards, columns)
    return Corpus(sample_of(listing, columns, options.limit) if options.limit else listing, columns, caches)


def choose(options: ShardJobOptions, folder: Overview) -> tuple[ScoreSettings, TrainedRows]:
    """Return a run's settings, and a function that reads which rows its systems were trained on."""
    stored = folder.run.settings if folder.run else None
    # A rerun keeps its hub revisions, so that a model's new commit cannot stop a nightly job.
    known = [model for model in stored.models if not (options.overwrite and model.on_hub)] if stored else []
    if not isinstance(options, ScoreOptions):
        summarizer = choose_summarizer(options.summarizer or PRESETS[options.preset].summarizer, options.prompt, known)
        systems = {ANY_SUBTASK: SystemSpec(name="summarizer", stages=(), summarizer=summarizer)}
        summaries = SummarySettings(min_length=options.min_length, max_length=options.max_length, beams=options.beams)
        return ScoreSettings(
            systems=systems, subtask=None, precision=options.precision, summaries=summaries, limit=options.limit
        ), dict
    settings = choose_settings(options, known)
    if stored and not options.overwrite and without_vector_digests(settings).fingerprint == stored.fingerprint:
        settings = without_vector_digests(settings)
    trained_rows = partial(trained_rows_by_subtask, options.system, settings.systems)
    return settings.model_copy(update={"limit": options.limit}), trained_rows


def _without_losses(options: ShardJobOptions, earlier: RowFormat, output: str) -> RowFormat:
    """Return how a rerun reads its input rows, by default keeping the same extra columns as the earlier run.

    It raises a `UsageError` if the rerun lacks a flag, such as --column, with which the earlier run read its rows.
    """
    form, earlier_flags = (
        options.row_format,
        earlier.model_dump(exclude_defaults=True, exclude={"column", "keep_columns"}),
    )
    lacking = [
        *(f"--column {field}={','.join(names)}" for field, names in earlier.column.items() if field not in form.column),
        *(
            f"{as_flag(name)} {quote(value)}"
            for name, value in earlier_flags.items()
            if getattr(options, name, "") is None
        ),
    ]
    if lacking:
        raise UsageError(
            f"The results in {output} were read with {' '.join(lacking)}. Pass that again, or give it another value."
        )
    return form.model_copy(update={"keep_columns": earlier.keep_columns}) if options.keep_columns is None else form
