"""Make a command's flags from the declaration of its options."""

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
    """Turn a function into a Typer command, with a flag for each of its options, and print what it returns.

    A parameter of the function is one option, or a dataclass of options. `omit` names the fields that get no flag.
    Without --json, `show` prints the result, or else the printer that `show_for` makes from the function's arguments.
    """

    def decorate(function: Command) -> Command:
        parameters = inspect.signature(function).parameters
        groups: dict[str, Any] = {}
        declared: dict[str, Parameter] = {}
        for name, parameter in parameters.items():
            if is_dataclass(parameter.annotation):
                groups[name] = parameter.annotation
                declared |= inspect.signature(groups[name]).parameters
            else:
                declared[name] = parameter
        declared["json"] = _JSON
        declared = {name: parameter for name, parameter in declared.items() if name not in omit.split()}

        def run(config: Any = None, **given: Any) -> None:
            try:
                values = checked(declared, given, lambda name: _flag(declared[name]).name or as_flag(name))
                if config and "column" in config:  # a flag overrules the file for its own field alone
                    from_file = checked(declared, {"column": config["column"]}, as_flag)["column"]
                    values["column"] = from_file | values["column"]
                arguments = {name: values[name] for name in parameters if name in values}
                arguments |= {name: build(kind, SimpleNamespace(**values)) for name, kind in groups.items()}
                printer = show
                if values.get("json"):
                    printer = console.print_json
                elif show_for:
                    printer = show_for(**arguments)
                assert printer
                console.run(lambda: function(**arguments), printer, values.get("verbose", False), resumes)
            except (Exception, KeyboardInterrupt) as error:
                if given.get("json") and not isinstance(error, BrokenPipeError):
                    console.print_failure(error)
                raise

        run.__name__, run.__doc__ = function.__name__, function.__doc__
        has_config = bool(groups)
        flags = [_for_typer(parameter, has_config) for parameter in declared.values()]
        if has_config:
            flags.append(CONFIG)
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(parameter: Parameter) -> Flag:
    return next(metadata for metadata in get_args(parameter.annotation) if isinstance(metadata, Flag))


def _for_typer(parameter: Parameter, has_config: bool) -> Parameter:
    """Convert an option's declaration to the parameter that Typer makes its flag from.

    Typer then passes text on unconverted, and None for a flag that is not given.
    """
    flag, default, kind = _flag(parameter), parameter.default, _typer_type(parameter.annotation)
    absent = ... if default is Parameter.empty else None  # to Typer, ... means required
    shown: dict[str, Any] = {"help": _help_with_default(flag, default), "metavar": flag.metavar, "show_default": False}
    if flag.is_argument:
        described = typer.Argument(absent, **shown)
    else:
        name = flag.name or as_flag(parameter.name)
        # A switch needs a --no- form only if its default or a config file can turn it on.
        may_be_on = default is not False or (has_config and parameter is not _JSON)
        names = f"{name}/--no-{name[2:]}" if kind is bool and may_be_on else name
        described = typer.Option(absent, names, **shown)
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=described, annotation=kind)


def _typer_type(annotation: Any) -> Any:
    """Return the type that Typer is to parse for an option: a switch, a choice, a list of texts or one text."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    if annotation is bool or get_origin(annotation) is Literal:
        return annotation
    return list[str] if get_origin(annotation) is Sequence else str


def _help_with_default(flag: Flag, default: Any) -> str:
    """Return a flag's help, followed by its default unless that is empty or the help gives it already."""
    if not default or default is Parameter.empty or "By default" in flag.help:
        return flag.help
    return f"{flag.help} By default {'on' if default is True else default}."
