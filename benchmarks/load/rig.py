"""Runs the daemon in a child process on one core, and loads and measures it from another."""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from benchmarks.load.devices import ReplayedReply, Tally
from benchmarks.load.http2 import Http2Connection
from benchmarks.load.synthetic import HintScript
from edgespec.bench.machine import anonymous_memory_bytes, process_cpu_s
from edgespec.bench.processes import ServerProcess, listening
from edgespec.bench.testbed import Testbed
from edgespec.wire.address import parse_address


class Rig:
    """Connects replayed devices to a running daemon, and keeps the tally of their replies."""

    def __init__(self, daemon: ServerProcess) -> None:
        self.tally = Tally()
        self.rng = random.Random(0)
        self._daemon = daemon
        self._device_numbers = count()

    @property
    def daemon_memory_mb(self) -> float:
        return anonymous_memory_bytes(self._daemon.pid) / 1e6

    async def connect(self) -> Http2Connection:
        """Connects as a device that the daemon has never seen."""
        host, port = parse_address(self._daemon.address)
        return await Http2Connection.open(host, port, f"device{next(self._device_numbers)}")

    def start_reply(self, connection: Http2Connection, scripts: list[HintScript]) -> ReplayedReply:
        return ReplayedReply(connection, self.rng.choice(scripts), self.tally)

    async def measure_rates(self, seconds: float) -> Counter[str]:
        """Returns by how much each of the tally's counts, and each side's CPU time, grows in a second."""
        before = self._totals()
        await asyncio.sleep(seconds)
        growth = self._totals() - before
        return Counter({name: value / growth["clock_s"] for name, value in growth.items()})

    @contextmanager
    def busy_devices(self, devices: int, scripts: list[HintScript]) -> Iterator[None]:
        """During the block, each device starts its next reply as soon as the last one ends."""

        async def reply_forever() -> None:
            connection = await self.connect()
            try:
                while True:
                    await self.start_reply(connection, scripts).outcome()
            finally:
                connection.transport.abort()

        tasks = [asyncio.create_task(reply_forever()) for _ in range(devices)]
        yield
        for task in tasks:
            task.cancel()

    def _totals(self) -> Counter[str]:
        times = Counter(
            clock_s=time.monotonic(), daemon_cpu_s=process_cpu_s(self._daemon.pid), devices_cpu_s=time.process_time()
        )
        return self.tally.counts + times


@contextmanager
def running_daemon(pace: str) -> Iterator[Rig]:
    """The daemon logs every reply, as it does by default. Only its warnings and errors are shown, at the end."""
    command = [sys.executable, "-m", "benchmarks.load.server", pace]
    with tempfile.TemporaryFile() as log:
        try:
            with Testbed() as testbed, listening(command, testbed.server_cores, log) as daemon:
                yield Rig(daemon)
        finally:
            log.seek(0)
            sys.stderr.buffer.writelines(line for line in log if b'"level": "info"' not in line)
