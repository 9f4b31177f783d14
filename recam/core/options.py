"""Declare every option of scoring and training once. Its flag, Python keyword and help all come from here."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from recam.core.errors import UsageError
from recam.core.flags import (
    AboveZero,
    AtLeastZero,
    ColumnsByField,
    Count,
    Flag,
    Gap,
    Layers,
    Location,
    Locations,
    Name,
    Names,
    Positive,
    PromptText,
    RowsOrShare,
    Seconds,
    SeedList,
    Share,
    build,
)
from recam.core.formats import (
    Context,
    CsvEscape,
    FileType,
    Gates,
    LabelFormat,
    Loss,
    Precision,
    RowFormat,
    Schedule,
    Similarity,
)
from recam.core.presets import AGREEMENT, ASK_BELOW, Preset

Device = Literal["auto", "cpu", "gpu"]

Inputs = Annotated[Locations, Flag("Files, folders or globs, local or s3://.", "INPUT...", is_argument=True)]
OutputDir = Annotated[Location, Flag("A local folder or an s3:// URI.", "DIR")]
Systems = Annotated[
    Locations,
    Flag(
        "mlm (the default), electra, top5, top5-cosine, t5, likelihood, or a folder from `recam train`. "
        "Repeat it as 1=DIR and 2=DIR for a system per subtask.",
        "NAME|DIR",
    ),
]
Subtask = Annotated[Name | None, Flag("Put all rows in this subtask, whatever their field or path says.", "NAME")]
Overwrite = Annotated[bool, Flag("Replace output that recam made with other settings.")]
SummarizerName = Annotated[Location | None, Flag("A seq2seq model in place of the preset's.", "M")]
Prompt = Annotated[
    PromptText | None,
    Flag("The prompt for a summarizer or likelihood. It holds {passage}; \\n breaks a line.", "TEXT"),
]
SummaryCache = Annotated[Location | None, Flag("Cache summaries here to share them. By default in the output.", "DIR")]
KeepColumns = Annotated[
    Names | None, Flag("Copy these columns into the results and rejected rows; '*' means all.", "NAME,...")
]
Epochs = Annotated[Positive | None, Flag("Passes over the training rows. By default the system's.", "N")]
TopLayers = Annotated[
    Layers | None, Flag("Train only the top N layers and the head. By default the preset decides.", "N|all")
]
Holdout = Annotated[
    Annotated[Share, Field(lt=1)] | None,
    Flag("The share of training rows to hold out, up to 1,000 rows. By default 0.1; best: 0.15.", "SHARE"),
]
Seed = Annotated[Count, Field(lt=2**32), Flag("Fixes every random choice.", "N")]
Seeds = Annotated[
    SeedList, Flag("Fixes every random choice. Several seeds train a system each. By default 0.", "N,...")
]
_PRESETS = (
    "paper: the papers' models, such as RoBERTa-large and Pegasus-XSum, and their recipe. "
    "large: those models, with recam's recipe. small: RoBERTa-base and T5-small."
)


@dataclass(frozen=True, kw_only=True)
class PassageOptions:
    """`PassageOptions` says how to read the input's files and columns. None means that a flag is not given."""

    column: Annotated[
        ColumnsByField | None,
        Flag("Read a field from this column: article=body, options=a,b,c. May be repeated.", "FIELD=NAME"),
    ] = None
    csv_escape: Annotated[CsvEscape | None, Flag("How a quoted cell escapes a quote. By default whichever fits.")] = (
        None
    )
    csv_null: Annotated[str | None, Flag("Read this cell value as empty, such as R's NA.", "TEXT")] = None
    file_type: Annotated[FileType | None, Flag("The type of files without an extension.")] = None

    @property
    def row_format(self) -> RowFormat:
        given = {name: getattr(self, name, None) for name in RowFormat.model_fields}
        return RowFormat(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class RowOptions(PassageOptions):
    gap: Annotated[Gap | None, Flag("What marks the gap in a question. By default @placeholder.", "TEXT")] = None
    label_format: Annotated[
        LabelFormat | None, Flag("How a label names its option. By default a number from 0, a letter or the text.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class CheckOptions(RowOptions):
    passages: Annotated[bool, Flag("Check rows as passages, not questions. A summary counts as a label.")] = False
    keep_columns: KeepColumns = None

    def __post_init__(self) -> None:
        if self.passages and (self.gap or self.label_format):
            raise UsageError("Passages have no gap and no label. Leave out --gap and --label-format, or --passages.")


@dataclass(frozen=True, kw_only=True)
class SystemOptions:
    """`SystemOptions` chooses the models and what they read. None leaves that to the preset, system or folder."""

    preset: Annotated[Preset, Flag(_PRESETS)] = "paper"
    model: Annotated[
        Location | None, Flag("A hub NAME or NAME@REVISION, a folder or a URI, in place of the preset's model.", "M")
    ] = None
    context: Annotated[Context | None, Flag("What the model reads with the question. By default the system's.")] = None
    summarizer: SummarizerName = None
    prompt: Prompt = None
    vectors: Annotated[
        Location | None, Flag("The spaCy pipeline of top5-cosine. By default en_core_web_md.", "NAME|DIR")
    ] = None
    max_tokens: Annotated[
        Positive | None, Flag("Cut the context, never the question, until both fit in N tokens.", "N")
    ] = None

    @property
    def choices(self) -> "ModelChoices":
        return build(ModelChoices, self)


@dataclass(frozen=True, kw_only=True)
class RereadOption:
    reread_below: Annotated[
        Share | None,
        Flag("Read 128 tokens first, and the rest only below this confidence. A few answers change.", "SHARE"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FastOptions:
    fast: Annotated[
        bool, Flag("Answer from a cheap pass where it is sure enough, as learnt and audited on sampled rows.")
    ] = False
    agreement: Annotated[
        Share | None,
        Flag("For --fast: the share of answers that must equal the exact pass's. By default 97%.", "SHARE"),
    ] = None

    @property
    def promised_agreement(self) -> float | None:
        """Return the share of answers that --fast must keep equal to the exact pass's, or None without --fast.

        Raise UsageError if --agreement is out of range, or is given without --fast.
        """
        if self.agreement is None:
            return AGREEMENT if self.fast else None
        if not self.fast:
            raise UsageError("--agreement is the promise of --fast. Add --fast.")
        if not 0.5 <= self.agreement <= 0.999:
            raise UsageError("--agreement is from 50% to 99.9%. For the exact pass's answers, leave out --fast.")
        return self.agreement


@dataclass(frozen=True, kw_only=True)
class SampleOptions(FastOptions):
    """`SampleOptions` holds the options of --fast, with the rows that Python code gives it to learn from."""

    sample: Any = None


@dataclass(frozen=True, kw_only=True)
class _SimilarityOption:
    similarity: Annotated[Similarity | None, Flag("How bert-s compares vectors. By default dot.")] = None


@dataclass(frozen=True, kw_only=True)
class ModelChoices(_SimilarityOption, RereadOption, SystemOptions):
    """`ModelChoices` holds all the options that shape a system."""


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(RowOptions, RereadOption, SystemOptions):
    min_confidence: Annotated[Share | None, Flag("Abstain if the answer's probability is below this.", "SHARE")] = None
    subtask: Subtask = None


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: Annotated[Device, Flag("auto uses GPUs if the cluster has or can add any.")] = "auto"
    precision: Annotated[Precision, Flag("auto is bf16 where the hardware has it, else fp32.")] = "auto"
    tuned_gpu: Annotated[bool, Flag("On a GPU, use recam's own layers and beam search, not Transformers'.")] = True
    verbose: Annotated[bool, Flag("Show what Ray and Transformers print.")] = False

    @property
    def execution(self) -> "ExecutionOptions":
        return build(ExecutionOptions, self)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(DeviceOptions):
    workers: Annotated[
        Positive | None, Flag("By default one per GPU, or else per node; fewer for a small training batch.", "N")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(WorkerOptions):
    """`ExecutionOptions` says where a job runs, and for how long."""

    max_wait: Annotated[
        Seconds,
        Flag("Give up if all workers lack nodes or weights for this long. By default 30m.", "TIME"),
    ] = 1800
    deadline: Annotated[Seconds | None, Flag("Stop after this long, such as 6h. The same command resumes.", "TIME")] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    summary_cache: SummaryCache = None
    embedding_cache: Annotated[
        Location | None, Flag("Cache the frozen vectors of bert-s, bert-c and mlp here to share them.", "DIR")
    ] = None
    overwrite: Overwrite = False


@dataclass(frozen=True, kw_only=True)
class RunOptions(ExecutionOptions):
    """`RunOptions` holds the options that scoring and summarizing share, as runs over shards."""

    keep_columns: KeepColumns = None
    prune: Annotated[bool, Flag("Remove the results of shards that are gone.")] = False
    retry_rejected: Annotated[bool, Flag("Try the rejected rows again.")] = False
    accept: Annotated[bool, Flag("Publish what a gate or a rollback has held back.")] = False
    limit: Annotated[Positive | None, Flag("Try N rows, and write them to sample/ in the output.", "N")] = None
    dry_run: Annotated[bool, Flag("Say what the run would do and how long it would take, and stop.")] = False
    hourly_price: Annotated[AboveZero | None, Flag("One worker's price, for the cost in --dry-run.", "X")] = None
    max_rejected: Annotated[
        RowsOrShare | None, Flag("Hold the new rows, and exit with 3, if more are rejected: 1% or 100.", "SHARE|N")
    ] = None
    max_lost: Annotated[
        Share | None, Flag("Hold a shard, and exit with 3, if it loses more of its rows. By default 50%.", "SHARE")
    ] = None
    nightly: bool = False  # the command `recam nightly`

    @property
    def gates(self) -> Gates:
        return build(Gates, self)

    def __post_init__(self) -> None:
        for name in ("prune", "accept", "retry_rejected", "dry_run", "nightly"):
            if self.limit and getattr(self, name):
                raise UsageError(f"--limit tries a sample afresh, and does not go with {name.replace('_', '-')}.")
        if self.hourly_price and not self.dry_run:
            raise UsageError("--hourly-price is for an estimate. Add --dry-run.")


@dataclass(frozen=True)
class ScoreOptions(RunOptions, StorageOptions, FastOptions, AnswerOptions):
    inputs: Inputs
    output: OutputDir
    system: Systems = ()
    _: KW_ONLY
    min_accuracy: Annotated[Share | None, Flag("Hold the new rows if their accuracy is below this.", "SHARE")] = None
    max_drop: Annotated[
        Share | None, Flag("Hold the new rows if accuracy, or else confidence, drops by more than this.", "SHARE")
    ] = None


@dataclass(frozen=True)
class SummarizeOptions(RunOptions, PassageOptions):
    inputs: Inputs
    output: OutputDir
    _: KW_ONLY
    preset: Annotated[Preset, Flag("paper and large: Pegasus-XSum. small: T5-small.")] = "paper"
    summarizer: SummarizerName = None
    prompt: Prompt = None
    min_length: Annotated[Count | None, Flag("The fewest tokens in a summary. By default the model's.", "N")] = None
    max_length: Annotated[Positive | None, Flag("The most tokens in a summary. By default the model's.", "N")] = None
    beams: Annotated[
        Annotated[int, Field(ge=1, le=32)] | None, Flag("The beam width, up to 32. By default the model's.", "N")
    ] = None
    summary_cache: SummaryCache = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_length or 0) > (self.max_length or math.inf):
            raise UsageError("--min-length is above --max-length. Change either.")


ShardJobOptions = ScoreOptions | SummarizeOptions


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """`RecipeOptions` holds the hyperparameters of training that the user gave. None leaves one to the system."""

    loss: Annotated[
        Loss | None, Flag("For mlm: what the right word competes with. The default depends on the preset and the rows.")
    ] = None
    label_smoothing: Annotated[
        Share | None, Flag("For --loss options: the share of the target to spread over all options.", "SHARE")
    ] = None
    hard_negatives: Annotated[
        Annotated[int, Field(ge=0, le=100)] | None,
        Flag("For --loss options: add the model's N likeliest other words as wrong options.", "N"),
    ] = None
    pretraining_epochs: Annotated[
        Count | None, Flag("For mlm: first spend N extra epochs restoring random tokens of the rows' text.", "N")
    ] = None
    epochs: Epochs = None
    learning_rate: Annotated[AboveZero | None, Flag("The peak learning rate. By default the system's.", "X")] = None
    warmup: Annotated[Share | None, Flag("The share of steps over which the learning rate rises from 0.", "SHARE")] = (
        None
    )
    schedule: Annotated[Schedule | None, Flag("After the warm-up the rate stays, or falls to 0.")] = None
    weight_decay: Annotated[AtLeastZero | None, Flag("AdamW's weight decay, on matrices only.", "X")] = None
    clip_norm: Annotated[AtLeastZero | None, Flag("Clip the gradient's norm to X. 0 disables clipping.", "X")] = None
    max_steps: Annotated[Positive | None, Flag("End a stage after at most N steps.", "N")] = None
    patience: Annotated[
        Positive | None, Flag("End a stage after N consecutive evaluations without a better checkpoint.", "N")
    ] = None
    batch_size: Annotated[
        Positive | None, Flag("Examples per step, over all workers. By default the system's.", "N")
    ] = None
    top_layers: TopLayers = None
    dropout: Annotated[
        bool | None, Flag("With --no-dropout in fp32, any number of workers reach the same weights.")
    ] = None
    holdout: Holdout = None
    evaluations_per_epoch: Annotated[
        Positive | None, Flag("Each evaluation also writes a checkpoint. By default 2.", "N")
    ] = None
    dev_rows: Annotated[Count | None, Flag("Report on N sampled rows of --dev. By default all; best: none.", "N")] = (
        None
    )
    classifier_epochs: Annotated[Positive | None, Flag("For the cascade's second stage only.", "N")] = None
    classifier_learning_rate: Annotated[AboveZero | None, Flag("For the cascade's second stage only.", "X")] = None
    classifier_batch_size: Annotated[Positive | None, Flag("For the cascade's second stage only.", "N")] = None


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions:
    member: Annotated[
        Locations, Flag("For ensemble: a system to combine, the cheapest first. May be repeated.", "NAME[=M]|DIR")
    ] = ()
    ask_below: Annotated[
        Share | None,
        Flag(f"For ensemble: run later members only below this confidence. By default {ASK_BELOW}.", "SHARE"),
    ] = None
    in_passage: Annotated[bool | None, Flag("For ensemble: also learn from whether the passage holds an option.")] = (
        None
    )
    rarity: Annotated[bool | None, Flag("For ensemble: also learn from how rare an option is in English.")] = None
    temperature: Annotated[
        Annotated[float, Field(ge=0.1, le=10)] | None,
        Flag("For ensemble: divide the learnt weights by X. Higher is less sure. By default 1.", "X"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainingInputs(ExecutionOptions, StorageOptions, RowOptions, _SimilarityOption, SystemOptions):
    train: Annotated[Locations, Flag("Labelled rows. May be repeated.", "INPUT")]
    dev: Annotated[Locations, Flag("Rows to report on, and to keep out of training. May be repeated.", "INPUT")] = ()
    output: OutputDir
    subtask: Subtask = None
    extend: Annotated[
        bool, Flag("Continue training the output's finished system, to higher --epochs or --max-steps.")
    ] = False
    min_accuracy: Annotated[
        Share | None,
        Flag("Replace nothing, and exit with 3, if accuracy on --dev, or else held-out rows, is lower.", "SHARE"),
    ] = None


@dataclass(frozen=True)
class TrainOptions(EnsembleOptions, RecipeOptions, TrainingInputs):
    system: Annotated[
        str | None, Flag("A system's name, summarizer or ensemble. Omit it with --preset best.", "[SYSTEM]", True)
    ] = None
    _: KW_ONLY
    seed: Seeds = ()
    preset: Annotated[Literal[Preset, "best"], Flag(f"{_PRESETS} best: the most accurate ensemble.")] = "paper"  # type: ignore[assignment]


@dataclass(frozen=True)
class LoadOptions(DeviceOptions, AnswerOptions):
    system: Systems = ()


@dataclass(frozen=True)
class GenerateOptions(ExecutionOptions, RowOptions, SystemOptions):
    inputs: Inputs
    output: OutputDir
    dev: Annotated[Locations, Flag("Evaluation rows, whose passages are left out. May be repeated.", "INPUT")] = ()
    per_passage: Annotated[Positive, Flag("The most questions from one passage.", "N")] = 1
    seed: Seed = 0
    overwrite: Overwrite = False
