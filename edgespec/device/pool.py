"""A client's connections. Replies that overlap have one each, so that each reply can count its own bytes."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from edgespec.device.connection import Connection
from edgespec.wire.address import Endpoint
from edgespec.wire.link import Link


class ConnectionPool:
    def __init__(self, servers: Sequence[Endpoint], link: Link | None) -> None:
        # The servers that a new connection tries, in order.
        self.servers = servers
        # With a broker, this returns the current servers, for a connection that must fail over.
        self.discover: Callable[[], Sequence[Endpoint]] | None = None
        self._link = link
        self._idle: list[Connection] = []

    @contextmanager
    def borrow(self, credential: bytes) -> Iterator[Connection]:
        """Lends an idle or new connection, for requests with the prefix cache that `credential` names."""
        connection = self._idle.pop() if self._idle else Connection(self.servers, self._link)
        # A load balancer routes by this header. It is a hash, so that the credential itself stays out of its logs.
        connection.chat = hashlib.sha256(credential).hexdigest()[:12] if credential else ""
        connection.discover = self.discover
        try:
            yield connection
        finally:
            self._idle.append(connection)

    async def close(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._idle))
