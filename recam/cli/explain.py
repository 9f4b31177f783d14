"""`recam explain` and `recam analyze`."""

from typing import Annotated

from typer import Argument, Option

from recam.cli import console, options
from recam.errors import UsageError
from recam.report.reasons import explanation_page, print_analysis, print_explanation
from recam.settings import ModelChoices, Preset


def explain(
    file: Annotated[str | None, Argument(metavar="[FILE]", help="Take the question from this file.")] = None,
    row: Annotated[int | None, Option(min=0, metavar="N", help="Its row there, from 0.")] = None,
    passage: Annotated[str, Option(metavar="TEXT", help="Without a file: the passage.")] = "",
    question: Annotated[str, Option(metavar="TEXT", help="Without a file: the question, with one @placeholder.")] = "",
    option: Annotated[
        list[str] | None, Option(metavar="WORD", help="Without a file: repeat it for each option.")
    ] = None,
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
    if (passage or question or option) if file else (row is not None or not question):
        raise UsageError("Give either FILE and --row, or --passage, --question and an --option for each option.")
    if html and not html.lower().endswith((".html", ".htm")):
        raise UsageError(f"--html takes a name that ends in .html, not '{html}'.")
    choices = ModelChoices(preset, model, context, summarizer, max_tokens, vectors=vectors)

    def work() -> console.Document:
        from recam.engine.explain import explain, stored_question, typed_question
        from recam.store import files

        asked = stored_question(file, row or 0) if file else typed_question(passage, question, option or [])
        explanation = explain(asked, system or [], choices, verbose)
        if html:
            files.write(files.normalize(html), explanation_page(explanation))
        return explanation

    console.run(work, print_explanation, as_json, verbose)


def analyze(
    results: Annotated[str, Argument(metavar="DIR", help="The output of `recam score`.")],
    show: Annotated[int, Option(min=0, metavar="N", help="How many mistakes to list, the surest first.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Give the top five's coverage, the accuracy of each branch, and the wrong rows with the words preferred.

    Example: recam analyze runs/cascade --show 20
    """

    def work() -> console.Document:
        from recam.analysis import analyze
        from recam.engine.locations import forbid_cloud_lookups
        from recam.store import files
        from recam.store.predictions import each_prediction

        forbid_cloud_lookups()
        return analyze(each_prediction(files.normalize(results)), show)

    console.run(work, print_analysis, as_json, verbose=False)
