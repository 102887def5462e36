"""The daemon in a child process on one core, and the means to load and measure it from another."""

import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count

import psutil

from benchmarks.load.devices import Reply, Tally
from benchmarks.load.http2 import Connection
from edgespec.bench.processes import child, pin
from edgespec.cli.options import cores


class Rig:
    def __init__(self, port, pid):
        self.tally = Tally()
        self.rng = random.Random(0)
        self._port, self._daemon = port, psutil.Process(pid)
        self._names = count()

    @property
    def memory_mb(self):
        """Resident, less the pages of files: those come and go with the rest of the machine's needs."""
        memory = self._daemon.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    async def connect(self):
        """As a device that the daemon has never seen."""
        return await Connection.to(self._port, f"device{next(self._names)}")

    def reply(self, connection, scripts):
        return Reply(connection, self.rng.choice(scripts), self.tally)

    async def measure(self, seconds):
        """The tally's counts and each side's CPU time, per second."""
        before = self._totals()
        await asyncio.sleep(seconds)
        grown = self._totals() - before
        return Counter({name: value / grown["seconds"] for name, value in grown.items()})

    @contextmanager
    def busy(self, devices, scripts):
        """Each device asks for its next reply as soon as it has the last."""

        async def ask():
            connection = await self.connect()
            try:
                while True:
                    await self.reply(connection, scripts).outcome()
            finally:
                connection.transport.abort()

        tasks = [asyncio.create_task(ask()) for _ in range(devices)]
        yield
        for task in tasks:
            task.cancel()

    def _totals(self):
        times = {
            "seconds": time.monotonic(),
            "daemon": sum(self._daemon.cpu_times()[:2]),
            "client": time.process_time(),
        }
        return self.tally.counts + Counter(times)


@contextmanager
def started(pace):
    command = [sys.executable, "-m", "benchmarks.load.server", pace]
    with tempfile.TemporaryFile("w+") as log:
        try:
            with child(command, cores()[:1], subprocess.PIPE, log) as process:
                pin(cores()[-1:])
                if not (address := process.stdout.readline()):
                    sys.exit("the daemon did not start; see its error above")
                yield Rig(int(address.rpartition(":")[2]), process.pid)
        finally:
            log.seek(0)
            sys.stderr.writelines(line for line in log if '"level": "info"' not in line)
