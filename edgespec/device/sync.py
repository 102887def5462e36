"""The blocking Python API. It runs the asynchronous client on an event loop in a background thread."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from threading import Thread
from typing import TypeVar, Unpack

from edgespec.core.engine import Chunk, Totals
from edgespec.core.errors import UsageError
from edgespec.core.reply_settings import PromptInput, Settings
from edgespec.device.client import AsyncClient, AsyncReply, connect_async
from edgespec.device.connect_options import Options
from edgespec.wire.address import DEFAULT_ADDRESS

_T = TypeVar("_T")


class Reply:
    """A stream of chunks. Generation starts when it is iterated over, and leaving the loop early cancels it."""

    def __init__(self, reply: AsyncReply, loop: asyncio.AbstractEventLoop) -> None:
        self.totals = reply.totals
        self._reply = reply
        self._loop = loop

    def __iter__(self) -> Iterator[Chunk]:
        chunks = aiter(self._reply)

        # asyncio closes an abandoned generator on the loop that first advanced it. So `anext` must be called on the
        # loop's thread, or leaving early would not cancel the reply.
        async def next_chunk() -> Chunk | None:
            return await anext(chunks, None)

        while chunk := _run_on(self._loop, next_chunk()):
            yield chunk


class Client:
    """A connection to a daemon, with a drafter. Make one with `connect`."""

    def __init__(self, client: AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
        self._client = client
        self._loop = loop

    @property
    def target(self) -> str:
        """The name of the server's target model. It is empty until a server has answered."""
        return self._client.target

    def generate(self, prompt: PromptInput, **settings: Unpack[Settings]) -> Reply:
        """Returns the reply to one user message, or to a chat of `{"role": ..., "content": ...}` messages."""
        return Reply(self._client.generate(prompt, **settings), self._loop)

    def prefill(self, prompt: PromptInput, **settings: Unpack[Settings]) -> Totals:
        """Like `AsyncClient.prefill`. It blocks, so call it on a thread of its own."""
        return _run_on(self._loop, self._client.prefill(prompt, **settings))


@contextmanager
def connect(server: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> Iterator[Client]:
    """Connects to the first daemon of HOST:PORT[,HOST:PORT...] that answers, and loads the drafter."""
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, name="edgespec", daemon=True)
    thread.start()
    stack = AsyncExitStack()
    try:
        client = _run_on(loop, stack.enter_async_context(connect_async(server, **options)))
        yield Client(client, loop)
    finally:
        _run_on(loop, stack.aclose())
        _run_on(loop, loop.shutdown_asyncgens())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _run_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[_T]) -> _T:
    """Runs `awaitable` on the loop's thread, and blocks until it has a result."""

    async def run() -> _T:
        return await awaitable

    if loop.is_closed():
        if isinstance(awaitable, Coroutine):
            awaitable.close()
        raise UsageError("the client is closed; read replies inside its `with` block")
    future: Future[_T] = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # This stops the work if Ctrl-C has interrupted the wait.
