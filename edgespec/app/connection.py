"""One HTTP/1.1 connection, with the deadlines that uvicorn lacks.

It always parses with h11. uvicorn would otherwise prefer httptools, which loses the body of a request that offers to
upgrade to HTTP/2, as curl --http2 and Java's client do.
"""

import asyncio
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

# A connection is cut if its client reads nothing for this long while there is more to send.
SEND_TIMEOUT_S = 30.0
# A connection is cut after between one and two of these with no complete request header and no response under way.
IDLE_TIMEOUT_S = 75.0
# Beyond this, each new connection closes the one that has been idle longest. A process often has only 1,024 files.
MAX_CONNECTIONS = 512


class Connection(H11Protocol):
    """Cutting the connection looks to the application like a disconnect, which cancels the request's replies."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So `pause_writing` is called as soon as the system's own buffer is full.
        transport.set_write_buffer_limits(high=1, low=0)
        self._send_timer: asyncio.TimerHandle | None = None
        self._was_idle = True
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, self._check_idle)
        self._last_used_at = time.monotonic()
        if len(self.connections) > MAX_CONNECTIONS:
            self._close_idlest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_send_timer()
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timer = self.loop.call_later(SEND_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_send_timer()

    def on_response_complete(self) -> None:
        self._was_idle = False
        self._last_used_at = time.monotonic()
        super().on_response_complete()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _close_idlest(self) -> None:
        """If all the others are busy, that is this one."""
        idle = [other for other in self.connections if isinstance(other, Connection) and other._is_idle]
        idlest = min(idle, key=lambda other: other._last_used_at)
        self.connections.discard(idlest)
        idlest.transport.abort()

    def _cancel_send_timer(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()

    def _check_idle(self) -> None:
        if self._is_idle and self._was_idle:
            self.transport.abort()
            return
        self._was_idle = self._is_idle
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, self._check_idle)
