"""Serve the HTTP APIs and the chat page on this device, which drafts for a daemon."""

import argparse
import logging
import signal
import sys
import time
from typing import TYPE_CHECKING

from edgespec.bench.processes import READY
from edgespec.cli.options import add_client_arguments, client_options
from edgespec.cli.service import add_service_arguments, drain_seconds, http_server
from edgespec.core.errors import UsageError

if TYPE_CHECKING:
    from edgespec.app.http_server import HttpServer

_DRAIN_POLL_S = 0.05

log = logging.getLogger("edgespec")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_arguments(parser)
    parser.add_argument("--listen", default="127.0.0.1:7451", metavar="HOST:PORT", help="default: %(default)s")
    add_service_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    # Until the HTTP server runs, SIGTERM exits through the `with` blocks, which stop the draft model's process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    drain_s = drain_seconds(arguments)
    server = http_server(arguments, arguments.listen, "--listen")
    if arguments.memory and (server.settings.credentials or arguments.insecure):
        raise UsageError("users could time each other's replies through one memory; leave out --memory")
    asyncio.run(_serve(server, drain_s, arguments))


async def _serve(server: "HttpServer", drain_s: float, arguments: argparse.Namespace) -> None:
    import asyncio

    from edgespec.device.connect_options import read_options
    from edgespec.device.remote_engine import open_engine
    from edgespec.runtime.logs import log_as_json
    from edgespec.runtime.signals import catch_stop_signals

    config = read_options(arguments.server, client_options(arguments))
    async with open_engine(config) as engine, server.serving(engine) as gateway:
        log_as_json(arguments.log_level)
        signals = catch_stop_signals()
        print(READY + server.url, flush=True)

        await signals.get()
        gateway.draining = True
        log.info("draining", extra={"fields": {"requests": gateway.open_requests}})
        deadline = time.monotonic() + drain_s
        # A second signal ends the drain early.
        while gateway.open_requests and signals.empty() and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
