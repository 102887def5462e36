"""Makes a real TCP connection behave like a modelled link, by relaying it in user space."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from edgespec.wire.link import SEGMENT_BYTES, Link, Pipe

# Segments in flight in one direction. Beyond them the relay stops reading, as a full TCP window would.
_WINDOW_SEGMENTS = 1024
# How long, beyond a round trip, leaving waits for a server that reads slowly or not at all.
_LINGER_S = 2.0


@asynccontextmanager
async def shaped(host: str, port: int, link: Link) -> AsyncIterator[socket.socket]:
    """Connects to `host:port` and yields a non-blocking socket whose traffic reaches it over `link`.

    The relay runs on the current event loop. Leaving closes the socket, so close any transport on it first.
    """
    with await _connect(host, port) as server:
        client, relay = socket.socketpair()
        with client, relay:
            client.setblocking(False)
            relay.setblocking(False)
            up, down = link.pipes(random.getrandbits(64))
            uplink = asyncio.create_task(_carry(relay, server, up))
            downlink = asyncio.create_task(_carry(server, relay, down))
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
    loop = asyncio.get_running_loop()
    failure = OSError(f"{host} has no address")
    for family, kind, protocol, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind, protocol) as attempt:
                attempt.setblocking(False)
                attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(attempt, address)
                return attempt.dup()
        except OSError as error:
            failure = error
    raise failure


async def _carry(source: socket.socket, sink: socket.socket, pipe: Pipe) -> None:
    """Relays one direction to its end. An empty segment stands for the close, and travels like any other."""
    loop = asyncio.get_running_loop()
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_WINDOW_SEGMENTS)

    async def read() -> None:
        while True:
            try:
                segment = await loop.sock_recv(source, SEGMENT_BYTES)
            except OSError:
                segment = b""
            await in_flight.put((pipe.arrival(len(segment), loop.time()), segment))
            if not segment:
                return

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(read())
        while True:
            arrival, segment = await in_flight.get()
            await asyncio.sleep(arrival - loop.time())
            if not segment:
                _end_writing(sink)
                return
            # A sink that is gone takes nothing more. The source learns of it through the other direction.
            with suppress(OSError):
                await loop.sock_sendall(sink, segment)


def _end_writing(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
