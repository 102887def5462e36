"""The file names of a GGUF model that is split into parts, such as `model-00001-of-00003.gguf`.

llama.cpp is given the first part, and finds the others beside it by their names.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from edgespec.core.errors import UsageError

_PART_NAME = re.compile(r"(.+)-(?!00000)([0-9]{5})-of-(?!00000)([0-9]{5})\.gguf")


class PartName(NamedTuple):
    stem: str
    # Parts are numbered from 1 to `total`.
    number: int
    total: int


def part_name(stem: str, number: int, total: int) -> str:
    return f"{stem}-{number:05}-of-{total:05}.gguf"


def parse_part_name(name: str) -> PartName | None:
    """Returns None if `name` is not the name of a part."""
    match = _PART_NAME.fullmatch(name)
    return PartName(match[1], int(match[2]), int(match[3])) if match else None


def parts(path: Path) -> list[Path]:
    """Returns every file that llama.cpp loads when it is given `path`, in order.

    Raises a UsageError if a part is missing, or if `path` is not the first part.
    """
    part = parse_part_name(path.name)
    if not part:
        return [path]
    paths = [path.with_name(part_name(part.stem, number, part.total)) for number in range(1, part.total + 1)]
    for part_path in paths:
        if not os.path.isfile(part_path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            raise UsageError(f"the split model lacks {part_path}; put all {part.total} parts in that folder")
    if part.number != 1:
        raise UsageError(f"{path} is part {part.number} of a split model; give its first part, {paths[0].name}")
    return paths
