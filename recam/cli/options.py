"""Flags that several commands share."""

import math
from typing import Annotated, Any

import typer
from typer import Argument, Option

from recam.api.options import seconds
from recam.core import settings
from recam.core.errors import UsageError


def _time(text: str) -> float:
    try:
        return seconds(text)
    except ValueError:
        raise typer.BadParameter(f"write a time such as 90s, 30m or 1h30m, not '{text}'.") from None


def _trimmed(name: str | None) -> str | None:
    return (name or "").strip() or None


Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs, local or s3://.")]
OptionalInputs = Annotated[
    list[str] | None, Argument(metavar="[INPUT...]", help="By default, made-up rows as long as those of the dev files.")
]
Systems = Annotated[
    list[str] | None,
    Option(
        metavar="NAME|DIR",
        help="mlm (the default), electra, top5, top5-cosine, t5, or a folder from `recam train`. "
        "Repeat as 1=DIR, 2=DIR for one each.",
    ),
]
Output = Annotated[str, Option(metavar="DIR", help="A local folder or an s3:// URI.")]
PRESET_HELP = "paper: large models, such as RoBERTa-large and Pegasus-XSum. small: RoBERTa-base, T5-small."
Preset = Annotated[settings.Preset, Option(help=PRESET_HELP)]
Model = Annotated[
    str | None,
    Option(metavar="M", help="In place of the one that the preset gives the system: hub name, folder or URI."),
]
Context = Annotated[
    settings.Context | None,
    Option(help="What the model reads with the question. Each system has its own default."),
]
Summarizer = Annotated[str | None, Option(metavar="M", help="A seq2seq model in place of the preset's.")]
SummaryCache = Annotated[
    str | None, Option(metavar="DIR", help="Keep summaries here, to share them between outputs and systems.")
]
EmbeddingCache = Annotated[
    str | None, Option(metavar="DIR", help="Keep the frozen vectors of bert-s, bert-c and mlp here, to share them.")
]
Vectors = Annotated[
    str | None, Option(metavar="NAME|DIR", help="The spaCy pipeline of top5-cosine. By default en_core_web_md.")
]
Epochs = Annotated[
    int | None, Option(min=1, metavar="N", help="Passes over the training rows. Each system has its own.")
]
TopLayers = Annotated[
    str | None, Option(metavar="N|all", help="Train only these layers and the head. paper: all. small: 4.")
]
MaxTokens = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Cut the context so that it and the question take this many tokens."),
]
RereadBelow = Annotated[
    str | None,
    Option(
        metavar="SHARE",
        help="Read 128 tokens first, and the rest only if less sure than this, say 0.9. Changes a few answers.",
    ),
]
MinConfidence = Annotated[
    str | None, Option(metavar="SHARE", help="Abstain where the answer's probability is lower: 0.95 or 95%.")
]
Results = Annotated[str, Argument(metavar="DIR", help="The output of `recam score`.")]
Subtask = Annotated[
    str | None,
    Option(metavar="NAME", callback=_trimmed, help="The subtask of all rows, whatever their field or path says."),
]
Workers = Annotated[
    int | None,
    Option(
        min=1, metavar="N", help="By default one for each GPU, or else each node; fewer for a small training batch."
    ),
]
Device = Annotated[settings.Device, Option(help="auto uses GPUs if the cluster has any, or can grow to.")]
Precision = Annotated[settings.Precision, Option(help="auto is bf16 where the hardware has it, else fp32.")]
TunedGpu = Annotated[
    bool,
    Option(help="On a GPU, use recam's own layers and search, which are checked at the start, or Transformers'."),
]
MaxWait = Annotated[
    float,
    Option(
        metavar="TIME", parser=_time, help="Give up if no worker can work for so long, for lack of nodes or weights."
    ),
]
Deadline = Annotated[
    float | None,
    Option(metavar="TIME", parser=_time, help="Stop after so long, such as 90m or 6h. The same command then goes on."),
]
MAX_WAIT: Any = f"{settings.Hardware.max_wait / 60:g}m"  # as it is typed
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that was made with other settings.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Verbose = Annotated[bool, Option("--verbose", help="Show what Ray and Transformers print.")]


def keywords(command: typer.Context) -> dict[str, Any]:
    """The command's arguments, for the Python function that takes the same. A flag that is not given is None."""
    return {name: None if value == () else value for name, value in command.params.items() if name != "as_json"}


def top_layers(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"--top-layers takes a number from 1, or 'all', not '{text}'.")
    return int(text)


def share(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    number = text.strip().removesuffix("%")
    try:
        value = round(float(number) / (100 if number != text.strip() else 1), 12)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise UsageError(f"{flag} takes a share from 0 to 1, or a percentage such as 5%, not '{text}'.")
    return value


def require_suffix(flag: str, name: str | None, *suffixes: str) -> None:
    """So that a slip cannot write over a file of another kind."""
    if name and not name.lower().endswith(suffixes):
        raise UsageError(f"{flag} takes a name that ends in {suffixes[0]}, not '{name}'.")
