"""Read a command's flags from the YAML or JSON file of `--config`. They become defaults, so a flag overrules them."""

import json
from difflib import get_close_matches
from inspect import Parameter
from typing import Any

import typer

from recam.core.errors import RecamError, UsageError, first_line

_MOST_BYTES = 1 << 20
_UNSET = ("", "~", "null")  # YAML would also take NULL for none, which is how many a CSV writes its nulls
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ConfigError(UsageError):
    """A `ConfigError` says that the file of --config is unreadable or wrong."""


def _load(context: typer.Context, location: str | None) -> dict[str, Any]:
    """Read the file of --config, make its flags the command's defaults, and return them as a dict.

    Raise ConfigError for a key that is no flag of the command, or a value of the wrong form.
    """
    if location is None:
        return {}
    flags = {_plain(name): flag for flag in context.command.params for name in (*flag.opts, *flag.secondary_opts)}
    del flags["config"]
    context.default_map = defaults = {}
    for key, value in _entries(location):
        name = _plain(key)
        if name not in flags:
            similar = get_close_matches(name, flags, 1)
            hint = f" Is it {similar[0]}?" if similar else ""
            raise ConfigError(f"{location} has '{key}', which is no flag of this command.{hint}")
        flag = flags[name]
        if flag.name in defaults:
            raise ConfigError(f"{location} gives '{key}' twice. Keep one.")
        if value is None:
            continue
        if flag.multiple or flag.nargs == -1:
            value = value if isinstance(value, list) else [value]
        elif isinstance(value, list):
            if "..." not in (flag.metavar or ""):
                raise ConfigError(f"In {location}, '{key}' takes one value.")
            value = ",".join(value)
        if getattr(flag, "is_flag", False):
            if value.lower() not in _SWITCH:
                raise ConfigError(f"In {location}, '{key}' is '{value}'. Write true or false.")
            value = _SWITCH[value.lower()]
            if name in map(_plain, flag.secondary_opts):  # the key is the --no- form
                value = not value
        defaults[flag.name] = value
    return defaults


def _plain(name: str) -> str:
    return name.strip().lstrip("-").replace("_", "-").lower()


def _entries(location: str) -> list[tuple[str, Any]]:
    """Read a config file, and return its keys and values in order.

    Values stay the text that was written, as on the command line: YAML would read 1:30 as 90, and `no` as false.
    """
    import yaml

    from recam.storage import files, s3

    def text(node: Any) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise ConfigError(f"In {location}, line {node.start_mark.line + 1} is nested deeper than any flag is.")
        return node.value

    def joined_text(node: Any) -> str:
        return ",".join(map(text, node.value)) if isinstance(node, yaml.SequenceNode) else text(node)

    def flag_value(node: Any) -> str | list[str] | None:
        if isinstance(node, yaml.SequenceNode):
            return [text(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return [f"{text(key)}={joined_text(value)}" for key, value in node.value]
        return None if node.tag.endswith(":null") and node.value in _UNSET else node.value

    try:
        with s3.short_retries():
            file = files.stat(files.normalize(location))
            if not file:
                raise UsageError("there is no such file")
            if file.size > _MOST_BYTES:
                raise UsageError("it is over the limit of 1 MiB")
            content = files.read(file.uri)
        if location.lower().endswith(".json"):  # YAML takes neither its tabs nor its surrogate pairs
            content = json.dumps(json.loads(content), ensure_ascii=False).encode()
        root = yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, RecursionError, RecamError) as error:
        reason = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise ConfigError(f"The config {location} cannot be read: {reason:.300}.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{location} holds no flags. Write one on each line, such as `learning-rate: 3e-5`.")
    return [(text(key), flag_value(value)) for key, value in root.value]


_HELP = "Read flags from this YAML or JSON file. The command line overrules it."
_OPTION = typer.Option(None, "--config", help=_HELP, metavar="FILE", callback=_load, is_eager=True, show_default=False)
CONFIG = Parameter("config", Parameter.KEYWORD_ONLY, default=_OPTION, annotation=str)
