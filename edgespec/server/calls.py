"""The life of a call, on any transport. A call carries the messages of one reply between a device and the verifier.

A transport, such as the gRPC one in servicer.py, awaits `Calls.carry` once for each call. Two tasks then serve it:

- The reader waits for the Open and prepares it on a worker thread. It then passes the device's hints, drafts and
  reports to the verifier, no faster than the device's rate allows.
- The writer is the task that awaits `carry`. It writes what `Calls.send` has put in the call's outbox. The verifier
  therefore never waits for a slow device.

The call ends when the writer has written the last commit, finds a Refusal in the outbox, or is cancelled. In each case
the reply is cancelled in the verifier, which releases its slot in the KV cache. A thread cannot be cancelled, so one
that is still working for the call counts against its device until it ends.

All of this runs on the daemon's event loop, except `_prepare` and a grammar's masks (workers.py). It sees only the
message objects of core/messages.py.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

from edgespec.core.errors import SERVER_FAULT, Refusal, UsageError
from edgespec.core.messages import Cancel, Commit, Down, Hints, ModelInfo, Open, Opened, Up
from edgespec.credentials.folder import Credentials
from edgespec.server.callers import Caller, Callers, Identity, unknown_token_refusal
from edgespec.server.metrics import CallStats, Metrics
from edgespec.server.workers import PREPARING_NICENESS, BackgroundGrammar, MaskWorkers, make_workers
from edgespec.verifier.reply import ServerReply, failure_refusal
from edgespec.verifier.verifier import Outgoing, Verifier

OPEN_TIMEOUT_S = 60.0
# A call is dropped if its device reads nothing for this long, or gets this many messages behind. It can be resumed.
WRITE_TIMEOUT_S = 60.0
MAX_UNREAD = 1024
# For pacing, opening a call costs as much as this many hints. One more hint is charged for so many bytes of its Open,
# and for so many tokens of a vocabulary that is listed.
_OPEN_COST = 200
_OPEN_BYTES_PER_HINT = 50
_LISTED_TOKENS_PER_HINT = 8
# Tokenizing a large prompt takes tens of megabytes, so only a few requests are prepared at once.
_MAX_PREPARING_THREADS = 8

log = logging.getLogger("edgespec")


class CallBroken(Exception):
    """The device went away during a read, so nobody is left to receive a Refusal."""


class Transport(Protocol):
    """Moves the messages of one call. The transport reports a device that has gone by cancelling `Calls.carry`."""

    @property
    def can_cancel_read(self) -> bool:
        """False during a read that must not be cancelled. Such a read has to end by itself once the call is over."""

    @property
    def bytes_read(self) -> int:
        """The size of the messages that have been parsed so far, including any that was malformed."""

    async def read(self) -> Up | None:
        """Returns the device's next message, or None if the device will send no more.

        Raises a UsageError if the message is malformed, and CallBroken if the device has gone.
        """

    def write(self, message: Down) -> Awaitable[None]:
        """Sends one message, and waits while the device is not reading. `carry` raises any error from here."""


class Description(NamedTuple):
    """What the daemon tells a device about its target, and the name by which it knows that device."""

    model: ModelInfo
    tokens: Sequence[bytes]
    device: str


@dataclass
class Call:
    reply_id: int
    caller: Caller
    identity: Identity
    stats: CallStats
    writer: "asyncio.Task[Any] | None" = field(default_factory=asyncio.current_task)
    outbox: asyncio.Queue[Down | Refusal] = field(default_factory=asyncio.Queue)
    # When the write that is in progress began, or None if there is none.
    writing_since: float | None = None
    # Whether a thread is preparing the call's request.
    is_preparing: bool = False


class Calls:
    """All of a daemon's open calls.

    `tokenize` returns a request with token ids for its prompt. `max_calls` limits the calls of one device, including
    those that have not sent their Open yet.
    """

    def __init__(
        self,
        verifier: Verifier,
        tokenize: Callable[[Open], Open],
        metrics: Metrics,
        credentials: Credentials | None,
        max_calls: int,
    ) -> None:
        # The open calls, by the id under which the verifier knows their replies.
        self.open: dict[int, Call] = {}
        # Set whenever the verifier may have new work. The step loop waits for it while it is idle.
        self.wakeup = asyncio.Event()
        # While this is set, new calls are refused.
        self.draining = False
        self.masks = MaskWorkers(self.wakeup)
        self._verifier = verifier
        self._tokenize = tokenize
        self._metrics = metrics
        self._callers = Callers(credentials)
        self._max_calls = max_calls
        self._reply_ids = count()
        self._preparing_count = 0
        self._preparing_workers = make_workers(_MAX_PREPARING_THREADS, "prepare", PREPARING_NICENESS)

    @property
    def is_preparing(self) -> bool:
        """Whether a worker is preparing a request. With its low priority, it would crawl beside a forward pass."""
        return self._preparing_count > 0

    async def describe(self, identity: Identity, *, with_tokens: bool) -> Description:
        """Raises a Refusal if the caller's token is not valid, or the daemon is stopping."""
        caller = self._identify(identity)
        tokens = self._verifier.vocabulary.ordinary if with_tokens else ()
        await caller.pace(len(tokens) // _LISTED_TOKENS_PER_HINT)
        return Description(self._verifier.model, tokens, caller.name)

    async def carry(self, identity: Identity, transport: Transport) -> Refusal | None:
        """Serves one call from start to end. Returns the Refusal that ended it, or None if the reply is complete.

        Cancelling the task that awaits this cancels the reply. That task is also cancelled from here if the device
        stops reading, so give each call its own.
        """
        try:
            call = self._start(identity)
        except Refusal as refusal:
            self._metrics.count_outcome(refusal.status)
            # The traceback would form a cycle with the caller's frame, and keep the transport until a full collection.
            return refusal.with_traceback(None)
        reader = asyncio.create_task(self._read(call, transport))
        try:
            return await self._write(call, transport)
        finally:
            # A reader that is preparing holds its device's lock, and must keep it until the thread has ended.
            if transport.can_cancel_read and not call.is_preparing:
                reader.cancel()
            self._close(call)

    def send(self, outgoing: list[Outgoing]) -> None:
        """Puts the verifier's messages in their calls' outboxes. It skips calls whose outcome is settled already."""
        now = time.monotonic()
        for reply_id, message in outgoing:
            call = self.open.get(reply_id)
            if call is None or call.stats.outcome:
                continue
            if isinstance(message, Refusal) and message.code == SERVER_FAULT:
                # Unlike other refusals, these never quote the request.
                fields = {"reply": reply_id, "device": call.caller.name, "error": str(message)}
                log.error("a reply failed", extra={"fields": fields})
            self._metrics.record_message(call.stats, message, now)
            call.outbox.put_nowait(message)
            if call.outbox.qsize() > MAX_UNREAD:
                self._drop(call)

    def refuse(self, call: Call, refusal: Refusal) -> None:
        """Cancels the call's reply, and ends the call with `refusal` after the messages that it has yet to write."""
        self._pass_to_verifier(call, Cancel())
        self.send([(call.reply_id, refusal)])

    def sweep(self) -> None:
        """Ends the calls whose devices have stopped reading or whose tokens are revoked, and forgets idle devices."""
        now = time.monotonic()
        for call in list(self.open.values()):
            if call.writing_since and now > call.writing_since + WRITE_TIMEOUT_S:
                self._drop(call)
            elif self._callers.is_revoked(call.identity):
                self.refuse(call, unknown_token_refusal())
        self._callers.forget_idle(now)

    def _identify(self, identity: Identity) -> Caller:
        caller = self._callers.identify(identity)
        if self.draining:
            raise stopping_refusal()
        return caller

    def _start(self, identity: Identity) -> Call:
        caller = self._identify(identity)
        # The HTTP server has its own limit on open replies, and all its users who have no token are one caller.
        in_progress = len(caller.late_masks) + (0 if identity.via_http else caller.open_calls)
        if in_progress >= self._max_calls:
            reason = f"this device has {in_progress} calls open or still ending; try again in 1 s"
            raise Refusal(reason, "RESOURCE_EXHAUSTED", retry_after_s=1)
        call = Call(next(self._reply_ids), caller, identity, CallStats(began_at=time.monotonic()))
        self.open[call.reply_id] = call
        caller.open_calls += 1
        return call

    def _close(self, call: Call) -> None:
        if not call.stats.outcome:
            call.stats.outcome = "abort"
        del self.open[call.reply_id]
        call.caller.open_calls -= 1
        self._pass_to_verifier(call, Cancel())
        self._metrics.count_outcome(call.stats.outcome)
        # A refusal's message may quote the request, so the log has only its status.
        fields = {"reply": call.reply_id, "device": call.caller.name} | call.stats.log_fields(time.monotonic())
        log.info("reply ended", extra={"fields": fields})

    def _drop(self, call: Call) -> None:
        """Ends a call whose device is not reading. A Refusal would only wait in the outbox, so cancel the writer."""
        call.stats.outcome = "unread"
        self._pass_to_verifier(call, Cancel())
        if call.writer:
            call.writer.cancel()

    async def _write(self, call: Call, transport: Transport) -> Refusal | None:
        while True:
            message = await call.outbox.get()
            if isinstance(message, Refusal):
                return message
            call.writing_since = time.monotonic()
            await transport.write(message)
            call.writing_since = None
            if isinstance(message, Commit) and message.finish_reason:
                return None
            if isinstance(message, Opened) and message.plan.alone:
                return None

    async def _read(self, call: Call, transport: Transport) -> None:
        """The reader's task. An error in it ends this call, and no other."""
        try:
            await self._open_reply(call, await _read_open(transport, call.caller))
            await self._forward_messages(call, transport)
        except CallBroken:
            pass  # The transport ends a broken call itself.
        except Refusal as refusal:
            self.refuse(call, refusal)
        except UsageError as error:
            self.refuse(call, Refusal(str(error), code=error.code))
        except Exception as error:
            self.refuse(call, failure_refusal(error))

    async def _open_reply(self, call: Call, request: Open) -> None:
        # The call may end during any wait here, or during a read that could not be cancelled.
        if call.stats.outcome:
            return
        call.stats.prefill_only = request.prefill_only
        async with call.caller.preparing:
            if any(other.caller is not call.caller for other in self.open.values()):
                await call.caller.preparing_share.wait()
            call.is_preparing = True
            loop = asyncio.get_running_loop()
            self._preparing_count += 1
            try:
                reply = await loop.run_in_executor(self._preparing_workers, self._prepare, request, call.caller)
            finally:
                self._preparing_count -= 1
                self.wakeup.set()
            call.is_preparing = False
        if reply.grammar:
            reply.grammar = BackgroundGrammar(reply.grammar, self.masks, call.caller, lambda: bool(call.stats.outcome))
        if not call.stats.outcome:
            self._pass_to_verifier(call, reply)

    async def _forward_messages(self, call: Call, transport: Transport) -> None:
        """Passes on what follows the Open. The cost of this loop and of `_write` bounds the daemon's throughput."""
        while not call.stats.outcome:
            message = await transport.read()
            if message is None:
                return
            hints = 0
            if isinstance(message, Hints):
                hints = len(message.hints)
            elif isinstance(message, Open):
                raise Refusal("the reply is open already; start a new call for each reply")
            await call.caller.pace(hints)
            if not call.stats.outcome:
                self._pass_to_verifier(call, message)

    def _prepare(self, request: Open, caller: Caller) -> ServerReply:
        """Decodes images, tokenizes and compiles any grammar. It runs on a worker thread, beside the verifier."""
        with caller.preparing_share.charging():
            request = request.copy_unchecked(
                device=caller.name,
                credential=self._callers.scope_credential(caller, request.credential),
            )
            return self._verifier.prepare(self._tokenize(request), time.monotonic())

    def _pass_to_verifier(self, call: Call, message: Up | ServerReply | Cancel) -> None:
        self.send(self._verifier.receive(call.reply_id, message, time.monotonic()))
        self.wakeup.set()


def stopping_refusal() -> Refusal:
    return Refusal("the server is stopping; send the request again in a moment", "UNAVAILABLE")


async def _read_open(transport: Transport, caller: Caller) -> Open:
    # An Open is parsed on the event loop, and its size is known only afterwards. So the device's next call pays for it.
    await caller.pace(_OPEN_COST)
    try:
        async with asyncio.timeout(OPEN_TIMEOUT_S):
            message = await transport.read()
    except TimeoutError:
        message = None
    finally:
        caller.charge(transport.bytes_read // _OPEN_BYTES_PER_HINT)
    if not isinstance(message, Open):
        raise Refusal(f"a call must start with Open, within {OPEN_TIMEOUT_S:.0f} s; send that first")
    return message
