"""Merges a command's settings from a TOML file, the environment and the command line. Each overrides the one before.

Values from the file and the environment are rewritten as flags and parsed, so they get the same checks as real flags.
A list replaces the one before it. A table, such as the adapters, is overridden key by key.
"""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from edgespec.cli.options import comma_separated
from edgespec.config.paths import user_path
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest

_VARIABLE_PREFIX = "EDGESPEC_"
_TRUE_WORDS = ("true", "1", "yes")
_FALSE_WORDS = ("false", "0", "no")
# These settings take a file or something else. A value is a file if it ends in one of these ways.
_FILE_SUFFIXES = {"target": (".gguf",), "drafter": (".gguf",), "mmproj": (".gguf", ".mmproj"), "policy": (".py",)}
# These settings are tables in the file, and lists of (key, value) pairs once they are parsed.
_TABLES = ("set", "lora")


class _SourceParser(argparse.ArgumentParser):
    """Names the file or the variable that a wrong value came from."""

    source = ""

    def error(self, message: str) -> NoReturn:
        next_step = "" if "; " in message else "; correct it"
        raise UsageError(f"in {self.source}, {message}{next_step}")


def resolve(add_arguments: Callable[[argparse.ArgumentParser], None], flags: Sequence[str]) -> argparse.Namespace:
    """Returns the merged settings of the command that `add_arguments` defines. That must have --config."""
    parser = _SourceParser(add_help=False, allow_abbrev=False)
    add_arguments(parser)
    actions = {action.dest: action for action in parser._actions}
    arguments = argparse.Namespace()

    def apply(source: str, values: Mapping[str, Any]) -> None:
        parser.source = source
        as_flags = [flag for name, value in values.items() for flag in _as_flags(actions[name], value)]
        _override(parser, as_flags, arguments)

    config_file = parser.parse_args(flags).config or os.environ.get(_variable("config"))
    if config_file:
        path = user_path(config_file)
        apply(str(path), _read_config(path, actions))
    for name in actions:
        if text := os.environ.get(_variable(name)):
            apply(_variable(name), {name: text})
    _override(parser, flags, arguments)
    return arguments


def _override(parser: argparse.ArgumentParser, flags: Sequence[str], arguments: argparse.Namespace) -> None:
    """Parses `flags` on top of `arguments`. By itself, argparse would append to the lists that are already there."""
    earlier_lists = {name: value for name, value in vars(arguments).items() if isinstance(value, list)}
    for name in earlier_lists:
        setattr(arguments, name, [])
    parser.parse_args(flags, arguments)
    for name, earlier in earlier_lists.items():
        given = getattr(arguments, name)
        if name in _TABLES:
            kept = [(key, value) for key, value in earlier if key not in dict(given)]
            setattr(arguments, name, kept + given)
        elif not given:
            setattr(arguments, name, earlier)


def _names_a_file(setting: str, value: str) -> bool:
    return value.endswith(_FILE_SUFFIXES.get(setting, ()))


def _variable(name: str) -> str:
    return _VARIABLE_PREFIX + name.upper()


def _read_config(path: Path, actions: Mapping[str, argparse.Action]) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items() if key != "format"}
    known_keys = sorted(actions.keys() - {"config"})
    for name, value in values.items():
        if name not in known_keys:
            raise UsageError(f"{path} has an unknown key {name[:80]!r}; {suggest(name, known_keys)}")
        if actions[name].type is comma_separated and isinstance(value, list):
            value = values[name] = ",".join(map(str, value))
        _check_shape(path, name, value)
        # A relative path starts at the configuration file's folder, wherever the daemon was started.
        if isinstance(value, str) and (actions[name].type is Path or _names_a_file(name, value)):
            values[name] = path.parent / user_path(value)
        if name == "lora":
            values[name] = {key: path.parent / user_path(str(item)) for key, item in value.items()}
    return values


def _check_shape(path: Path, name: str, value: object) -> None:
    """Every key that is not a table takes one value."""
    if name in _TABLES:
        if not isinstance(value, dict):
            raise UsageError(f"in {path}, {name} is malformed; give a table")
    # argparse would turn "--" into an empty list.
    elif isinstance(value, list | dict) or value == "--":
        raise UsageError(f"in {path}, {name} is malformed; give one value")
    elif "\0" in str(value):
        raise UsageError(f"in {path}, {name} has a zero character; remove it")


def _as_flags(action: argparse.Action, value: object) -> list[str]:
    """Returns the command-line flags that give `action` this value."""
    flag = action.option_strings[0]
    if isinstance(value, dict):
        return [f"{flag}={key}={_as_text(item)}" for key, item in value.items()]
    lower_case = str(value).lower()
    if isinstance(action, argparse.BooleanOptionalAction):
        on_flag, off_flag = action.option_strings
        if lower_case in _TRUE_WORDS:
            return [on_flag]
        if lower_case in _FALSE_WORDS:
            return [off_flag]
    if action.choices:
        return [f"{flag}={lower_case}"]
    return [f"{flag}={value}"]


def _as_text(value: object) -> str:
    """Spells a boolean as TOML does."""
    return str(value).lower() if isinstance(value, bool) else str(value)
