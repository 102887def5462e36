"""Gives a real TCP connection the delay, rate and loss of a `Link`, by relaying its bytes in user space."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from edgespec.wire.link import SEGMENT_BYTES, Link, Pipe

# With this many segments in flight in one direction, the relay stops reading, as a full TCP window would.
_WINDOW_SEGMENTS = 1024
# On exit, the relay waits one round trip and this much longer for the server to take the bytes that are in flight.
_LINGER_S = 2.0

# Segments on their way, each with the time at which it arrives.
_InFlight = asyncio.Queue[tuple[float, bytes]]


@asynccontextmanager
async def shaped(host: str, port: int, link: Link) -> AsyncIterator[socket.socket]:
    """Connects to `host:port` and yields a non-blocking socket whose traffic reaches it over `link`.

    The relay runs on the current event loop. The socket is closed on exit, so close any transport on it first.
    """
    with await _connect(host, port) as server:
        client, relay_end = socket.socketpair()
        with client, relay_end:
            client.setblocking(False)
            relay_end.setblocking(False)
            up, down = link.pipes(random.getrandbits(64))
            uplink = asyncio.create_task(_relay(relay_end, server, up))
            downlink = asyncio.create_task(_relay(server, relay_end, down))
            try:
                yield client
                _end_writing(client)
                await asyncio.wait([uplink], timeout=link.rtt_s + _LINGER_S)
            finally:
                uplink.cancel()
                downlink.cancel()
                # The event loop must stop watching the sockets before they close.
                await asyncio.wait([uplink, downlink])


async def _connect(host: str, port: int) -> socket.socket:
    """Returns a connection to the first of the host's addresses that accepts one."""
    loop = asyncio.get_running_loop()
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind, protocol) as attempt:
                attempt.setblocking(False)
                attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(attempt, address)
                return attempt.dup()  # The `with` closes the original, whether or not it connected.
        except OSError as error:
            failure = error
    raise failure


async def _relay(source: socket.socket, sink: socket.socket, pipe: Pipe) -> None:
    """Relays one direction until the source closes. The close travels as an empty segment, with the same delay."""
    in_flight: _InFlight = asyncio.Queue(_WINDOW_SEGMENTS)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_read_segments(source, pipe, in_flight))
        await _deliver_segments(in_flight, sink)


async def _read_segments(source: socket.socket, pipe: Pipe, in_flight: _InFlight) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            segment = await loop.sock_recv(source, SEGMENT_BYTES)
        except OSError:
            segment = b""
        arrives_at = pipe.arrival(len(segment), loop.time())
        await in_flight.put((arrives_at, segment))
        if not segment:
            return


async def _deliver_segments(in_flight: _InFlight, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while True:
        arrives_at, segment = await in_flight.get()
        await asyncio.sleep(arrives_at - loop.time())
        if not segment:
            _end_writing(sink)
            return
        # If the sink has gone, the segment is dropped. The source finds out when the other direction closes.
        with suppress(OSError):
            await loop.sock_sendall(sink, segment)


def _end_writing(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
