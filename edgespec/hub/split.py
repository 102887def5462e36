"""The names of a split GGUF's parts. llama.cpp is given the first, and finds the others beside it by name."""

import os
import re
from pathlib import Path

from edgespec.core.errors import UsageError

_PART = re.compile(r"(.+)-(?!00000)([0-9]{5})-of-(?!00000)([0-9]{5})\.gguf")


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}.gguf"


def read_part_name(name: str) -> tuple[str, int, int] | None:
    """The stem, the part's number and the count of parts. None if `name` is not that of a part."""
    part = _PART.fullmatch(name)
    return (part[1], int(part[2]), int(part[3])) if part else None


def parts(path: Path) -> list[Path]:
    """Every file of the model that llama.cpp loads from `path`, in order. Refuses a split model that lacks one."""
    if not (part := read_part_name(path.name)):
        return [path]
    stem, number, count = part
    paths = [path.with_name(part_name(stem, each, count)) for each in range(1, count + 1)]
    for each in paths:
        if not os.path.isfile(each):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            raise UsageError(f"the split model lacks {each}; put all {count} parts in that folder")
    if number != 1:
        raise UsageError(f"{path} is part {number} of a split model; give its first part, {paths[0].name}")
    return paths
