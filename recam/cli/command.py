"""A command's flags, from the declaration of its options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from recam.cli import console
from recam.cli.config_file import CONFIG
from recam.core.flags import Flag, as_flag, build, checked

Command = Callable[..., Any]
Show = Callable[[dict[str, Any]], None]

_JSON = Parameter("json", Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, Flag("Print JSON.")])


def command(
    show: Show | None = None, show_for: Callable[..., Show] | None = None, resumes: bool = False, omit: str = ""
) -> Callable[[Command], Command]:
    """The function takes dataclasses of options, or single ones, and returns what `show` or --json prints.

    `show_for` gets the function's arguments, and gives `show`. `omit` names the fields that are no flags here.
    """

    def decorate(function: Command) -> Command:
        own = inspect.signature(function).parameters.values()
        groups: dict[str, Any] = {one.name: one.annotation for one in own if is_dataclass(one.annotation)}
        each = (inspect.signature(one.annotation).parameters.values() if one.name in groups else [one] for one in own)
        declared = {one.name: one for some in (*each, [_JSON]) for one in some if one.name not in omit.split()}

        def run(config: Any = None, **given: Any) -> None:
            try:
                values = checked(declared, given, lambda name: _flag(declared[name]).name or as_flag(name))
                if config and "column" in config:  # a flag overrules the file for its own field alone
                    values["column"] = (
                        checked(declared, {"column": config["column"]}, as_flag)["column"] | values["column"]
                    )
                arguments = {one.name: values[one.name] for one in own if one.name in values}
                arguments |= {name: build(kind, SimpleNamespace(**values)) for name, kind in groups.items()}
                printer = console.print_json if values.get("json") else show_for(**arguments) if show_for else show
                assert printer
                console.run(lambda: function(**arguments), printer, values.get("verbose", False), resumes)
            except (Exception, KeyboardInterrupt) as error:
                if given.get("json") and not isinstance(error, BrokenPipeError):
                    console.print_failure(error)
                raise

        run.__name__, run.__doc__ = function.__name__, function.__doc__
        flags = [*(_for_typer(one, bool(groups)) for one in declared.values()), *[CONFIG] * bool(groups)]
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(parameter: Parameter) -> Flag:
    return next(one for one in get_args(parameter.annotation) if isinstance(one, Flag))


def _for_typer(parameter: Parameter, has_config: bool) -> Parameter:
    """Typer passes text on as it is, and None for a flag that is not given."""
    flag, default, kind = _flag(parameter), parameter.default, parameter.annotation
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    if kind is not bool and get_origin(kind) is not Literal:
        kind = list[str] if get_origin(kind) is Sequence else str
    is_told = default and default is not Parameter.empty and "By default" not in flag.help
    told = f" By default {'on' if default is True else default}." * bool(is_told)
    shown: dict[str, Any] = {"help": flag.help + told, "metavar": flag.metavar}
    absent, name = ... if default is Parameter.empty else None, flag.name or as_flag(parameter.name)
    if flag.is_argument:
        described = typer.Argument(absent, show_default=False, **shown)
    else:
        may_be_on = default is not False or (has_config and parameter is not _JSON)
        names = f"{name}/--no-{name[2:]}" if kind is bool and may_be_on else name
        described = typer.Option(absent, names, show_default=False, **shown)
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=described, annotation=kind)
