"""A gRPC connection to one of several daemons. It can run over a shaped link, and it counts the bytes that it moves."""

import asyncio
import os
import ssl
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

from edgespec.core.errors import TOKEN_REFUSED, EdgespecError, UsageError
from edgespec.credentials.chain import matches_pin, parse_chain
from edgespec.drafting.server_ring import CONNECT_TIMEOUT_S, PING_PERIOD_S, ServerRing
from edgespec.wire import codec
from edgespec.wire.address import Endpoint
from edgespec.wire.link import Link
from edgespec.wire.shaper import shaped
from edgespec.wire.v1 import edgespec_pb2 as pb

# Downloading the target's whole vocabulary takes much longer than a plain Describe.
_VOCABULARY_TIMEOUT_S = 120.0
# Pings detect a dead link. They are sent only during a call, since they keep a phone's radio awake.
_CONFIG = Configuration(
    _keepalive_time=PING_PERIOD_S, _http2_max_pings_without_data=0, _http2_min_sent_ping_interval_without_data=1.0
)

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

# Everything that a broken connection or a refused call can raise.
CALL_ERRORS = (OSError, StreamTerminatedError, ProtocolError, H2Error, GRPCError)


class Connection(Channel):
    """Connects to the first of `addresses` when it is first used, and again after a break."""

    def __init__(self, addresses: Sequence[Endpoint], link: Link | None) -> None:
        super().__init__(addresses[0].host, addresses[0].port, config=_CONFIG)
        # A load balancer hashes this header, to send a chat to the server that has it in its prefix cache.
        self.chat = ""
        # Returns the servers that are available now. It is None if the list of servers is fixed.
        self.discover: Callable[[], Sequence[Endpoint]] | None = None
        self.uplink_bytes = 0
        self.downlink_bytes = 0
        self.link = link or Link()
        self._shaper = AsyncExitStack()
        self._ring = ServerRing(addresses)

    @property
    def addresses(self) -> Sequence[Endpoint]:
        """The current server, and then the others in the order in which they will be tried."""
        return self._ring.servers

    @property
    def address(self) -> str:
        return self.addresses[0].address

    def refresh_addresses(self) -> None:
        if self.discover:
            self._ring.refresh(self.discover())

    def move_on(self) -> None:
        """Switches to the next server."""
        self.close()
        self.refresh_addresses()
        self._ring.move_on()

    def reset_ping_timeout(self) -> None:
        self._ring.reset_ping_timeout()

    async def describe(self) -> pb.Description:
        """Asks each server in turn to describe itself, and stays with the first that answers.

        Moving on closes the connection, so this is not for use during a reply's call.
        """
        failures = []
        for _ in range(len(self.addresses)):
            try:
                return await self._describe_current(with_tokens=False)
            except CALL_ERRORS as error:
                if isinstance(error, GRPCError) and error.status == Status.UNAUTHENTICATED:
                    raise UsageError(
                        f"{self.address} refused this device: {error.message}", code=TOKEN_REFUSED
                    ) from None
                failures.append(f"{self.address} ({describe_error(error)})")
                self.move_on()
        raise EdgespecError(
            f"no edgespec server answers at {' or '.join(failures)}; start one with `edgespec serve`, "
            "or give its address as --server HOST:PORT (that of --listen, not of --http), "
            "or if it has TLS, the URL from `edgespec pair`"
        )

    async def download_vocabulary(self) -> list[bytes]:
        """Returns the pieces of the current server's target model. A failure leaves any other call running."""
        try:
            description = await self._describe_current(with_tokens=True)
        except CALL_ERRORS as error:
            raise EdgespecError(f"{self.address} did not send its vocabulary ({describe_error(error)})") from None
        return list(description.tokens)

    def reply(self) -> Stream[pb.Up, pb.Down]:
        """Returns a new Reply call to the current server."""
        return self._call("Reply", Cardinality.STREAM_STREAM, pb.Up, pb.Down)

    async def aclose(self) -> None:
        self.close()
        await asyncio.sleep(0)  # The transport lets go of its socket in the event loop's next turn.
        await self._shaper.aclose()

    async def _describe_current(self, *, with_tokens: bool) -> pb.Description:
        timeout_s = _VOCABULARY_TIMEOUT_S if with_tokens else CONNECT_TIMEOUT_S + 4 * self.link.rtt_s
        async with (
            asyncio.timeout(timeout_s),
            self._call("Describe", Cardinality.UNARY_UNARY, pb.DescribeRequest, pb.Description) as call,
        ):
            await call.send_message(pb.DescribeRequest(with_tokens=with_tokens))
            return await call.recv_message() or pb.Description()

    def _call(
        self, method: str, cardinality: Cardinality, request_type: type[_Request], response_type: type[_Response]
    ) -> Stream[_Request, _Response]:
        endpoint = self.addresses[0]
        # grpclib fixes these two when a channel is made, but this one changes servers. A token always implies TLS.
        self._scheme = "https" if endpoint.token else "http"
        self._authority = endpoint.address
        metadata = {}
        if self.chat:
            metadata[codec.CHAT_HEADER] = self.chat
        if endpoint.token:
            metadata["authorization"] = f"Bearer {endpoint.token}"
        return self.request(f"/{codec.SERVICE}/{method}", cardinality, request_type, response_type, metadata=metadata)

    async def _create_connection(self) -> H2Protocol:
        """grpclib calls this whenever it needs a new connection."""
        await self._shaper.aclose()
        config = replace(self._config, _keepalive_timeout=self._ring.ping_timeout_s + 2 * self.link.rtt_s)
        protocol = _CountingProtocol(Handler(), config, self._h2_config)
        protocol.totals = self
        endpoint = self.addresses[0]
        async with asyncio.timeout(CONNECT_TIMEOUT_S + 2 * self.link.rtt_s):
            transport = await self._connect(endpoint, protocol)
        # No call has begun yet, so a server with the wrong certificate never sees the token.
        if endpoint.pin and not _is_pinned(transport, endpoint.pin):
            transport.abort()
            raise ConnectionError("its certificate is not the one in the URL")
        return protocol

    async def _connect(self, endpoint: Endpoint, protocol: H2Protocol) -> asyncio.Transport:
        options: dict[str, Any] = {}
        if self.link == Link():
            options.update(host=endpoint.host, port=endpoint.port)
        else:
            options["sock"] = await self._shaper.enter_async_context(shaped(endpoint.host, endpoint.port, self.link))
        if endpoint.token:
            options.update(ssl=_tls_context(pinned=bool(endpoint.pin)), server_hostname=endpoint.host)
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: protocol, **options)
        return transport


def describe_error(error: BaseException) -> str:
    """Returns a few words on why a call failed, for a message to the user."""
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return str(error)


@cache
def _tls_context(*, pinned: bool) -> ssl.SSLContext:
    if pinned:
        # The caller compares the certificate with the pin, in place of the usual checks.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    else:
        context = ssl.create_default_context()
    context.set_alpn_protocols(["h2"])
    return context


def _is_pinned(transport: asyncio.Transport, pin: bytes) -> bool:
    # Python has this method since 3.10, but `SSLObject` passes it on only since 3.13.
    sent = transport.get_extra_info("ssl_object")._sslobj.get_unverified_chain()
    try:
        return matches_pin(parse_chain("".join(certificate.public_bytes() for certificate in sent)), pin)
    except ValueError:
        return False


class _KeepUnreadMessages(EventsProcessor):
    """Ignores the reset that follows a call which the server has ended. grpclib would drop the unread messages."""

    def process_stream_reset(self, event: StreamReset) -> None:
        stream = self.streams.get(event.stream_id)
        ended_by_server = stream is not None and stream.buffer._eof
        if not ended_by_server:
            super().process_stream_reset(event)


class _CountingProtocol(H2Protocol):
    """Adds the bytes of one HTTP/2 connection to the counts in `totals`."""

    totals: Connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, _CountingTransport(transport, self.totals)))
        self.processor = _KeepUnreadMessages(self.handler, self.connection)

    def data_received(self, data: bytes) -> None:
        self.totals.downlink_bytes += len(data)
        # Any bytes show that the link is alive, even if the answer to a ping is queued behind them.
        self.connection.ping_ack_process()
        super().data_received(data)


class _CountingTransport:
    def __init__(self, transport: Any, totals: Connection) -> None:
        self._transport = transport
        self._totals = totals

    def write(self, data: bytes) -> None:
        self._totals.uplink_bytes += len(data)
        # asyncio would log a write to a closed transport, and the call learns of the break anyway.
        if not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._transport.close()
        # With TLS, asyncio would keep the socket until the server answers, which may be after the event loop has ended.
        self._transport.abort()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
