"""Reads a TOML file of settings, and explains a syntax error in terms of what to type instead."""

import re
import tomllib
from pathlib import Path
from typing import Any

from edgespec.config.files import read_text
from edgespec.core.errors import UsageError, check_format

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32
_FORMAT = 1


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a file of settings. Its `format` key, if it has one, must be the version that this release reads."""
    text = read_text(path)
    if len(text) > _MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB for settings; check that it is TOML")
    try:
        table = tomllib.loads(text)
        _check_limits(table, _MAX_DEPTH)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}; {_syntax_advice(text, str(error))}") from None
    check_format(path, table.get("format", _FORMAT), _FORMAT)
    return table


def _check_limits(value: object, depth_left: int) -> None:
    """tomllib accepts tables so deep that walking them overflows the stack, and integers too long to print."""
    if depth_left < 0 or (isinstance(value, int) and value.bit_length() > 64):
        raise ValueError("a key is nested too deep, or a number has over 64 bits")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            _check_limits(child, depth_left - 1)


def _syntax_advice(text: str, error: str) -> str:
    """Returns the next step for a syntax error, judged from the place in `text` that tomllib's message names."""
    if error.startswith("Cannot overwrite a value"):
        return "that key is set twice, so keep one of its lines"
    if place := re.search(r"line (\d+), column (\d+)\)$", error):
        line = text.split("\n")[int(place[1]) - 1]
        column = int(place[2])
        character = line[column - 1 : column]
        if not character.isascii():
            return f"type a plain space, quote or letter in place of {character!a}"
        if "\\" in line:
            return "a path with backslashes needs single quotes"
    return 'write KEY = VALUE, where text or a value with a unit needs quotes, as in "20ms"'
