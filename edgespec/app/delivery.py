"""Sends the response to a request whose replies have been started. It can take minutes, so three tasks share it.

- The sender waits until the engine has admitted the replies. A refusal up to then gets an error status. A stream's
  headers go out at that moment, before the prompt is prefilled, and any later error becomes its last event.
- The watchdog ends the response if the user's token is revoked or the server stops. It keeps a silent stream alive.
- The third task waits for the client to disconnect, which cancels the others.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgespec.app.exchange import Exchange, StreamFormat, encode_json
from edgespec.app.failure import describe_failure
from edgespec.app.request_log import log_fields
from edgespec.core.engine import EngineReply

KEEP_ALIVE_S = 5.0
_WATCH_PERIOD_S = 0.25
# The connection's deadline applies to each piece that is sent, so a slow client gets through a body of any size.
_PIECE_BYTES = 32 << 10


class Delivery(Response):
    """`check` raises an error if the response may not go on. `held` is closed when the response ends."""

    def __init__(
        self, exchange: Exchange, replies: Sequence[EngineReply], check: Callable[[], None], held: ExitStack
    ) -> None:
        super().__init__()
        self._exchange = exchange
        self._replies = replies
        self._check = check
        self._held = held
        # This is None until the headers of a stream have been sent.
        self._stream: _Stream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fields = log_fields(scope)
        with self._held:
            try:
                await self._run_tasks(receive, send)
            except Exception as error:
                if not self._stream:
                    raise
                failure = describe_failure(error)
                fields["stream_error"] = failure.status
                # Stop generating first, since a client that has stopped reading makes the write wait.
                for reply in self._replies:
                    reply.cancel()
                await self._stream.close(self._exchange.format_stream_failure(failure))
            finally:
                fields["prompt_tokens"] = sum(reply.totals.prompt_tokens for reply in self._replies)
                fields["tokens"] = sum(len(reply.totals.tokens) for reply in self._replies)

    async def _run_tasks(self, receive: Receive, send: Send) -> None:
        """Returns, or raises, as soon as one of the tasks does."""
        sender = asyncio.create_task(self._send_response(send))
        tasks = [sender, asyncio.create_task(self._watch()), asyncio.create_task(_wait_for_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            (sender if sender in done else done.pop()).result()
        finally:
            for task in tasks:
                task.cancel()

    async def _send_response(self, send: Send) -> None:
        await asyncio.gather(*(reply.wait_until_admitted() for reply in self._replies))
        stream_format = self._exchange.stream_format
        if not stream_format:
            await self._send_whole(send)
            return
        self._stream = await _Stream.open(stream_format, send)
        await self._exchange.stream(self._replies, self._stream.write)
        await self._stream.close("")

    async def _send_whole(self, send: Send) -> None:
        response = await self._exchange.collect(self._replies)
        body = (await asyncio.to_thread(encode_json, response)).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_in_pieces(send, body)
        await send({"type": "http.response.body"})

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_PERIOD_S)
            self._check()
            if self._stream:
                await self._stream.keep_alive()


class _Stream:
    """The body of a streamed response."""

    def __init__(self, stream_format: StreamFormat, send: Send) -> None:
        self._format = stream_format
        self._send = send
        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()

    @classmethod
    async def open(cls, stream_format: StreamFormat, send: Send) -> "_Stream":
        # The second header stops nginx from holding the events back.
        headers = [(b"content-type", stream_format.media_type.encode()), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return cls(stream_format, send)

    async def write(self, text: str) -> None:
        async with self._writing:
            await _send_in_pieces(self._send, text.encode())
        self._written_at = time.monotonic()

    async def keep_alive(self) -> None:
        """If a write is waiting, the client is not reading. The watchdog must not then wait as well."""
        if not self._writing.locked() and time.monotonic() > self._written_at + KEEP_ALIVE_S:
            await self.write(self._format.keep_alive)

    async def close(self, text: str) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": False})


async def _send_in_pieces(send: Send, data: bytes) -> None:
    for start in range(0, len(data), _PIECE_BYTES):
        await send({"type": "http.response.body", "body": data[start : start + _PIECE_BYTES], "more_body": True})


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
