"""Runs the HTTP application on the caller's event loop, which also handles the signals."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn

from edgespec.app.chat_page.draft_model import PageDraftModel
from edgespec.app.connection import IDLE_TIMEOUT_S, Connection
from edgespec.app.gateway import Gateway
from edgespec.app.routes import make_app
from edgespec.app.settings import HttpSettings
from edgespec.core.engine import Engine
from edgespec.core.errors import EdgespecError
from edgespec.credentials.serving import keep_renewed, live_tls_context
from edgespec.wire.address import format_address

# After a drain, the responses that are left have this long to send their last event.
_STOP_GRACE_S = 2
_MAX_UNSENT_BYTES = 16 << 10


class HttpServer:
    """Binds its port when it is made, so that a clash shows before a model is loaded. `flag` gave the address."""

    def __init__(self, settings: HttpSettings, flag: str) -> None:
        self.settings = settings
        # The daemon names the model that the chat page may draft with, once it knows its target.
        self.page_draft_model = PageDraftModel()
        self._listener = _bind(settings.host, settings.port, flag)
        self.address = format_address(settings.host, self._listener.getsockname()[1])
        self.url = f"{settings.scheme}://{self.address}"

    @asynccontextmanager
    async def serving(self, engine: Engine, *, renews: bool = True) -> AsyncIterator[Gateway]:
        """Serves during the block. Leaving it ends the replies that are still running, each with an error.

        `renews` is False where something else in the process keeps the same certificate renewed.
        """
        gateway = Gateway(engine, self.settings.credentials)
        server = _Uvicorn(self._configure(gateway))
        # uvicorn's warnings are about single clients' mistakes, such as an offer to upgrade to HTTP/2.
        logging.getLogger("uvicorn").setLevel(logging.ERROR)
        task = asyncio.create_task(server.serve([self._listener]))
        credentials = self.settings.tls_credentials
        renewal = asyncio.create_task(keep_renewed(credentials)) if credentials and renews else None
        try:
            yield gateway
        finally:
            if renewal:
                renewal.cancel()
            gateway.stopped = True
            server.should_exit = True
            await task

    def _configure(self, gateway: Gateway) -> uvicorn.Config:
        config = uvicorn.Config(
            make_app(gateway, self.settings, self.page_draft_model),
            http=Connection,
            # Proxies and clients keep an idle connection for up to a minute, and fail a request if it closes first.
            timeout_keep_alive=int(IDLE_TIMEOUT_S),
            timeout_graceful_shutdown=_STOP_GRACE_S,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            proxy_headers=False,
        )
        # `load` sets the TLS context, so ours goes in afterwards.
        config.load()
        if credentials := self.settings.tls_credentials:
            config.ssl = live_tls_context(credentials)
        return config


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _bind(host: str, port: int, flag: str) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    # On Windows, this option would let two programs share the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        # The system would otherwise queue megabytes, and a client that stops reading would go unnoticed for minutes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    try:
        listener.bind((host, port))
        # A port that is only bound would not keep another program from taking it.
        listener.listen()
    except OSError as error:
        listener.close()
        raise EdgespecError(
            f"cannot listen on port {port} of {host}: {error.strerror}; pick another address with {flag}"
        ) from None
    return listener
