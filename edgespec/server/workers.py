"""Worker threads for the work whose cost a request decides: tokenizing, compiling a grammar, and computing its masks.

None of it may run on the event loop, where every other reply would wait for it. It must not take a core from the target
model either, because a forward pass is as slow as its slowest thread. So the workers have a low priority.

An ordinary mask takes under a millisecond, and the verifier needs it at once to go on accepting hints. So the event
loop does wait for masks, but each device has only a small allowance of such waiting in each step. A mask that takes
longer is *late*, and its reply sits steps out until it is ready.
"""

import asyncio
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress

from edgespec.core.interfaces import Grammar, Mask
from edgespec.server.callers import Caller

# Where a worker shares a core with one of the target's threads, these give it about 10% and 1.5% of the time. A request
# is prepared only once, but a slow grammar needs a mask for every token.
PREPARING_NICENESS = 10
_MASK_NICENESS = 19
# This is well above the most replies that run at once, so that an ordinary mask does not queue behind slow ones.
_MAX_MASK_THREADS = 256
# A device's allowance is this share of the step's forward pass, and at least the minimum.
_ALLOWANCE_SHARE = 0.1
_MIN_ALLOWANCE_S = 0.003


def make_workers(max_threads: int, name: str, niceness: int) -> Executor:
    """Returns a pool that starts a thread only when all that it has are busy."""
    return ThreadPoolExecutor(max_threads, name, _lower_priority, (niceness,))


def _lower_priority(niceness: int) -> None:
    # On Linux, this affects the calling thread and those that it starts. Elsewhere it would affect the whole process.
    if sys.platform == "linux":
        os.nice(niceness)


class MaskWorkers:
    """The threads that compute all replies' masks. `wakeup` is set whenever a late mask becomes ready."""

    def __init__(self, wakeup: asyncio.Event) -> None:
        self.threads = make_workers(_MAX_MASK_THREADS, "mask", _MASK_NICENESS)
        self.allowance_s = _MIN_ALLOWANCE_S
        self._wakeup = wakeup
        # How long the current step has waited for each device's masks, by the device's name.
        self._waited_s: defaultdict[str, float] = defaultdict(float)

    def renew_allowances(self, forward_pass_s: float) -> None:
        self.allowance_s = max(_MIN_ALLOWANCE_S, _ALLOWANCE_SHARE * forward_pass_s)
        self._waited_s.clear()

    def wait_briefly(self, mask: Future[Mask | None], caller: Caller) -> None:
        """Blocks the event loop until the mask is ready, or the device's allowance is used up."""
        began_at = time.monotonic()
        wait([mask], max(0.0, self.allowance_s - self._waited_s[caller.name]))
        self._waited_s[caller.name] += time.monotonic() - began_at

    def watch_late(self, mask: Future[Mask | None], caller: Caller) -> None:
        """Counts the mask's thread against the device until it ends, and then wakes the step loop."""

        async def wake_when_done() -> None:
            with suppress(Exception):  # The verifier gets any error when it collects the mask.
                await asyncio.wrap_future(mask)
            self._wakeup.set()

        task = asyncio.create_task(wake_when_done())
        caller.late_masks.add(task)
        task.add_done_callback(caller.late_masks.discard)


class BackgroundGrammar:
    """A `Grammar` whose masks are computed by `workers`. `has_ended` says whether its reply still needs them."""

    def __init__(self, grammar: Grammar, workers: MaskWorkers, caller: Caller, has_ended: Callable[[], bool]) -> None:
        self._grammar = grammar
        self._workers = workers
        self._caller = caller
        self._has_ended = has_ended
        # It is None after a forced token, which leaves no work for a worker.
        self._mask: Future[Mask | None] | None = None
        self._last_mask_cpu_s = 0.0

    def accept(self, token: int) -> None:
        if self._grammar.forced():
            self._mask = None
            self._grammar.accept(token)
            return
        # After one slow mask the next is probably slow too. To wait for it would only use up the allowance.
        is_slow = self._last_mask_cpu_s > self._workers.allowance_s
        self._mask = self._workers.threads.submit(self._mask_after, token, is_slow)
        if not is_slow:
            self._workers.wait_briefly(self._mask, self._caller)
        if not self._mask.done():
            self._workers.watch_late(self._mask, self._caller)

    def allowed(self) -> Mask | None:
        """Returns the mask after the token that was last accepted, or None while a worker is computing it."""
        if self._mask is None:
            return self._grammar.allowed()
        return self._mask.result() if self._mask.done() else None

    def forced(self) -> Sequence[int]:
        return self._grammar.forced()

    def _mask_after(self, token: int, is_slow: bool) -> Mask | None:
        with self._caller.computing_slow_mask if is_slow else nullcontext():
            if self._has_ended():
                return None
            began_at = time.thread_time()
            self._grammar.accept(token)
            mask = self._grammar.allowed()
            self._last_mask_cpu_s = time.thread_time() - began_at
            return mask
