"""The servers and clients of one benchmark, each on its core."""

from contextlib import ExitStack
from typing import Self

from edgespec.bench.machine import cores, pinned
from edgespec.bench.processes import EDGESPEC, ServerProcess, listening
from edgespec.device.sync import Client, connect
from edgespec.draft_models.loading import parse_drafter

# The size of each server's KV cache, unless a benchmark needs more.
CACHE_TOKENS = 4096


def serve_arguments(target: str, cache_tokens: int | None = CACHE_TOKENS) -> list[str]:
    """Returns the arguments of a quiet daemon on free ports. With no `cache_tokens`, it sizes its own KV cache."""
    arguments = ["serve", f"--target={target}", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--log-level=warning"]
    if cache_tokens:
        arguments.append(f"--cache-tokens={cache_tokens}")
    return arguments


def drafter_flags(drafter: str) -> list[str]:
    """Returns the flags that make a daemon run the GGUF draft model of a device's --drafter, if that names one."""
    model = parse_drafter(drafter).gguf
    return [f"--drafter={model}"] if model else []


class Testbed(ExitStack):
    """Runs servers on the machine's first core and devices on its last, which plays the part of a phone.

    Inside the `with` block, the calling thread is pinned to the device's core. Leaving it stops all that was started.
    With `all_cores`, nothing is pinned, and servers share every core with their clients.
    """

    def __init__(self, *, all_cores: bool = False) -> None:
        super().__init__()
        self.all_cores = all_cores
        self.server_cores = cores() if all_cores else cores()[:1]
        self.device_cores = cores() if all_cores else cores()[-1:]

    def __enter__(self) -> Self:
        self.enter_context(pinned(self.device_cores))
        return self

    def serve(self, target: str, *flags: str, cache_tokens: int | None = CACHE_TOKENS) -> ServerProcess:
        """Runs `edgespec serve`, and waits until it accepts connections."""
        command = [*EDGESPEC, *serve_arguments(target, cache_tokens), *flags]
        return self.enter_context(listening(command, self.server_cores))

    def connect(self, server: ServerProcess, drafter: str, link: str | None) -> Client:
        """Connects a device. The server keeps a separate prefix cache for each one."""
        return self.enter_context(connect(server.address, drafter=drafter, link=link))
