"""The daemon's main loop: draft, ask the verifier for a batch, run it on the target, and send the commits."""

import asyncio
import logging
import time
from concurrent.futures import Executor
from contextlib import suppress
from typing import NamedTuple

from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import ImageEncoder, ServerDrafter, Target
from edgespec.server.calls import Calls
from edgespec.server.metrics import Metrics
from edgespec.verifier.verifier import Verifier

# After each step, an image gets as much time as the step took, so that the replies keep half of their speed. It gets
# this much at least, since to change between the two takes time too.
_MIN_ENCODING_S = 0.02

log = logging.getLogger("edgespec")


class Models(NamedTuple):
    target: Target
    drafter: ServerDrafter | None = None
    encoder: ImageEncoder | None = None


async def run_steps(verifier: Verifier, models: Models, calls: Calls, metrics: Metrics, thread: Executor) -> None:
    """Runs until it is cancelled. Each forward pass runs on `thread`, so that messages keep flowing during it."""
    loop = asyncio.get_running_loop()
    while True:
        if models.drafter:
            await _draft(verifier, models.drafter, thread)
        began_at = time.monotonic()
        calls.send(verifier.expire(began_at))
        calls.send(verifier.collect_masks(began_at))
        batch = verifier.begin(began_at, expects_reply=calls.is_preparing)
        calls.send(verifier.queue_updates(began_at))
        if batch:
            results = await loop.run_in_executor(thread, models.target.run, batch)
            calls.masks.renew_allowances(time.monotonic() - began_at)
            calls.send(verifier.finish(results, time.monotonic()))
            metrics.step_seconds.observe(time.monotonic() - began_at)
            # Let the writers send the commits before the next forward pass takes the core.
            await asyncio.sleep(0)
        slice_s = max(_MIN_ENCODING_S, time.monotonic() - began_at)
        has_encoded = models.encoder and await _encode(verifier, models.encoder, slice_s, calls, thread)
        if not (batch or has_encoded):
            await _wait_for_work(verifier, calls)


async def _draft(verifier: Verifier, drafter: ServerDrafter, thread: Executor) -> None:
    """Runs the passes that are worth their time before the next step."""
    loop = asyncio.get_running_loop()
    while drafts := verifier.begin_pass(time.monotonic()):
        try:
            verifier.finish_pass(await loop.run_in_executor(thread, drafter.run, drafts), time.monotonic())
        except Exception as error:  # No reply needs the draft model, so none may end because of it.
            cause = str(error) if isinstance(error, EdgespecError) else type(error).__name__
            log.error("the draft model failed, and the server goes on without it", extra={"fields": {"error": cause}})
            verifier.stop_draft_model()


async def _encode(verifier: Verifier, encoder: ImageEncoder, seconds: float, calls: Calls, thread: Executor) -> bool:
    """Gives the encoder a slice of time, and returns whether it had any work."""
    failures = verifier.end_failed_images(time.monotonic())
    calls.send(failures)
    image = verifier.image_to_encode(expects_reply=calls.is_preparing)
    if image:
        await asyncio.get_running_loop().run_in_executor(thread, encoder.work_on, image, seconds)
    return bool(image or failures)


async def _wait_for_work(verifier: Verifier, calls: Calls) -> None:
    """Sleeps until a message or a late mask comes, or until the verifier's next deadline."""
    calls.wakeup.clear()
    wake_at = verifier.wake_at()
    timeout_s = None if wake_at is None else wake_at - time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await calls.wakeup.wait()
