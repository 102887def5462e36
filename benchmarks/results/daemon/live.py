"""Runs a round on a real daemon, and measures the cost curves that the simulator is given for it."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.replay import attach_recorded_drafter
from benchmarks.results.daemon.setups import SETUPS, Outcome, Reply, Setup
from benchmarks.results.daemon.timed_daemon import Pass, read_passes
from edgespec import AsyncClient, connect_async
from edgespec.bench.machine import pinned
from edgespec.bench.processes import ServerProcess, listening
from edgespec.bench.runs import Case
from edgespec.bench.testbed import CACHE_TOKENS, Testbed, drafter_flags, serve_arguments
from edgespec.bench.timing import DEFAULT_TEMPERATURE, stream_http_token_counts
from edgespec.core.cost import CostCurve
from edgespec.draft_models.llamacpp import open_draft_model
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import DRAFTER_QUANT, SERVER_DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.models import drafter
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.timing import measure_curve, measure_pruned_curve
from edgespec.server.startup import BATCH_ROWS, SEQUENCES

_CURVE_REPEATS = 3
_TIMED_EDGESPEC = (sys.executable, "-c", "from benchmarks.results.daemon.timed_daemon import run; run()")


class Rig:
    """The daemons, and a second copy of each model to time while they are idle. `testbed` closes them all."""

    def __init__(self, testbed: Testbed, work: Path) -> None:
        self._testbed = testbed
        self._daemons: dict[object, tuple[ServerProcess, Path]] = {}
        for number, (key, setup) in enumerate({_daemon_key(setup): setup for setup in SETUPS}.items()):
            log = work / f"passes-{number}.jsonl"
            flags = drafter_flags(DEFAULT_DRAFTER) if setup.server_drafts else ["--server-drafting=off"]
            command = [*_TIMED_EDGESPEC, str(log), *serve_arguments(DEFAULT_TARGET), *flags]
            self._daemons[key] = testbed.enter_context(listening(command, testbed.server_cores)), log
        target = Llama(
            pull(DEFAULT_TARGET, TARGET_QUANT),
            cache_tokens=CACHE_TOKENS,
            sequences=SEQUENCES,
            batch_rows=BATCH_ROWS,
            threads=1,
        )
        self._target = testbed.enter_context(closing(target))
        self._server_drafter = self._open_drafter(SERVER_DRAFTER_QUANT)
        self.device_curve = measure_pruned_curve(self._open_drafter(DRAFTER_QUANT), drafter.BATCH_ROWS, CACHE_TOKENS)

    def measure_curves(self) -> tuple[CostCurve, CostCurve]:
        """Times the target and the server's draft model, on the server's core."""
        with pinned(self._testbed.server_cores):
            target = measure_curve(self._target, BATCH_ROWS, CACHE_TOKENS, _CURVE_REPEATS, fmean)
            return target, measure_pruned_curve(self._server_drafter, drafter.BATCH_ROWS, CACHE_TOKENS)

    async def run(self, setup: Setup, replies_by_user: list[list[Reply]], warm_up: Reply) -> tuple[Outcome, list[Pass]]:
        """Runs one round. Returns what the users received, and the forward passes that the daemon ran."""
        daemon, log = self._daemons[_daemon_key(setup)]
        async with AsyncExitStack() as stack:
            if setup.client == "HTTP":
                # This puts the template's system prompt into the prefix cache.
                _ask_by_http(daemon, [warm_up])
                users = [partial(asyncio.to_thread, _ask_by_http, daemon)] * setup.users
            else:
                model = DEFAULT_DRAFTER if setup.client == "real" else "none"
                connect = partial(connect_async, daemon.address, drafter=model, link=setup.link)
                clients = [await stack.enter_async_context(connect()) for _ in range(setup.users)]
                users = [partial(self._ask_as_device, client, setup) for client in clients]
            began_at = time.monotonic()
            counts = await asyncio.gather(*(ask(own) for ask, own in zip(users, replies_by_user, strict=True)))
            seconds = time.monotonic() - began_at
        return Outcome(sum(map(sum, counts)), sum(map(len, counts)), seconds), read_passes(log, since=began_at)

    async def _ask_as_device(self, client: AsyncClient, setup: Setup, replies: list[Reply]) -> list[int]:
        """Returns the number of tokens in each commit."""
        recorded = attach_recorded_drafter(client, self.device_curve) if setup.client == "replayed" else None
        # A simulated device has no prefix cache between replies, so the daemon must keep none for this one.
        client._engine.cache_secret = b""
        counts = []
        for prompt, script, _ in replies:
            if recorded:
                recorded.start(script)
            reply = client.generate(
                prompt,
                seed=script.sampling.seed,
                max_tokens=script.length,
                mode=setup.mode,
                rule="coupled",
                server_lookup=setup.server_looks_up,
            )
            counts += [len(chunk.tokens) async for chunk in reply]
        return counts

    def _open_drafter(self, quant: str) -> Llama:
        model = open_draft_model(pull(DEFAULT_DRAFTER, quant), CACHE_TOKENS, SEQUENCES, threads=1)
        return self._testbed.enter_context(closing(model))


def _daemon_key(setup: Setup) -> object:
    """HTTP clients share a prefix cache. So each of their set-ups has its own daemon, which sees no prompt twice."""
    return setup if setup.client == "HTTP" else setup.server_drafts


def _ask_by_http(daemon: ServerProcess, replies: list[Reply]) -> list[int]:
    cases = [Case(prompt, script.sampling.seed, DEFAULT_TEMPERATURE, script.length) for prompt, script, _ in replies]
    return [count for case in cases for count in stream_http_token_counts(daemon.http_url, case)]
