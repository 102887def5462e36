"""Runs the draft model in a child process, so that a crash or a hang in native code does not end the reply.

The parent writes pickled requests to the child's standard input, each after its length. The child answers them in order
on its standard output, and exits when its input ends. The requests and their answers are:

    LoadRequest   loads the model           DraftModelInfo
    DraftFor      sets the vocabulary       nothing
    DraftBatch    runs one forward pass     the candidates for each path
    Look          works on the images       whether they are done
    Open          tokenizes the prompt      the same request, with token ids

The answer to a request that fails is an EdgespecError.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import EdgespecError
from edgespec.core.images import without_images
from edgespec.core.interfaces import DraftBatch, Drafter
from edgespec.core.messages import Open
from edgespec.draft_models.backend import Backend, Look
from edgespec.draft_models.loading import SMALLEST_BATCH, load_backend
from edgespec.draft_models.mapping import map_backend

# A request counts as hung once it has taken both this many seconds and the time of this many one-row forward passes.
HUNG_S = 5
_HUNG_PASSES = 100
_LENGTH_BYTES = 4


class LoadRequest(NamedTuple):
    name: str
    context: int
    threads: int
    # The model's LoRA adapters, by name.
    loras: Mapping[str, Path] = {}


class DraftFor(NamedTuple):
    """Says that later batches are in a vocabulary with these pieces. With None, they are in the model's own."""

    pieces: Sequence[bytes] | None


class DraftModelInfo(NamedTuple):
    """What the parent needs to know about the loaded model."""

    context: int
    vocabulary: Vocabulary
    runs_on: str
    # Whether one forward pass can score several paths of the draft tree.
    trees: bool
    # Whether the model has a tokenizer, which it needs in order to answer offline.
    encodes: bool
    # The time of a forward pass over one row.
    pass_s: float
    # Whether it can see images.
    sees: bool = False


_Request = LoadRequest | DraftFor | DraftBatch | Look | Open


class _Pending(NamedTuple):
    request: _Request
    answer: asyncio.Future[Any]


class DrafterProcess:
    """The parent's handle on the child.

    If the child exits, hangs or fails a forward pass, it is killed, and `on_failure` is called once with the reason.
    """

    def __init__(self, process: asyncio.subprocess.Process, on_failure: Callable[[str], None]) -> None:
        self._process = process
        self._on_failure = on_failure
        # Once the child has stopped, every request fails with this.
        self._error: EdgespecError | None = None
        self._pending: deque[_Pending] = deque()
        self._timeout_s = float(HUNG_S)
        # The watchdog counts ticks and reads no clock, so that a phone's sleep does not look like a hang.
        self._silent_s = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._reader = asyncio.create_task(self._read_answers())

    @classmethod
    async def spawn(cls, on_failure: Callable[[str], None]) -> "DrafterProcess":
        # The child imports from the same places as the parent, and -P keeps the working directory out of those.
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, env=environment
        )
        return cls(process, on_failure)

    async def ask(self, request: _Request) -> Any:
        """Sends a request and returns its answer. Raises an EdgespecError if the request or the child fails."""
        if self._error:
            raise self._error
        assert self._process.stdin
        self._process.stdin.write(_frame(request))
        future = asyncio.get_running_loop().create_future()
        self._pending.append(_Pending(request, future))
        # Loading has no timeout, because it may include a download.
        if not self._watchdog and not isinstance(request, LoadRequest):
            self._schedule_watchdog()
        answer = await future
        if isinstance(answer, EdgespecError):
            raise answer
        return answer

    async def close(self) -> None:
        """Kills the child. It reports a likely hang now, because the client may exit before the hang's timeout."""
        looks_hung = self._pending and self._silent_s >= max(2, self._timeout_s / HUNG_S)
        self._stop("it hangs" if looks_hung else None)
        await self._reader

    async def _read_answers(self) -> None:
        assert self._process.stdout and self._process.stdin
        try:
            while True:
                length = int.from_bytes(await self._process.stdout.readexactly(_LENGTH_BYTES))
                answer = pickle.loads(await self._process.stdout.readexactly(length))
                if not self._error:
                    self._deliver(answer)
        except asyncio.IncompleteReadError:
            pass  # The child has exited.
        except Exception as error:
            self._stop(f"its answer cannot be read: {error!r}")
        self._process.stdin.close()
        status = await self._process.wait()
        self._stop(f"it crashed with status {status}")

    def _deliver(self, answer: object) -> None:
        request, future = self._pending.popleft()
        self._silent_s = 0
        if isinstance(answer, DraftModelInfo):
            self._timeout_s = max(HUNG_S, _HUNG_PASSES * answer.pass_s)
        elif isinstance(answer, EdgespecError) and isinstance(request, DraftFor | DraftBatch):
            self._stop(str(answer))
        if not future.cancelled():
            future.set_result(answer)

    def _schedule_watchdog(self) -> None:
        self._watchdog = asyncio.get_running_loop().call_later(1, self._check_for_hang)

    def _check_for_hang(self) -> None:
        self._watchdog = None
        if not self._pending:
            self._silent_s = 0
            return
        self._silent_s += 1
        if self._silent_s > self._timeout_s:
            self._stop("it hangs")
        else:
            self._schedule_watchdog()

    def _stop(self, failure: str | None) -> None:
        """Kills the child and fails the pending requests. `failure` is None for an ordinary close."""
        if self._error:
            return
        self._error = EdgespecError(f"the drafter has stopped ({failure or 'closed'}); try again, or pick another")
        with suppress(ProcessLookupError):
            self._process.kill()
        if failure:
            self._on_failure(failure)
        while self._pending:
            future = self._pending.popleft().answer
            if not future.cancelled():
                future.set_result(self._error)


def main() -> None:
    """The child's entry point."""
    # Ctrl-C signals the whole process group. It is the parent's job to stop the child.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="edgespec: %(message)s")
    # Native libraries may print, which would corrupt the answers. So their output goes to standard error.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answer: object
    mapped: Drafter | None = None
    while length := int.from_bytes(sys.stdin.buffer.read(_LENGTH_BYTES)):
        try:
            match pickle.loads(sys.stdin.buffer.read(length)):
                case LoadRequest(name, context, threads, loras):
                    backend = load_backend(name, context, threads, loras)
                    answer = _describe(backend)
                case DraftFor(pieces):
                    mapped = None if pieces is None else map_backend(backend, pieces)
                    answer = None
                case DraftBatch() as batch if mapped:
                    answer = mapped.run(_blinded(batch))
                case DraftBatch() as batch:
                    answer = backend.drafter.run(backend.sight.view(batch) if backend.sight else _blinded(batch))
                case Look() as look if backend.sight:
                    answer = backend.sight.look(look)
                case Open() as request if backend.encode:
                    answer = backend.encode(request)
        except EdgespecError as error:
            answer = error
        except Exception as error:
            answer = EdgespecError(f"{type(error).__name__}: {error}")
        with suppress(OSError):
            answers.write(_frame(answer))
            answers.flush()
    os._exit(0)


def _blinded(batch: DraftBatch) -> DraftBatch:
    return replace(batch, prefix=without_images(batch.prefix, batch.images), images=()) if batch.images else batch


def _describe(backend: Backend) -> DraftModelInfo:
    began_at = time.monotonic()
    backend.drafter.run(SMALLEST_BATCH)
    pass_s = time.monotonic() - began_at
    return DraftModelInfo(
        context=backend.drafter.context,
        vocabulary=backend.vocabulary,
        runs_on=backend.runs_on,
        trees=backend.trees,
        encodes=bool(backend.encode),
        pass_s=pass_s,
        sees=bool(backend.sight),
    )


def _frame(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES) + data
