"""A gRPC connection to one of several daemons, over a shaped link if one is given. It counts its own bytes."""

import asyncio
import hashlib
import os
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar, cast

from grpclib.client import Channel, Handler, Stream
from grpclib.config import Configuration
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import EventsProcessor, H2Protocol
from h2.events import StreamReset
from h2.exceptions import H2Error

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.wire import codec
from edgespec.wire.address import Endpoint
from edgespec.wire.link import Link
from edgespec.wire.shaper import shaped
from edgespec.wire.v1 import edgespec_pb2 as pb

CONNECT_TIMEOUT_S = 5.0
_TOKENS_TIMEOUT_S = 120.0
# Pings flow only during a call, since they keep a radio awake.
_CONFIG = Configuration(
    _keepalive_time=2.0, _http2_max_pings_without_data=0, _http2_min_sent_ping_interval_without_data=1.0
)
_PING_TIMEOUT_S = 3.0
_MAX_PATIENCE = 8

_Up = TypeVar("_Up")
_Down = TypeVar("_Down")

# How a connection or a call can break.
BROKEN = (OSError, StreamTerminatedError, ProtocolError, H2Error, GRPCError)


class Connection(Channel):
    """Connects on first use, and again after a break."""

    def __init__(self, addresses: Sequence[Endpoint], link: Link | None) -> None:
        super().__init__(addresses[0].host, addresses[0].port, config=_CONFIG)
        # What a load balancer hashes, to find the server that has this chat's cache.
        self.chat = ""
        self.addresses = deque(addresses)
        # Gives the servers to move on to, if they may change.
        self.discover: Callable[[], Sequence[Endpoint]] | None = None
        self.uplink_bytes = self.downlink_bytes = 0
        self.link = link or Link()
        self._shaper = AsyncExitStack()
        self._patience = 1

    @property
    def address(self) -> str:
        return self.addresses[0].address

    def move_on(self) -> None:
        """To the next server. It waits longer for pings there, in case the link is only slow."""
        self.close()
        if self.discover:
            # Those that are new are tried next.
            known, found = self.addresses, self.discover()
            new = [each for each in found if each not in known]
            self.addresses = deque([known[0], *new, *(each for each in list(known)[1:] if each in found)])
        self.addresses.rotate(-1)
        self._patience = min(2 * self._patience, _MAX_PATIENCE)

    def answered(self) -> None:
        self._patience = 1

    async def describe(self, *, with_tokens: bool = False) -> pb.Description:
        timeout_s = _TOKENS_TIMEOUT_S if with_tokens else CONNECT_TIMEOUT_S + 4 * self.link.rtt_s
        tried = []
        for _ in range(len(self.addresses)):
            try:
                async with (
                    asyncio.timeout(timeout_s),
                    self._call("Describe", Cardinality.UNARY_UNARY, pb.DescribeRequest, pb.Description) as call,
                ):
                    await call.send_message(pb.DescribeRequest(with_tokens=with_tokens))
                    return await call.recv_message() or pb.Description()
            except BROKEN as error:
                if isinstance(error, GRPCError) and error.status == Status.UNAUTHENTICATED:
                    raise UsageError(f"{self.address} refused this device: {error.message}") from None
                tried.append(f"{self.address} ({cause(error)})")
                self.move_on()
        raise EdgespecError(
            f"no edgespec server answers at {' or '.join(tried)}; start one with `edgespec serve`, "
            "or give its address as --server HOST:PORT, or if it has TLS, the URL from `edgespec pair`"
        )

    def reply(self) -> Stream[pb.Up, pb.Down]:
        return self._call("Reply", Cardinality.STREAM_STREAM, pb.Up, pb.Down)

    async def aclose(self) -> None:
        self.close()
        await asyncio.sleep(0)  # The transport lets go of its socket in the loop's next turn.
        await self._shaper.aclose()

    def _call(self, method: str, cardinality: Cardinality, up: type[_Up], down: type[_Down]) -> Stream[_Up, _Down]:
        endpoint = self.addresses[0]
        self._scheme, self._authority = "https" if endpoint.token else "http", endpoint.address
        metadata = {codec.CHAT_HEADER: self.chat, "authorization": endpoint.token and f"Bearer {endpoint.token}"}
        sent = {name: value for name, value in metadata.items() if value}
        return self.request(f"/{codec.SERVICE}/{method}", cardinality, up, down, metadata=sent)

    async def _create_connection(self) -> H2Protocol:
        await self._shaper.aclose()
        loop = asyncio.get_running_loop()
        timeout_s = self._patience * _PING_TIMEOUT_S + 2 * self.link.rtt_s
        protocol = _CountingProtocol(Handler(), replace(self._config, _keepalive_timeout=timeout_s), self._h2_config)
        protocol.totals = self
        endpoint = self.addresses[0]
        where: dict[str, Any] = {"host": endpoint.host, "port": endpoint.port}
        tls: dict[str, Any] = {"ssl": _tls(bool(endpoint.pin)), "server_hostname": endpoint.host}
        async with asyncio.timeout(CONNECT_TIMEOUT_S + 2 * self.link.rtt_s):
            if self.link != Link():
                sock = await self._shaper.enter_async_context(shaped(endpoint.host, endpoint.port, self.link))
                where = {"sock": sock}
            transport, _ = await loop.create_connection(lambda: protocol, **where, **tls if endpoint.token else {})
        # No call has begun, so the token has not been sent.
        session = transport.get_extra_info("ssl_object")
        if endpoint.pin and hashlib.sha256(session.getpeercert(True)).digest() != endpoint.pin:
            transport.abort()
            raise ConnectionError("its certificate is not the one in the URL")
        return protocol


@cache
def _tls(pinned: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if pinned else ssl.create_default_context()
    if pinned:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return context


def cause(error: BaseException) -> str:
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return str(error)


class _Events(EventsProcessor):
    def process_stream_reset(self, event: StreamReset) -> None:
        """A server that ends a call first also resets it, at which grpclib would drop the messages not yet read."""
        stream = self.streams.get(event.stream_id)
        if not (stream and stream.buffer._eof):
            super().process_stream_reset(event)


class _CountingProtocol(H2Protocol):
    totals: Connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, _CountingTransport(transport, self.totals)))
        self.processor = _Events(self.handler, self.connection)

    def data_received(self, data: bytes) -> None:
        self.totals.downlink_bytes += len(data)
        # Any bytes show that the link is alive, even if the answer to a ping waits behind them.
        self.connection.ping_ack_process()
        super().data_received(data)


class _CountingTransport:
    def __init__(self, transport: Any, totals: Connection) -> None:
        self._transport = transport
        self._totals = totals

    def write(self, data: bytes) -> None:
        self._totals.uplink_bytes += len(data)
        # asyncio logs writes to a closed transport, and the call learns of the break anyway.
        if not self._transport.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
