"""Reads a user's files, within a limit on their size, and replaces files atomically.

`decode_text` is the one place where a user's bytes become text.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from edgespec.core.errors import UsageError

_T = TypeVar("_T")

MAX_BYTES = 64 << 20


def read_bytes(path: Path) -> bytes:
    """Returns the content of a file. Raises a UsageError if it cannot be read, or is over MAX_BYTES."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the path") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MB; give a part of it")
    return data


def decode_text(data: bytes, source: object) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and makes every line end a line feed.

    Errors cite `source`. Users meet UTF-16 because Windows PowerShell's `>` writes it.
    """
    try:
        # Despite its module, `detect_encoding` suits any text: it looks only at the first four bytes.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{source} has a zero byte, so it is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def read_json_lines(path: Path, parse: Callable[[Any], _T], what: str, example: str) -> list[_T]:
    """Returns `parse(value)` for the JSON value on each line that is not blank.

    `parse` need not validate: a KeyError, TypeError or the like becomes a UsageError that names the line. In that
    error, `what` says what a line should hold, such as "prompt", and `example` shows one.
    """
    advice = f"write one JSON object a line, as in {example}"
    values = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            values.append(parse(json.loads(line)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UsageError(f"line {number} of {path} is not a {what}; {advice}") from None
    if not values:
        raise UsageError(f"{path} has no {what}; {advice}")
    return values


def write_whole(path: Path, data: bytes) -> None:
    """Replaces a file atomically, so that a process that is killed leaves either the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Returns a value that changes whenever the file is edited or replaced, or None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
