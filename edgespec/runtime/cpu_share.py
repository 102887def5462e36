"""Keeps the work that one user causes on worker threads to a small share of a core."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.05
# A user who has been quiet may use this much CPU time at once. An ordinary request takes a few milliseconds.
_BURST_CPU_S = 0.1
# One costly request, such as a large grammar, must not shut its own user out for long.
_MAX_WAIT_S = 3.0


class CpuShare:
    """A leaky bucket of CPU time."""

    def __init__(self) -> None:
        # The work so far has used up the user's share until this moment.
        self.used_until = 0.0

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Charges for the CPU time that the calling thread uses in the block."""
        began_at = time.thread_time()
        try:
            yield
        finally:
            now = time.monotonic()
            used_until = max(self.used_until, now) + (time.thread_time() - began_at) / _SHARE
            self.used_until = min(used_until, now + _BURST_CPU_S / _SHARE + _MAX_WAIT_S)

    async def wait(self) -> None:
        """Sleeps if the user is over the share by more than a burst."""
        wait_s = self.used_until - _BURST_CPU_S / _SHARE - time.monotonic()
        if wait_s > 0:
            await asyncio.sleep(wait_s)
