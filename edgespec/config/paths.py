"""Paths as people write them."""

import os
from pathlib import Path

from edgespec.core.errors import UsageError


def user_path(text: str | Path) -> Path:
    """Expands `~` as a shell does: before a name that is no user's, it stays."""
    if min(str(text), default=" ") < " ":
        raise UsageError(
            f"{str(text)[:200]!r} is not a file name, with its control character; in TOML, use single quotes"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111
