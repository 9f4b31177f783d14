"""The `recam` command. Each command imports Ray and torch only when it runs, so that --help is instant."""

import sys

import typer

from recam.cli.bench import bench
from recam.cli.data import data
from recam.cli.demo import demo
from recam.cli.question import explain, predict
from recam.cli.reproduce import reproduce
from recam.cli.results import analyze, compare, evaluate, report, submission
from recam.cli.scale import scale
from recam.cli.score import NIGHTLY_HELP, rollback, score
from recam.cli.train import train
from recam.core.errors import RecamError
from recam.report.terminal import printable

app = typer.Typer(
    help="Pick the missing abstract word in a passage's summary (SemEval-2021 Task 4), on Ray.\n\nExample: recam demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, train, score):
    app.command()(command)
app.command("nightly", help=NIGHTLY_HELP)(score)
for other in (rollback, predict, explain, evaluate, compare, analyze, report, submission, reproduce, bench, scale):
    app.command()(other)
app.add_typer(data, name="data")


def main(*command: str) -> None:
    """Run `command` with this process's arguments, and exit."""
    try:
        app([*command, *sys.argv[1:]], prog_name="recam")
    except RecamError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
