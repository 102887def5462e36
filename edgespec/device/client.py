"""The Python API for asyncio: connect to a daemon, and then iterate over a reply."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

from edgespec.core.engine import Chunk, EngineReply, Totals
from edgespec.core.errors import UsageError
from edgespec.core.reply_settings import PromptInput, Settings, make_request
from edgespec.device.connect_options import Options, read_options
from edgespec.device.remote_engine import RemoteEngine, open_engine
from edgespec.wire.address import DEFAULT_ADDRESS


class AsyncReply:
    """A stream of chunks. Generation starts when it is iterated over, and leaving the loop early cancels it."""

    def __init__(self, reply: EngineReply) -> None:
        self.totals = reply.totals
        self._reply = reply
        self._started = False

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        if self._started:
            raise UsageError("a reply can be iterated over once; read reply.totals, or call generate again")
        self._started = True
        try:
            async for chunk in self._reply:
                yield chunk
        finally:
            self._reply.cancel()


class AsyncClient:
    """A connection to a daemon, with a drafter. Make one with `connect_async`. Its replies may overlap."""

    def __init__(self, engine: RemoteEngine) -> None:
        self._engine = engine

    @property
    def target(self) -> str:
        """The name of the server's target model. It is empty until a server has answered."""
        return self._engine.model_name

    def generate(self, prompt: PromptInput, **settings: Unpack[Settings]) -> AsyncReply:
        """Returns the reply to one user message, or to a chat of `{"role": ..., "content": ...}` messages."""
        return AsyncReply(self._engine.start_reply(make_request(prompt, settings), user=""))

    async def prefill(self, prompt: PromptInput, **settings: Unpack[Settings]) -> Totals:
        """Has the server cache a prompt that is still being typed, so that `generate` with it starts at once.

        It returns when that is done, or when it has given way to this client's next request.
        """
        request = make_request(prompt, settings).copy_unchecked(prefill_only=True)
        reply = AsyncReply(self._engine.start_reply(request, user=""))
        async for _ in reply:
            pass
        return reply.totals


@asynccontextmanager
async def connect_async(server: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> AsyncIterator[AsyncClient]:
    """Connects to the first daemon of HOST:PORT[,HOST:PORT...] that answers, and loads the drafter."""
    async with open_engine(read_options(server, options)) as engine:
        yield AsyncClient(engine)
