"""Starts servers as child processes that are pinned to given cores, and stops them again."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from edgespec.bench.machine import pinned
from edgespec.core.errors import EdgespecError, UsageError

# -P keeps the working directory off the module path, so that the child runs this same edgespec.
EDGESPEC = (sys.executable, "-P", "-m", "edgespec")
# What `edgespec serve` and `edgespec app` print before their address, once they accept connections.
READY = "listening on "
_STOP_TIMEOUT_S = 30


class ServerProcess(NamedTuple):
    address: str
    pid: int
    # The URL of a daemon's HTTP server, if it has one.
    http_url: str = ""


def _clean_environment() -> dict[str, str]:
    """Leaves out the variables that configure the user's own daemon or llama-server, but not the cache folder."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "EDGESPEC_CACHE" or not name.startswith(("EDGESPEC_", "LLAMA_ARG_", "LLAMA_API_KEY"))
    }


@contextmanager
def child(
    command: Sequence[str],
    cores: Sequence[int],
    stdout: int | IO[bytes],
    stderr: IO[bytes] | None,
    folder: str | None = None,
) -> Iterator["subprocess.Popen[str]"]:
    """Runs `command` on `cores` for the length of the block, with `folder` as its working directory."""
    # SIGTERM becomes an exception, which unwinds this block and so stops the child too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with pinned(cores):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            text=True,
            env=_clean_environment(),
            cwd=folder,
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def listening(command: Sequence[str], cores: Sequence[int], stderr: IO[bytes] | None = None) -> Iterator[ServerProcess]:
    """Runs a server whose first line of output is READY and its address, and waits for that line.

    With --http, a second such line has the HTTP server's URL.
    """
    with child(command, cores, subprocess.PIPE, stderr) as process:
        assert process.stdout
        line = process.stdout.readline()
        if not line.startswith(READY):
            error_type = UsageError if process.wait() == 2 else EdgespecError
            raise error_type("the daemon did not start; see its error above")
        http_line = process.stdout.readline() if any(flag.startswith("--http=") for flag in command) else ""
        yield ServerProcess(line.removeprefix(READY).strip(), process.pid, http_line.removeprefix(READY).strip())
