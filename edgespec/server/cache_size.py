"""Measures free memory, and chooses the context and the size of the KV cache from it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from edgespec.core.errors import UsageError

# llama.cpp scans the whole KV cache for each change to it, so a cache that is too large costs time as well as memory.
_MAX_CONTEXTS = 8
_MIN_TOKENS = 256
# The default context is at least the first of these if one reply of that length fits, and at most the second.
BASE_CONTEXT = 4096
_MAX_DEFAULT_CONTEXT = 16384
_CONTEXT_STEP = 1024


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    statistics: str
    # The entry of `statistics` that gives the part of the usage which the system can reclaim.
    reclaimable: str


_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", "memory.stat", "inactive_file")
_CGROUP_V1 = _CgroupFiles(
    "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"
)


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the memory that this process can still use. In a container, that is bounded by the container's limit."""
    free = psutil.virtual_memory().available
    for files in (_CGROUP_V2, _CGROUP_V1):
        # The files may be missing, and a limit of "max" means that there is none.
        with suppress(OSError, ValueError, KeyError):
            free = min(free, _free_in_cgroup(cgroup, files))
    return max(0, free)


def cache_size(free_tokens: int, context: int, requested: int | None, *, shrink: bool) -> int:
    """Returns the size of the KV cache in tokens, when free memory has room for `free_tokens`.

    The size is `requested`, if that is given. Otherwise it is a third of the room, but at most eight contexts and at
    least one. If memory is short and the context may `shrink`, the cache takes three quarters of the room instead.
    """
    if requested:
        minimum = requested
    elif shrink:
        minimum = min(context, _MIN_TOKENS)
    else:
        minimum = context
    if minimum > free_tokens:
        raise UsageError(
            f"a cache of {minimum} tokens does not fit in free memory, which has room for {free_tokens}; "
            "lower --cache-tokens or --context, or pass --cache-type q8_0"
        )
    if requested:
        return requested
    one_context = min(context, free_tokens * 3 // 4)
    several_contexts = min(_MAX_CONTEXTS * context, free_tokens // 3)
    return max(minimum, one_context, several_contexts)


def default_sizes(free_tokens: int, trained_context: int, requested_cache: int | None) -> tuple[int, int]:
    """Returns the context and the size of the KV cache, for an operator who has not set the context.

    The context goes past BASE_CONTEXT only as far as the cache holds two, so that one long prompt cannot keep all other
    users waiting. For that, the cache may take up to half of the room.
    """
    base = min(BASE_CONTEXT, trained_context)
    longest = min(_MAX_DEFAULT_CONTEXT, trained_context)
    cache_tokens = cache_size(free_tokens, base, requested_cache, shrink=True)
    affordable = (requested_cache or free_tokens // 2) // 2
    context = min(longest, affordable - affordable % _CONTEXT_STEP)
    if context <= base:
        return min(base, cache_tokens), cache_tokens
    return context, max(cache_tokens, 2 * context)


def _free_in_cgroup(cgroup: Path, files: _CgroupFiles) -> int:
    limit = int((cgroup / files.limit).read_text())
    usage = int((cgroup / files.usage).read_text())
    statistics = dict(line.split() for line in (cgroup / files.statistics).read_text().splitlines())
    return limit - usage + int(statistics[files.reclaimable])
