"""Starts servers as child processes, each on cores of its own."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from edgespec.bench import machine
from edgespec.bench.machine import pin
from edgespec.core.errors import EdgespecError, UsageError

READY = "listening on "


@contextmanager
def child(
    command: Sequence[str], cores: Sequence[int], stdout: int | IO[bytes], stderr: IO[bytes] | None
) -> Iterator["subprocess.Popen[str]"]:
    # Unwinding on SIGTERM stops the child too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    own = machine.cores()
    pin(cores)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, text=True) as process:
        pin(own)
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def daemon(target: str, cores: Sequence[int], *flags: str) -> Iterator[tuple[str, int]]:
    """Runs `edgespec serve` on a free port. Yields its address and its process id."""
    command = [sys.executable, "-P", "-m", "edgespec", "serve", f"--target={target}", "--listen=127.0.0.1:0"]
    command += ["--log-level=warning", *flags]
    with child(command, cores, subprocess.PIPE, None) as process:
        assert process.stdout
        line = process.stdout.readline()
        if not line.startswith(READY):
            raise (UsageError if process.wait() == 2 else EdgespecError)(
                "the daemon did not start; see its error above"
            )
        yield line.removeprefix(READY).strip(), process.pid
