"""Serve OpenAI's HTTP API and a chat page on this device, which drafts for a daemon."""

import argparse
import signal
import socket
import sys
from typing import TYPE_CHECKING

from edgespec.bench.processes import READY
from edgespec.cli.options import add_client_arguments, add_security_arguments, client_options
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.wire.address import format_address, parse_address

if TYPE_CHECKING:
    from edgespec.credentials.folder import Credentials

_STOP_GRACE_S = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_arguments(parser)
    parser.add_argument("--listen", default="127.0.0.1:7451", metavar="HOST:PORT", help="default: %(default)s")
    add_security_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from edgespec.credentials.folder import credentials_for, named_folder

    host, port = parse_address(arguments.listen)
    credentials = credentials_for(host, arguments.credentials or named_folder(), insecure=arguments.insecure)
    if arguments.memory and (credentials or arguments.insecure):
        raise UsageError("users could time each other's replies through one memory; leave out --memory")
    # Until the HTTP server runs, SIGTERM exits through the `with` blocks, which stop the draft model's process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        # The port is bound first, so that a clash shows before a draft model is downloaded.
        _bind(listener, host, port)
        asyncio.run(_serve(listener, host, credentials, arguments))


def _bind(listener: socket.socket, host: str, port: int) -> None:
    # On Windows, this option would let two programs share the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    try:
        listener.bind((host, port))
    except OSError as error:
        raise EdgespecError(
            f"cannot listen on port {port} of {host}: {error.strerror}; pick another address with --listen"
        ) from None


async def _serve(
    listener: socket.socket, host: str, credentials: "Credentials | None", arguments: argparse.Namespace
) -> None:
    import uvicorn

    from edgespec.app.routes import make_app
    from edgespec.device.connect_options import read_options
    from edgespec.device.remote_engine import open_engine

    async with open_engine(read_options(arguments.server, client_options(arguments))) as engine:
        config = uvicorn.Config(
            make_app(engine, host, credentials),
            ssl_certfile=credentials.certificate if credentials else None,
            ssl_keyfile=credentials.key if credentials else None,
            timeout_graceful_shutdown=_STOP_GRACE_S,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            proxy_headers=False,
        )
        http_server = uvicorn.Server(config)
        # After a graceful shutdown, uvicorn raises the signal again. With this handler the exit status is then 0.
        signal.signal(signal.SIGTERM, http_server.handle_exit)
        listener.listen()
        scheme = "https" if credentials else "http"
        port = listener.getsockname()[1]
        print(f"{READY}{scheme}://{format_address(host, port)}", flush=True)
        await http_server.serve([listener])
