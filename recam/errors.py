"""Errors that we expect. Each message gives the cause and the remedy, and is shown without a traceback."""


class RecamError(Exception):
    """The job failed."""

    exit_code = 1


class UsageError(RecamError):
    """The command or its input is wrong."""

    exit_code = 2


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
