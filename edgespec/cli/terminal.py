"""Prints streamed replies and aligned tables."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgespec import Reply

# Every control character but tab and newline. A model's text must not be able to send commands to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"


def uses_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))


def print_reply(reply: "Reply") -> None:
    """Prints a reply as it streams in. With colour, the accepted draft tokens are green."""
    for chunk in reply:
        accepted = chunk.accepted_text
        rest = chunk.text[len(accepted) :]
        if sys.stdout.isatty():
            accepted = _CONTROL_CHARACTERS.sub("", accepted)
            rest = _CONTROL_CHARACTERS.sub("", rest)
        if accepted and uses_colour():
            accepted = f"{_GREEN}{accepted}{_RESET}"
        print(accepted + rest, end="", flush=True)
    print()


def align_columns(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[str]:
    """Returns one line for each row, padded into columns by `justify`, which is `str.ljust` or `str.rjust`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(justify, row, widths)) for row in rows]
