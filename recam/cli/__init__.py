"""Define the `recam` command. Each subcommand imports Ray and torch only when it runs, so that --help is instant."""

import atexit
import gc
import io
import sys
from functools import cache
from typing import Annotated, Any

import typer

from recam.cli.cluster import cluster
from recam.cli.config_file import ConfigError
from recam.cli.console import print_failure
from recam.cli.data import check, fetch, generate, shard
from recam.cli.experiments import bench, demo, reproduce, scale
from recam.cli.jobs import nightly, rollback, score, summarize, train, vacuum
from recam.cli.question import explain, predict
from recam.cli.results import analyze, compare, evaluate, report, status, submission
from recam.core.environment import VERSION
from recam.core.errors import RecamError, UsageError
from recam.report.terminal import printable


def _group(help: str, *commands: Any) -> typer.Typer:
    group = typer.Typer(help=help, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    for command in commands:
        group.command()(command)
    return group


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"recam {VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@cache
def commands() -> Any:
    """Build the tree of all recam's commands."""
    app = _group(
        "Pick the missing abstract word in a passage's summary (SemEval-2021 Task 4), on Ray.\n\nExample: recam demo",
        *(demo, train, score, summarize, nightly, status, rollback, vacuum, predict, explain),
        *(evaluate, compare, analyze, report, submission, reproduce, bench, scale, cluster),
    )
    app.callback()(_options)
    data = "Fetch the official files, check input files, turn them into even shards, or make questions."
    app.add_typer(_group(data, fetch, check, shard, generate), name="data")
    return typer.main.get_command(app)


def main(*command: str) -> None:
    """Run the command line, with the words of `command` before this process's arguments, and exit."""
    atexit.register(gc.freeze)  # or Python would spend a second on collecting what the system takes back anyway
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it, for letters that the locale lacks
    try:
        commands()([*command, *sys.argv[1:]], prog_name="recam")
    except RecamError as error:
        if "--json" in sys.argv and isinstance(error, ConfigError):  # no command has begun
            print_failure(error)
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except SystemExit as end:
        # Typer exits by itself when it refuses the arguments, and its error is then the exit's context.
        format_refusal = getattr(end.__context__, "format_message", None)
        if "--json" in sys.argv and format_refusal:
            print_failure(UsageError(format_refusal()))
        raise
