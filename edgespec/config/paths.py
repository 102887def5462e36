"""Turns a path that a user typed into a `Path`."""

import os
from pathlib import Path

from edgespec.core.errors import UsageError


def user_path(text: str | Path) -> Path:
    """Expands a leading `~` as a shell does. `~name` stays as it is if there is no such user."""
    # A control character usually comes from a Windows path in TOML's double quotes, where \t and \n are escapes.
    if any(character < " " for character in str(text)):
        raise UsageError(
            f"{str(text)[:200]!r} is not a file name, with its control character; in TOML, use single quotes"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
