"""Every option of scoring and training, declared once. Its flag, Python keyword and help all come from here."""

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
        "Repeat it as 1=DIR and 2=DIR for one system for each subtask.",
        "NAME|DIR",
    ),
]
Subtask = Annotated[Name | None, Flag("The subtask of all rows, whatever their field or path says.", "NAME")]
Overwrite = Annotated[bool, Flag("Replace what recam has made in the output with other settings.")]
SummarizerName = Annotated[Location | None, Flag("A seq2seq model in place of the preset's.", "M")]
Prompt = Annotated[
    PromptText | None,
    Flag("What a summarizer or likelihood reads, with {passage} in it and \\n for a line break.", "TEXT"),
]
SummaryCache = Annotated[
    Location | None, Flag("Keep summaries here, to share them. By default they are kept in the output.", "DIR")
]
KeepColumns = Annotated[
    Names | None, Flag("Carry these columns into the results and the rejected rows; '*' is all.", "NAME,...")
]
Epochs = Annotated[Positive | None, Flag("Passes over the training rows. Each system has its own default.", "N")]
TopLayers = Annotated[
    Layers | None, Flag("Train only the top N layers and the head. By default as the preset says.", "N|all")
]
Holdout = Annotated[
    Annotated[Share, Field(lt=1)] | None,
    Flag("The share of training rows that is held out, at most 1,000. By default 0.1; best: 0.15.", "SHARE"),
]
Seed = Annotated[Count, Field(lt=2**32), Flag("Fixes every random choice.", "N")]
Seeds = Annotated[SeedList, Flag("Fixes every random choice (0). With several, each is trained.", "N,...")]
_PRESETS = (
    "paper: the papers' models, such as RoBERTa-large and Pegasus-XSum, and their recipe. "
    "large: those models, with recam's recipe. small: RoBERTa-base and T5-small."
)


@dataclass(frozen=True, kw_only=True)
class PassageOptions:
    """How the input writes its rows. None is not given."""

    column: Annotated[
        ColumnsByField | None,
        Flag("Read a field from this column: article=body, options=a,b,c. May be repeated.", "FIELD=NAME"),
    ] = None
    csv_escape: Annotated[
        CsvEscape | None, Flag("What stands before a quote inside a quoted cell. By default, whichever fits.")
    ] = None
    csv_null: Annotated[str | None, Flag("A cell that is just this is empty, as NA from R.", "TEXT")] = None
    file_type: Annotated[FileType | None, Flag("The type of the files that have no extension.")] = None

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
    passages: Annotated[bool, Flag("The rows are passages, and no questions. One with a summary is labelled.")] = False
    keep_columns: KeepColumns = None

    def __post_init__(self) -> None:
        if self.passages and (self.gap or self.label_format):
            raise UsageError("Passages have no gap and no label. Leave out --gap and --label-format, or --passages.")


@dataclass(frozen=True, kw_only=True)
class SystemOptions:
    """None leaves the choice to the preset, the system or its folder."""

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
        Positive | None, Flag("Cut the context so that it and the question take N tokens. The question is kept.", "N")
    ] = None

    @property
    def choices(self) -> "ModelChoices":
        return build(ModelChoices, self)


@dataclass(frozen=True, kw_only=True)
class RereadOption:
    reread_below: Annotated[
        Share | None,
        Flag("Read 128 tokens first, and the rest only if less sure than this. It changes a few answers.", "SHARE"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FastOptions:
    fast: Annotated[
        bool, Flag("Stop at a short pass where that is sure enough, as learnt and audited on a sample of the rows.")
    ] = False
    agreement: Annotated[
        Share | None, Flag("For --fast: the share of answers that equal the exact pass's. By default 97%.", "SHARE")
    ] = None

    @property
    def promised_agreement(self) -> float | None:
        """The agreement that --fast is to keep, or None without --fast."""
        if self.agreement is None:
            return AGREEMENT if self.fast else None
        if not self.fast:
            raise UsageError("--agreement is the promise of --fast. Add --fast.")
        if not 0.5 <= self.agreement <= 0.999:
            raise UsageError("--agreement is from 50% to 99.9%. For the exact pass's answers, leave out --fast.")
        return self.agreement


@dataclass(frozen=True, kw_only=True)
class SampleOptions(FastOptions):
    """The options of --fast where Python code gives the rows to learn from."""

    sample: Any = None


@dataclass(frozen=True, kw_only=True)
class _SimilarityOption:
    similarity: Annotated[Similarity | None, Flag("For bert-s. By default dot.")] = None


@dataclass(frozen=True, kw_only=True)
class ModelChoices(_SimilarityOption, RereadOption, SystemOptions):
    """All that shapes a system."""


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(RowOptions, RereadOption, SystemOptions):
    min_confidence: Annotated[
        Share | None, Flag("Abstain where the answer's probability is lower: 0.95 or 95%.", "SHARE")
    ] = None
    subtask: Subtask = None


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: Annotated[Device, Flag("auto uses GPUs if the cluster has any, or can grow to.")] = "auto"
    precision: Annotated[Precision, Flag("auto is bf16 where the hardware has it, else fp32.")] = "auto"
    tuned_gpu: Annotated[bool, Flag("On a GPU, use recam's own layers and beam search, or else Transformers'.")] = True
    verbose: Annotated[bool, Flag("Show what Ray and Transformers print.")] = False

    @property
    def execution(self) -> "ExecutionOptions":
        return build(ExecutionOptions, self)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(DeviceOptions):
    workers: Annotated[
        Positive | None, Flag("By default one for each GPU, or else each node; fewer for a small training batch.", "N")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(WorkerOptions):
    """Where a job runs, and for how long."""

    max_wait: Annotated[
        Seconds,
        Flag("Give up if for so long no worker can work, for lack of nodes or weights. By default 30m.", "TIME"),
    ] = 1800
    deadline: Annotated[
        Seconds | None, Flag("Stop after so long, such as 90m or 6h. The same command then goes on.", "TIME")
    ] = None


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    summary_cache: SummaryCache = None
    embedding_cache: Annotated[
        Location | None, Flag("Keep the frozen vectors of bert-s, bert-c and mlp here, to share them.", "DIR")
    ] = None
    overwrite: Overwrite = False


@dataclass(frozen=True, kw_only=True)
class RunOptions(ExecutionOptions):
    """Of a run over shards, whatever it makes of each row."""

    keep_columns: KeepColumns = None
    prune: Annotated[bool, Flag("Remove the results of shards that are gone.")] = False
    retry_rejected: Annotated[bool, Flag("Try the rejected rows again.")] = False
    accept: Annotated[bool, Flag("Publish what a gate or a rollback has held back.")] = False
    limit: Annotated[Positive | None, Flag("Try N rows, and write them to sample/ in the output.", "N")] = None
    dry_run: Annotated[bool, Flag("Say what the run would do and how long it would take, and stop.")] = False
    hourly_price: Annotated[AboveZero | None, Flag("Of one worker, for the cost in --dry-run.", "X")] = None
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
        for name in ("prune", "accept", "retry_rejected", "dry_run", "nightly") if self.limit else ():
            if getattr(self, name):
                raise UsageError(f"--limit tries a sample afresh, and does not go with {name.replace('_', '-')}.")
        if self.hourly_price and not self.dry_run:
            raise UsageError("--hourly-price is for an estimate. Add --dry-run.")


@dataclass(frozen=True)
class ScoreOptions(RunOptions, StorageOptions, FastOptions, AnswerOptions):
    inputs: Inputs
    output: OutputDir
    system: Systems = ()
    _: KW_ONLY
    min_accuracy: Annotated[
        Share | None, Flag("Hold the new rows if their accuracy is lower: 0.8 or 80%.", "SHARE")
    ] = None
    max_drop: Annotated[
        Share | None, Flag("Hold them if their accuracy, or else confidence, is this far below the earlier.", "SHARE")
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
        Annotated[int, Field(ge=1, le=32)] | None, Flag("The width of the search, to 32. By default the model's.", "N")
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
    """None leaves the choice to the system."""

    loss: Annotated[Loss | None, Flag("For mlm: what the right word competes with. By default the vocabulary.")] = None
    label_smoothing: Annotated[
        Share | None, Flag("For --loss options: the share of the target that is spread over all options.", "SHARE")
    ] = None
    hard_negatives: Annotated[
        Annotated[int, Field(ge=0, le=100)] | None,
        Flag("For --loss options: the model's N likeliest other words count as wrong options too.", "N"),
    ] = None
    pretraining_epochs: Annotated[
        Count | None, Flag("For mlm: first learn to restore random tokens of the rows' text, for N more epochs.", "N")
    ] = None
    epochs: Epochs = None
    learning_rate: Annotated[AboveZero | None, Flag("At its peak. Each system has its own default.", "X")] = None
    warmup: Annotated[Share | None, Flag("The share of the steps over which the rate rises from 0.", "SHARE")] = None
    schedule: Annotated[Schedule | None, Flag("After the warm-up the rate stays, or falls to 0.")] = None
    weight_decay: Annotated[AtLeastZero | None, Flag("AdamW's, on matrices alone.", "X")] = None
    clip_norm: Annotated[AtLeastZero | None, Flag("Scale a longer gradient down to X. 0 is never.", "X")] = None
    max_steps: Annotated[Positive | None, Flag("End a stage after N steps, if its epochs take more.", "N")] = None
    patience: Annotated[
        Positive | None, Flag("End a stage after N evaluations in a row without a better checkpoint.", "N")
    ] = None
    batch_size: Annotated[
        Positive | None, Flag("Examples in a step, for all workers together. Each system has its own default.", "N")
    ] = None
    top_layers: TopLayers = None
    dropout: Annotated[bool | None, Flag("Without it, any number of workers reach the same weights in fp32.")] = None
    holdout: Holdout = None
    evaluations_per_epoch: Annotated[Positive | None, Flag("By default 2. Each also writes a checkpoint.", "N")] = None
    dev_rows: Annotated[Count | None, Flag("Report on a sample of --dev. By default all; best: none.", "N")] = None
    classifier_epochs: Annotated[Positive | None, Flag("For the cascade's second stage alone.", "N")] = None
    classifier_learning_rate: Annotated[AboveZero | None, Flag("For the cascade's second stage alone.", "X")] = None
    classifier_batch_size: Annotated[Positive | None, Flag("For the cascade's second stage alone.", "N")] = None


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions:
    member: Annotated[
        Locations, Flag("For ensemble: a system to combine, the cheapest first. May be repeated.", "NAME[=M]|DIR")
    ] = ()
    ask_below: Annotated[
        Share | None, Flag(f"For ensemble: run the later members only below this confidence ({ASK_BELOW}).", "SHARE")
    ] = None
    in_passage: Annotated[bool | None, Flag("For ensemble: also learn from whether the passage holds an option.")] = (
        None
    )
    rarity: Annotated[bool | None, Flag("For ensemble: also learn from how rare an option is in English.")] = None
    temperature: Annotated[
        Annotated[float, Field(ge=0.1, le=10)] | None,
        Flag("For ensemble: divide the learnt weights by X (1). Above 1 it is less sure.", "X"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainingInputs(ExecutionOptions, StorageOptions, RowOptions, _SimilarityOption, SystemOptions):
    train: Annotated[Locations, Flag("Labelled rows. May be repeated.", "INPUT")]
    dev: Annotated[Locations, Flag("Rows to report on, and to keep out of training. May be repeated.", "INPUT")] = ()
    output: OutputDir
    subtask: Subtask = None
    extend: Annotated[bool, Flag("Go on from the output's finished system, to higher --epochs or --max-steps.")] = False
    min_accuracy: Annotated[
        Share | None, Flag("Replace nothing, and exit with 3, if it is lower on --dev, or else held out.", "SHARE")
    ] = None


@dataclass(frozen=True)
class TrainOptions(EnsembleOptions, RecipeOptions, TrainingInputs):
    system: Annotated[
        str | None, Flag("A system's name, summarizer or ensemble. None with --preset best.", "[SYSTEM]", True)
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
