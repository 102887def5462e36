"""The Python API without asyncio. The asynchronous client runs on a thread behind it."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from threading import Thread
from typing import TypeVar, Unpack

from edgespec.core.errors import UsageError
from edgespec.device.client import AsyncClient, AsyncReply, Chunk, Options, connect_async
from edgespec.device.request import PromptInput, Settings
from edgespec.wire.address import DEFAULT_ADDRESS

_T = TypeVar("_T")


class Reply:
    """Starts when it is iterated over. Leaving the loop early cancels it."""

    def __init__(self, reply: AsyncReply, loop: asyncio.AbstractEventLoop) -> None:
        self.totals = reply.totals
        self._reply = reply
        self._loop = loop

    def __iter__(self) -> Iterator[Chunk]:
        chunks = aiter(self._reply)

        # Begun on the loop's thread, `chunks` is closed there too, once nothing refers to it.
        async def following() -> Chunk | None:
            return await anext(chunks, None)

        while chunk := _wait(self._loop, following()):
            yield chunk


class Client:
    """Made by `connect`."""

    def __init__(self, client: AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
        self._client = client
        self._loop = loop

    @property
    def target(self) -> str:
        """The name of the server's model, or empty until a server has answered."""
        return self._client.target

    def generate(self, prompt: PromptInput, **settings: Unpack[Settings]) -> Reply:
        """A reply to one user message, or to a chat of `{"role": ..., "content": ...}` messages."""
        return Reply(self._client.generate(prompt, **settings), self._loop)


@contextmanager
def connect(server: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> Iterator[Client]:
    """Connects to the first daemon of HOST:PORT[,HOST:PORT...] that answers, and loads the drafter."""
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, name="edgespec", daemon=True)
    thread.start()
    stack = AsyncExitStack()
    try:
        yield Client(_wait(loop, stack.enter_async_context(connect_async(server, **options))), loop)
    finally:
        _wait(loop, stack.aclose())
        _wait(loop, loop.shutdown_asyncgens())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _wait(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[_T]) -> _T:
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
        future.cancel()  # On Ctrl-C.
