"""Runs a reply in a task and queues its chunks, so that a slow reader delays neither drafting nor commits."""

import asyncio
from collections.abc import Callable
from typing import Self

from edgespec.core.engine import Chunk, Totals
from edgespec.core.errors import EdgespecError

Deliver = Callable[[Chunk], None]


class ReplyTask:
    """An `EngineReply`. `start` creates the task, which passes each chunk to the function that it is given.

    The task starts only when the reply is iterated over. So a reply can be made outside the event loop's thread.
    """

    def __init__(self, totals: Totals, start: Callable[[Deliver], asyncio.Task[None]]) -> None:
        self.totals = totals
        self._start = start
        self._task: asyncio.Task[None] | None = None
        # None marks the end of the task.
        self._chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()

    def __aiter__(self) -> Self:
        self._task = self._start(self._chunks.put_nowait)
        self._task.add_done_callback(lambda _: self._chunks.put_nowait(None))
        return self

    async def __anext__(self) -> Chunk:
        assert self._task
        if chunk := await self._chunks.get():
            return chunk
        if self._task.cancelled():
            raise EdgespecError("the client was closed during the reply; read replies inside its `with` block")
        self._task.result()  # Raises the task's error, if it failed.
        raise StopAsyncIteration

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
