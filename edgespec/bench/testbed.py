"""The servers and clients of one benchmark, each on its core."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from edgespec.bench.machine import cores, pinned
from edgespec.bench.processes import EDGESPEC, ServerProcess, listening
from edgespec.device.sync import Client, connect

# The size of each server's KV cache, unless a benchmark needs more.
CACHE_TOKENS = 4096


def serve_arguments(target: str, cache_tokens: int | None = CACHE_TOKENS) -> list[str]:
    """Returns the arguments of a quiet daemon on a free port. With no `cache_tokens`, it sizes its own KV cache."""
    arguments = ["serve", f"--target={target}", "--listen=127.0.0.1:0", "--log-level=warning"]
    if cache_tokens:
        arguments.append(f"--cache-tokens={cache_tokens}")
    return arguments


class Testbed(ExitStack):
    """Runs servers on the machine's first core and devices on its last, which plays the part of a phone.

    Inside the `with` block, the calling thread is pinned to the device's core. Leaving it stops all that was started.
    """

    def __init__(self) -> None:
        super().__init__()
        self.server_core = cores()[:1]
        self.device_core = cores()[-1:]

    def __enter__(self) -> Self:
        self.enter_context(pinned(self.device_core))
        return self

    def serve(self, target: str, *flags: str, cache_tokens: int | None = CACHE_TOKENS) -> ServerProcess:
        """Runs `edgespec serve`, and waits until it accepts connections."""
        command = [*EDGESPEC, *serve_arguments(target, cache_tokens), *flags]
        return self.enter_context(listening(command, self.server_core))

    def connect(
        self, server: ServerProcess, drafter: str, link: str | None, on_cores: Sequence[int] | None = None
    ) -> Client:
        """Connects a device. The server keeps a separate prefix cache for each one."""
        with pinned(on_cores or self.device_core):
            return self.enter_context(connect(server.address, drafter=drafter, link=link))
