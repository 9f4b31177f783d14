"""Define `recam predict` and `recam explain`, which answer one question without Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from recam.cli.command import command
from recam.core.errors import UsageError
from recam.core.flags import Count, Flag, Location, ending_in
from recam.core.formats import FORMAT_VERSION
from recam.core.imports import importing
from recam.core.options import LoadOptions
from recam.core.records import Question
from recam.report.explanation import explanation_page, print_explanation, print_prediction


@dataclass(frozen=True)
class QuestionOptions:
    file: Annotated[Location | None, Flag("Take the question from this file.", "[FILE]", is_argument=True)] = None
    row: Annotated[Count | None, Flag("The row in FILE, from 0.", "N")] = None
    gap_number: Annotated[Count | None, Flag("For a row with many gaps: which one, from 0.", "N")] = None
    passage: Annotated[str, Flag("Without a file: the passage.", "TEXT")] = ""
    question: Annotated[str, Flag("Without a file: the question, with one @placeholder.", "TEXT")] = ""
    option: Annotated[Sequence[str], Flag("Without a file: an option. Repeat it for each.", "WORD")] = ()

    def read(self, options: LoadOptions) -> Question:
        """Return the question that the flags give, either as a row of a file or typed out."""
        if self.file:
            is_valid = not (self.passage or self.question or self.option)
        else:
            is_valid = bool(self.question) and self.row is None and self.gap_number is None
        if not is_valid:
            raise UsageError("Give either FILE and --row, or --passage, --question and an --option for each option.")
        from recam.inputs.questions import stored_question, typed_question

        if self.file:
            return stored_question(self.file, self.row or 0, self.gap_number, options.subtask, options.row_format)
        return typed_question(self.passage, self.question, list(self.option), options.subtask, options.row_format.gap)


@command(print_prediction)
def predict(asked: QuestionOptions, options: LoadOptions) -> dict[str, Any]:
    """Answer one question, without Ray.

    Example: recam predict --passage 'The roof is still open.' --question 'Repairs face a @placeholder.'
    --option delay --option debate
    """
    question = asked.read(options)
    with importing():
        from recam.inference.predict import in_this_process  # after the checks, since it is slow to import

    [(_, answer)] = in_this_process(options).answer_all([question])
    known = {"format_version": FORMAT_VERSION, "options": question.options, "label": question.label}
    return known | answer.columns(question)


@command(print_explanation, omit="reread_below min_confidence device precision tuned_gpu")
def explain(
    asked: QuestionOptions,
    options: LoadOptions,
    html: Annotated[
        str | None, ending_in(".html", ".htm"), Flag("Also write the explanation as a web page.", "FILE")
    ] = None,
) -> dict[str, Any]:
    """Answer one question without Ray, and show how much each word mattered.

    Example: recam explain Task_1_dev.jsonl --row 12 --html row12.html
    """
    question = asked.read(options)
    with importing():
        from recam.inference.explain import explain
    from recam.storage import files

    explanation, system = explain(question, options)
    if html:
        files.write(files.normalize(html), explanation_page(explanation, system.describe()))
    return explanation
