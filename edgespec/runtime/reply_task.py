"""Runs a reply in a task and queues its chunks, so that a slow reader delays neither drafting nor commits."""

import asyncio
from collections.abc import Callable
from typing import Self

from edgespec.core.engine import Chunk, Totals
from edgespec.core.errors import EdgespecError


class ReplyTask:
    """An `EngineReply`. `start` creates the task, which calls `admit` and `deliver`, and fills in `totals`.

    The task starts only when the reply is first waited for. So a reply can be made outside the event loop's thread.
    """

    def __init__(self, totals: Totals, start: Callable[["ReplyTask"], asyncio.Task[None]]) -> None:
        self.totals = totals
        self._start = start
        self._task: asyncio.Task[None] | None = None
        self._is_admitted = False
        self._admitted_or_ended = asyncio.Event()
        # None marks the end of the task.
        self._chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()

    def admit(self, model: str, prompt_tokens: int) -> None:
        """Records that a model has taken the request. Only the first call counts, since a reply may be resumed."""
        if not self._is_admitted:
            self._is_admitted = True
            self.totals.model = model
            self.totals.prompt_tokens = prompt_tokens
            self._admitted_or_ended.set()

    def deliver(self, chunk: Chunk) -> None:
        # A reply that the draft model writes offline never reaches a server.
        self.admit(self.totals.model, self.totals.prompt_tokens)
        self._chunks.put_nowait(chunk)

    async def wait_until_admitted(self) -> None:
        self._ensure_started()
        await self._admitted_or_ended.wait()
        if not self._is_admitted:
            self._raise_if_failed()

    def __aiter__(self) -> Self:
        self._ensure_started()
        return self

    async def __anext__(self) -> Chunk:
        if chunk := await self._chunks.get():
            return chunk
        self._raise_if_failed()
        raise StopAsyncIteration

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _ensure_started(self) -> None:
        if not self._task:
            self._task = self._start(self)
            self._task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # The reader may have gone, and asyncio would then log the error as never retrieved.
        self._admitted_or_ended.set()
        self._chunks.put_nowait(None)

    def _raise_if_failed(self) -> None:
        assert self._task
        if self._task.cancelled():
            raise EdgespecError("the client was closed during the reply; read replies inside its `with` block")
        self._task.result()
