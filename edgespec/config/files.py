"""Reads the files that people write, finds those that are built in, and replaces a file in one step."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from edgespec.config import schema
from edgespec.config.paths import user_path
from edgespec.config.profile import Profile
from edgespec.core.errors import UsageError, check_format, suggest

_T = TypeVar("_T")

MAX_BYTES = 64 << 20
_MAX_TOML_BYTES = 1 << 20
_MAX_TOML_DEPTH = 32
_FORMAT = 1
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the checkout's top-level folders inside the package.
_BUILT_IN = _PACKAGE / "built_in" if (_PACKAGE / "built_in").is_dir() else _PACKAGE.parent


def built_in(folder: str, suffix: str = ".toml") -> dict[str, Path]:
    return {path.stem: path for path in sorted((_BUILT_IN / folder).glob(f"*{suffix}"))}


def find(name: str, what: str, folder: str, suffix: str = ".toml") -> Path:
    """A built-in file by its name, or else a path."""
    known = built_in(folder, suffix)
    if name not in known and not ("/" in name or "." in name):
        raise UsageError(f"there is no {what} {name!r}; {suggest(name, known)}, or the path of a {suffix} file")
    return known.get(name) or user_path(name)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the path") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MB; give a part of it")
    return data


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes when the file does. None if there is none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def write_whole(path: Path, data: bytes) -> None:
    """A kill leaves the old file or the new."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_bytes(data)
    draft.replace(path)


def decode_text(data: bytes, source: object) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with any byte order mark and any line ends."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{source} has a zero byte, so it is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def read_json_lines(path: Path, parse: Callable[[Any], _T], what: str, example: str) -> list[_T]:
    """`parse` may fail in any plain way on a value that is not a `what`."""
    values, advice = [], f"write one JSON object a line, as in {example}"
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            values += [parse(json.loads(line))] if line.strip() else []
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"line {number} of {path} is not a {what}; {advice}") from None
    if not values:
        raise UsageError(f"{path} has no {what}; {advice}")
    return values


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if len(text) > _MAX_TOML_BYTES:
        raise UsageError(f"{path} is over the limit of {_MAX_TOML_BYTES >> 20} MB for settings; check that it is TOML")
    try:
        table = tomllib.loads(text)
        _check_size(table, _MAX_TOML_DEPTH)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}; {_toml_advice(text, str(error))}") from None
    check_format(path, table.get("format", _FORMAT), _FORMAT)
    return table


def read_profile(name: str, folder: str) -> Profile:
    """`folder` is "device" or "server"."""
    path = find(name, f"{folder} profile", f"{folder}/profiles")
    table = read_toml(path)
    try:
        return schema.read(Profile, table)
    except UsageError as error:
        raise UsageError(f"in {path}, {error}") from None


def _check_size(value: object, depth: int) -> None:
    """Python cannot walk or print all that tomllib reads."""
    if depth < 0 or (isinstance(value, int) and value.bit_length() > 64):
        raise ValueError("a key is nested too deep, or a number has over 64 bits")
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_size(each, depth - 1)


def _toml_advice(text: str, error: str) -> str:
    place = re.search(r"line (\d+), column (\d+)\)$", error)
    line, column = (text.split("\n")[int(place[1]) - 1], int(place[2])) if place else ("", 0)
    if not (character := line[column - 1 : column]).isascii():
        return f"type a plain space, quote or letter in place of {character!a}"
    if "\\" in line:
        return "a path with backslashes needs single quotes"
    return 'write KEY = VALUE, where text or a value with a unit needs quotes, as in "20ms"'
