"""`recam predict` and `recam explain`, which answer one question without Ray."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from recam.api.options import LoadOptions, checked
from recam.api.predictor import settings_of
from recam.cli import console, options
from recam.core.errors import UsageError
from recam.core.settings import Device, ModelChoices, Precision, Preset
from recam.report.reasons import explanation_page, print_explanation, print_prediction

if TYPE_CHECKING:
    from recam.core.records import Question

File = Annotated[str | None, Argument(metavar="[FILE]", help="Take the question from this file.")]
Row = Annotated[int | None, Option(min=0, metavar="N", help="Its row there, from 0.")]
Passage = Annotated[str, Option(metavar="TEXT", help="Without a file: the passage.")]
Text = Annotated[str, Option(metavar="TEXT", help="Without a file: the question, with one @placeholder.")]
Choices = Annotated[list[str] | None, Option(metavar="WORD", help="Without a file: repeat it for each option.")]


def predict(
    command: typer.Context,
    file: File = None,
    row: Row = None,
    passage: Passage = "",
    question: Text = "",
    option: Choices = None,
    system: options.Systems = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    vectors: options.Vectors = None,
    max_tokens: options.MaxTokens = None,
    min_confidence: options.MinConfidence = None,
    subtask: options.Subtask = None,
    device: options.Device = Device.AUTO,
    precision: options.Precision = Precision.AUTO,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer one question, without Ray.

    Example: recam predict --passage 'The roof is still open.' --question 'Repairs face a @placeholder.'
    --option delay --option debate
    """
    flags = {name: value for name, value in options.keywords(command).items() if name in LoadOptions.__annotations__}
    given = checked(flags | {"min_confidence": options.share("--min-confidence", min_confidence)}, LoadOptions)

    def work() -> console.Document:
        asked = _asked(file, row, passage, question, option, subtask)
        settings, hardware = settings_of(system or [], given)
        from recam.inference.predict import in_this_process  # after the checks, since it is slow to import

        [(_, answer)] = in_this_process(settings, hardware).answer_all([asked])
        return {"format_version": 1, "options": asked.options, "label": asked.label, **answer.columns(asked)}

    console.run(work, print_prediction, as_json, verbose)


def explain(
    file: File = None,
    row: Row = None,
    passage: Passage = "",
    question: Text = "",
    option: Choices = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write the explanation as a page.")] = None,
    system: options.Systems = None,
    preset: options.Preset = Preset.PAPER,
    model: options.Model = None,
    context: options.Context = None,
    summarizer: options.Summarizer = None,
    vectors: options.Vectors = None,
    max_tokens: options.MaxTokens = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer one question without Ray, and show how much each word mattered.

    Example: recam explain Task_1_dev.jsonl --row 12 --html row12.html
    """
    options.require_suffix("--html", html, ".html", ".htm")
    choices = ModelChoices(preset, model, context, summarizer, max_tokens, vectors=vectors)

    def work() -> console.Document:
        asked = _asked(file, row, passage, question, option, None)
        from recam.inference.explain import explain
        from recam.storage import files

        explanation = explain(asked, system or [], choices, verbose)
        if html:
            files.write(files.normalize(html), explanation_page(explanation))
        return explanation

    console.run(work, print_explanation, as_json, verbose)


def _asked(
    file: str | None, row: int | None, passage: str, question: str, choices: list[str] | None, subtask: str | None
) -> "Question":
    if (passage or question or choices) if file else (row is not None or not question):
        raise UsageError("Give either FILE and --row, or --passage, --question and an --option for each option.")
    from recam.inputs.questions import stored_question, typed_question

    return (
        stored_question(file, row or 0, subtask) if file else typed_question(passage, question, choices or [], subtask)
    )
