"""ASGI plumbing for responses that take a while: server-sent events, and cancellation when the client disconnects."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send


class CancellableResponse(Response):
    """A response that the coroutine `respond` sends, status and all. If the client disconnects, that is cancelled."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            done, _ = await asyncio.wait((responding, watching), return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            responding.cancel()
            watching.cancel()


class EventStream:
    """Writes server-sent events.

    Status 200 goes out with the first event and no sooner. Until then, a request that the engine refuses can still get
    an error status.
    """

    def __init__(self, send: Send) -> None:
        self.has_started = False
        self._send = send

    async def send(self, data: str, *, is_last: bool = False) -> None:
        if not self.has_started:
            self.has_started = True
            headers = [(b"content-type", b"text/event-stream")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})


async def _wait_for_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
