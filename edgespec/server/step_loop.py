"""The daemon's main loop: ask the verifier for a batch, run it on the target, and send the commits."""

import asyncio
import time
from concurrent.futures import Executor
from contextlib import suppress

from edgespec.core.interfaces import Target
from edgespec.server.calls import Calls
from edgespec.server.metrics import Metrics
from edgespec.verifier.verifier import Verifier


async def run_steps(verifier: Verifier, target: Target, calls: Calls, metrics: Metrics, thread: Executor) -> None:
    """Runs until it is cancelled. Each forward pass runs on `thread`, so that messages keep flowing during it."""
    loop = asyncio.get_running_loop()
    while True:
        began_at = time.monotonic()
        calls.send(verifier.expire(began_at))
        batch = verifier.begin(began_at)
        calls.send(verifier.queue_updates(began_at))
        if batch:
            results = await loop.run_in_executor(thread, target.run, batch)
            metrics.step_seconds.observe(time.monotonic() - began_at)
            calls.send(verifier.finish(results, time.monotonic()))
            # Let the writers send the commits before the next forward pass takes the core.
            await asyncio.sleep(0)
        else:
            await _wait_for_work(verifier, calls)


async def _wait_for_work(verifier: Verifier, calls: Calls) -> None:
    """Sleeps until a message comes, or until the verifier's next deadline."""
    calls.wakeup.clear()
    wake_at = verifier.wake_at()
    timeout_s = None if wake_at is None else wake_at - time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await calls.wakeup.wait()
