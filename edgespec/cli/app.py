"""Serve OpenAI's HTTP interface and a chat page on this device, drafting for a daemon."""

import argparse
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any

from edgespec.cli.options import add_client_arguments, add_security_arguments, client_options
from edgespec.cli.serve import READY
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
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        # On Windows, this option would let two programs share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        try:
            listener.bind((host, port))
        except OSError as error:
            raise EdgespecError(
                f"cannot listen on port {port} of {host}: {error.strerror}; pick another address with --listen"
            ) from None
        asyncio.run(_serve(listener, host, credentials, arguments.server, client_options(arguments)))


async def _serve(
    listener: socket.socket, host: str, credentials: "Credentials | None", server: str, options: dict[str, Any]
) -> None:
    import uvicorn

    from edgespec.app.routes import make_app
    from edgespec.device.client import connect_async

    async with connect_async(server, **options) as client:
        quiet: Any = {"log_config": None, "access_log": False, "ws": "none", "lifespan": "off", "proxy_headers": False}
        tls = {"ssl_certfile": credentials.certificate, "ssl_keyfile": credentials.key} if credentials else {}
        app = make_app(client, host, credentials)
        http = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_STOP_GRACE_S, **quiet | tls))
        # uvicorn handles the signal, and then raises it again.
        signal.signal(signal.SIGTERM, http.handle_exit)
        listener.listen()
        print(f"{READY}http{'s' * bool(tls)}://{format_address(host, listener.getsockname()[1])}", flush=True)
        await http.serve([listener])
