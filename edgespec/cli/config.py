"""A command's flags from three places. The environment overrides the file, and the command line overrides both."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from edgespec.config.paths import user_path
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest

_PREFIX = "EDGESPEC_"
_WORDS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class _Parser(argparse.ArgumentParser):
    source = ""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"in {self.source}, {message}; correct it")


def resolve(add_arguments: Callable[[argparse.ArgumentParser], None], flags: Sequence[str]) -> argparse.Namespace:
    """Every value goes through the flag's own parser. The command must have --config, and may have --set."""
    add_arguments(parser := _Parser(add_help=False, allow_abbrev=False))
    actions = {action.dest: action for action in parser._actions}
    environment = {name: text for name in actions if (text := os.environ.get(_PREFIX + name.upper()))}
    layers = [(_PREFIX + name.upper(), {name: text}) for name, text in environment.items()]
    if named := parser.parse_args(flags).config or environment.get("config"):
        path = user_path(named)
        layers.insert(0, (str(path), _read(path, actions)))
    arguments = argparse.Namespace()
    for parser.source, values in layers:
        parser.parse_args([flag for name, value in values.items() for flag in _flags(actions[name], value)], arguments)
    return parser.parse_args(flags, arguments)


def _read(path: Path, actions: Mapping[str, argparse.Action]) -> dict[str, Any]:
    table = {key.replace("-", "_"): value for key, value in read_toml(path).items() if key != "format"}
    for name, value in table.items():
        if name not in actions or name == "config":
            raise UsageError(
                f"{path} has an unknown key {name[:80]!r}; {suggest(name, sorted(set(actions) - {'config'}))}"
            )
        # argparse would turn "--" into an empty list.
        if isinstance(value, list) or value == "--" or isinstance(value, dict) != (name == "set"):
            raise UsageError(f"in {path}, {name} is malformed; give {'a table' if name == 'set' else 'one value'}")
        # A file is looked for beside the configuration, wherever the daemon was started.
        if isinstance(value, str) and (actions[name].type is Path or value.endswith((".gguf", ".py"))):
            table[name] = path.parent / user_path(value)
    return table


def _flags(action: argparse.Action, value: Any) -> list[str]:
    flag = action.option_strings[0]
    if isinstance(value, dict):
        return [f"{flag}={key}={str(each).lower() if isinstance(each, bool) else each}" for key, each in value.items()]
    if isinstance(action, argparse.BooleanOptionalAction) and str(value).lower() in _WORDS:
        return [action.option_strings[not _WORDS[str(value).lower()]]]
    return [f"{flag}={str(value).lower() if action.choices else value}"]
