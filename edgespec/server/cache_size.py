"""How much memory is free, and how large a cache it allows."""

from contextlib import suppress
from pathlib import Path

import psutil

from edgespec.core.errors import UsageError

# Each change to the cache walks all of its cells, so a larger pool than is needed costs time as well.
_MAX_CONTEXTS = 8
_MIN_TOKENS = 256
# A container's limit, what it uses, and the name of the part of that which the system can take back.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    free = [psutil.virtual_memory().available]
    for limit, used, statistics, reclaimable in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            free.append(int((cgroup / limit).read_text()) - int((cgroup / used).read_text()) + int(counts[reclaimable]))
    return max(0, min(free))


def cache_size(room: int, context: int, asked: int | None, *, shrink: bool) -> int:
    """The pool's tokens, where free memory has `room` for so many: what was `asked`, or else a third of the room.

    The pool holds a whole `context`, unless memory is short and that may `shrink`.
    """
    least = asked or (min(context, _MIN_TOKENS) if shrink else context)
    if least > room:
        raise UsageError(
            f"a cache of {least} tokens does not fit in free memory, which has room for {room}; "
            "lower --cache-tokens or --context, or pass --cache-type q8_0"
        )
    return asked or max(least, min(context, room * 3 // 4), min(_MAX_CONTEXTS * context, room // 3))
