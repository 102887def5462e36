"""Runs a drafter's model in a process of its own, so that a crash or a hang in native code cannot take a reply with it.

The process reads pickled requests from its parent, answers each in turn, and ends when its input does.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import Open
from edgespec.draft_models.loading import load_backend

# A request has hung when it has taken this long, and so many times as long as the quickest pass.
HUNG_S = 5
_HUNG_PASSES = 100
_SIZE_BYTES = 4


class LoadRequest(NamedTuple):
    name: str
    context: int
    threads: int


class DraftModelInfo(NamedTuple):
    """The answer to Load: the parts of a Backend that are data."""

    context: int
    vocabulary: Vocabulary
    runs_on: str
    trees: bool
    encodes: bool
    pass_s: float


class DrafterProcess:
    """The parent's side. `failed` is told why, if the process ends by itself, hangs, or fails a pass."""

    def __init__(self, process: asyncio.subprocess.Process, failed: Callable[[str], None]) -> None:
        self._process = process
        self._failed = failed
        self._fault: EdgespecError | None = None
        self._waiting: deque[tuple[object, asyncio.Future[Any]]] = deque()
        self._patience_s = float(HUNG_S)
        # Counted in ticks, so that a phone's sleep is not taken for a hang.
        self._silent_s = 0
        self._tick: asyncio.TimerHandle | None = None
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, failed: Callable[[str], None]) -> "DrafterProcess":
        pipe, env = asyncio.subprocess.PIPE, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = sys.executable, "-P", "-c", f"from {__name__} import main; main()"
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=env), failed)

    async def ask(self, request: LoadRequest | DraftBatch | Open) -> Any:
        if self._fault:
            raise self._fault
        assert self._process.stdin
        self._process.stdin.write(_framed(request))
        self._waiting.append((request, answer := asyncio.get_running_loop().create_future()))
        # A load may be a download, of any length.
        if not (self._tick or isinstance(request, LoadRequest)):
            self._tick = asyncio.get_running_loop().call_later(1, self._watch)
        if isinstance(value := await answer, EdgespecError):
            raise value
        return value

    async def close(self) -> None:
        overdue = self._waiting and self._silent_s >= max(2, self._patience_s / HUNG_S)
        self._end("it hangs" if overdue else None)
        await self._reader

    async def _read(self) -> None:
        assert self._process.stdout and self._process.stdin
        with suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await self._process.stdout.readexactly(_SIZE_BYTES))
                value = pickle.loads(await self._process.stdout.readexactly(size))
                if self._fault:
                    continue
                (request, answer), self._silent_s = self._waiting.popleft(), 0
                if isinstance(value, DraftModelInfo):
                    self._patience_s = max(HUNG_S, _HUNG_PASSES * value.pass_s)
                elif isinstance(value, EdgespecError) and isinstance(request, DraftBatch):
                    self._end(str(value))
                if not answer.cancelled():
                    answer.set_result(value)
        self._process.stdin.close()
        self._end(f"it crashed with status {await self._process.wait()}")

    def _watch(self) -> None:
        self._tick, self._silent_s = None, self._silent_s + 1 if self._waiting else 0
        if self._silent_s > self._patience_s:
            self._end("it hangs")
        elif self._waiting:
            self._tick = asyncio.get_running_loop().call_later(1, self._watch)

    def _end(self, reason: str | None) -> None:
        if self._fault:
            return
        self._fault = EdgespecError(f"the drafter has stopped ({reason or 'closed'}); try again, or pick another")
        with suppress(ProcessLookupError):
            self._process.kill()
        if reason:
            self._failed(reason)
        while self._waiting:
            if not (answer := self._waiting.popleft()[1]).cancelled():
                answer.set_result(self._fault)


def main() -> None:
    # A signal to the whole group is the parent's to act on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="edgespec: %(message)s")
    # Native libraries may print.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    value: object
    while size := int.from_bytes(sys.stdin.buffer.read(_SIZE_BYTES)):
        try:
            match pickle.loads(sys.stdin.buffer.read(size)):
                case LoadRequest(name, context, threads):
                    backend = load_backend(name, context, threads)
                    began_at = time.monotonic()
                    backend.drafter.run(DraftBatch((0,), ((),), 1, 1, 2))
                    data = backend.drafter.context, backend.vocabulary, backend.runs_on, backend.trees
                    value = DraftModelInfo(*data, bool(backend.encode), time.monotonic() - began_at)
                case DraftBatch() as batch:
                    value = backend.drafter.run(batch)
                case Open() as request if backend.encode:
                    value = backend.encode(request)
        except Exception as error:
            value = error if isinstance(error, EdgespecError) else EdgespecError(f"{type(error).__name__}: {error}")
        with suppress(OSError):
            answers.write(_framed(value))
            answers.flush()
    os._exit(0)


def _framed(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_SIZE_BYTES) + data
