"""Devices' calls: who is calling, what each may cost, and the carrying of messages to and from the verifier."""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from edgespec.core.errors import Refusal, UsageError
from edgespec.core.messages import Cancel, Commit, Down, Hints, Open, Opened, Report, Up
from edgespec.core.prompt import count_characters
from edgespec.credentials.folder import Credentials
from edgespec.server.metrics import CallStats, Metrics
from edgespec.verifier.reply import ServerReply
from edgespec.verifier.verifier import Outgoing, Verifier
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

OPEN_TIMEOUT_S = 60.0
# A call whose device has read nothing for so long, or has so many messages to catch up on, is ended. It can resume.
WRITE_TIMEOUT_S = 60.0
MAX_UNREAD = 1024
# A device's messages are read no faster than this. Any message counts as 8 hints more, and opening a call as 200.
HINTS_PER_S = 20_000
_BURST_S = 0.25

Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger("edgespec")


@dataclass
class Caller:
    name: str
    calls: int = 0
    # Until when its messages have used up its share of the daemon's time.
    busy_until: float = 0.0
    # Its requests are rendered and compiled one at a time.
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def pace(self, hints: int) -> None:
        now = time.monotonic()
        self.busy_until = max(self.busy_until, now) + (8 + hints) / HINTS_PER_S
        if self.busy_until > now + _BURST_S:
            await asyncio.sleep(self.busy_until - now - _BURST_S)


@dataclass
class Call:
    device: Caller
    authorization: str
    peer: str
    record: CallStats
    outbox: asyncio.Queue[Down | Refusal] = field(default_factory=asyncio.Queue)
    # Since when the message on its way has waited for the device to read.
    writing_since: float | None = None
    # gRPC leaks a read that is cancelled (grpc/grpc#43360). So one that is under way is left to end with the call.
    reading: bool = False
    over: bool = False
    task: "asyncio.Task[Any] | None" = field(default_factory=asyncio.current_task)


class Calls:
    """`encode` renders a request. `max_calls` bounds one device's calls, whatever state they are in."""

    def __init__(
        self,
        verifier: Verifier,
        encode: Callable[[Open], Open],
        metrics: Metrics,
        credentials: Credentials | None,
        max_calls: int,
    ) -> None:
        self.open: dict[int, Call] = {}
        self.woken = asyncio.Event()
        self.draining = False
        # By device: what a radio controller says of its channel, in place of its own report.
        self.channels: dict[str, dict[str, Any]] = {}
        self._verifier = verifier
        self._longest_piece = max(map(len, verifier.vocabulary.pieces))
        self._encode = encode
        self._metrics = metrics
        self._credentials = credentials
        self._max_calls = max_calls
        self._devices: dict[str, Caller] = {}
        self._ids = count()

    async def describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        try:
            device, _ = self._identify(context)
        except Refusal as refusal:
            _refuse(context, refusal)
            return pb.Description()
        tokens = self._verifier.vocabulary.ordinary if request.with_tokens else ()
        await device.pace(len(tokens) // 8)
        model = asdict(self._verifier.model)
        return pb.Description(
            version=codec.VERSION, features=codec.FEATURES, model=model, tokens=tokens, device=device.name
        )

    async def reply(self, _: object, context: Context) -> None:
        try:
            device, authorization = self._identify(context)
            if device.calls >= self._max_calls:
                raise Refusal(f"this device has {device.calls} calls open; try again in 1 s", "RESOURCE_EXHAUSTED", 1)
        except Refusal as refusal:
            self._metrics.refused(refusal.status)
            _refuse(context, refusal)
            return
        reply_id, device.calls = next(self._ids), device.calls + 1
        call = self.open[reply_id] = Call(device, authorization, context.peer(), CallStats(time.monotonic()))
        reader = asyncio.create_task(self._read(reply_id, call, context))
        try:
            while not isinstance(message := await call.outbox.get(), Refusal):
                call.writing_since = time.monotonic()
                await context.write(codec.encode_down(message))
                call.writing_since = None
                if isinstance(message, Commit) and message.finish_reason:
                    return
                if isinstance(message, Opened) and message.plan.alone:
                    return
            _refuse(context, message)
        except grpc.aio.InternalError:
            pass  # A write to a device that has just gone.
        finally:
            call.over = True
            if not call.reading:
                reader.cancel()
            del self.open[reply_id]
            device.calls -= 1
            self._receive(reply_id, Cancel())
            # A refusal's words may quote the request, so only its status is logged.
            figures = self._metrics.ended(call.record, time.monotonic())
            log.info("reply ended", extra={"fields": {"reply": reply_id, "device": device.name} | figures})

    def send(self, outgoing: list[Outgoing]) -> None:
        now = time.monotonic()
        for reply_id, message in outgoing:
            if (call := self.open.get(reply_id)) and not call.record.outcome:
                self._metrics.sent(call.record, message, now)
                call.outbox.put_nowait(message)
                if call.outbox.qsize() > MAX_UNREAD:
                    self._drop(reply_id)

    def end(self, reply_id: int, refusal: Refusal) -> None:
        self._receive(reply_id, Cancel())
        self.send([(reply_id, refusal)])

    def sweep(self) -> None:
        """Ends the calls whose tokens have been revoked or whose devices do not read, and forgets idle devices."""
        now = time.monotonic()
        for reply_id, call in list(self.open.items()):
            if call.writing_since and now > call.writing_since + WRITE_TIMEOUT_S:
                self._drop(reply_id)
            elif self._credentials and not self._credentials.identify(call.authorization):
                self.end(reply_id, _unknown())
        self._devices = {name: each for name, each in self._devices.items() if each.calls or each.busy_until > now - 1}

    def _drop(self, reply_id: int) -> None:
        """A status would wait behind what is unread, so the handler is cancelled."""
        call = self.open[reply_id]
        call.record.outcome = "unread"
        self._receive(reply_id, Cancel())
        if call.task:
            call.task.cancel()

    def _identify(self, context: Context) -> tuple[Caller, str]:
        """With no tokens, a device is whoever it says it is."""
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        authorization, claimed = metadata.get("authorization", ""), metadata.get(codec.CHAT_HEADER, context.peer())
        name = self._credentials.identify(authorization) if self._credentials else re.sub(r"\W", "-", claimed)[:64]
        if name is None:
            raise _unknown()
        if self.draining:
            raise stopping()
        return self._devices.get(name) or self._devices.setdefault(name, Caller(name)), authorization

    async def _read(self, reply_id: int, call: Call, context: Context) -> None:
        device = call.device
        try:
            try:
                async with asyncio.timeout(OPEN_TIMEOUT_S):
                    request = await _next(call, context)
            except TimeoutError:
                request = None
            if not isinstance(request, Open):
                raise Refusal(f"a call must start with Open, within {OPEN_TIMEOUT_S:.0f} s; send that first")
            await device.pace(200)
            async with device.preparing:
                message: Up | ServerReply | None = await asyncio.to_thread(self._prepare, request, device.name)
            while message and not call.record.outcome:
                self._receive(reply_id, message)
                if isinstance(message := await _next(call, context), Open):
                    raise Refusal("the reply is open already; start a new call for each reply")
                message = self._corrected(message, device.name) if isinstance(message, Report) else message
                await device.pace(len(message.hints) if isinstance(message, Hints) else 0)
        except grpc.aio.BaseError:
            pass  # A read that ended with its call.
        except UsageError as error:
            self.end(reply_id, error if isinstance(error, Refusal) else Refusal(str(error), code=error.code))
        except Exception as error:  # One request's fault must end its call, and no other.
            log.error("a request failed", extra={"fields": {"reply": reply_id, "error": type(error).__name__}})
            self.end(reply_id, Refusal("the server failed on this request; report this fault", "INTERNAL"))

    def _prepare(self, request: Open, device: str) -> ServerReply:
        """All that may take long. It touches none of the verifier's state."""
        # Some tokenizers take minutes over a long run of one character.
        size = count_characters(request.prompt)
        if size > (context := self._verifier.model.context) * self._longest_piece:
            raise Refusal(
                f"the prompt has {size} characters, more than the server's context of {context} tokens can hold; "
                "shorten the prompt, or serve with a larger --context"
            )
        credential = request.credential
        if credential and self._credentials:
            # So that one device's credential is of no use to another.
            credential = hashlib.sha256(device.encode() + b"\0" + credential).digest()
        report = self._corrected(request.report or Report(), device)
        request = replace(self._encode(request), device=device, credential=credential, report=report)
        return self._verifier.prepare(request, time.monotonic())

    def _corrected(self, report: Report, device: str) -> Report:
        return replace(report, **self.channels[device]) if device in self.channels else report

    def _receive(self, reply_id: int, message: Up | ServerReply | Cancel) -> None:
        self.send(self._verifier.receive(reply_id, message, time.monotonic()))
        self.woken.set()


def stopping() -> Refusal:
    return Refusal("the server is stopping; resume the reply later, or on another", "UNAVAILABLE")


def _unknown() -> Refusal:
    return Refusal("the token is unknown or revoked; get a new URL from `edgespec pair`", "UNAUTHENTICATED")


def _refuse(context: Context, refusal: Refusal) -> None:
    """Sets the status. `context.abort` would make a cycle, which keeps request and call until a full collection."""
    context.set_code(grpc.StatusCode[refusal.status])
    context.set_details(str(refusal))
    trailers = {codec.RETRY_AFTER_TRAILER: refusal.retry_after_s, codec.ERROR_CODE_TRAILER: refusal.code}
    context.set_trailing_metadata(tuple((name, str(value)) for name, value in trailers.items() if value))


async def _next(call: Call, context: Context) -> Up | None:
    """The device's next message, or None if it has closed its side or the call is over."""
    call.reading = True
    data: object = await context.read()
    call.reading = False
    if call.over or not isinstance(data, bytes):
        return None
    try:
        return codec.decode_up(pb.Up.FromString(data))
    except DecodeError:
        raise Refusal("a message is not a valid edgespec.v1.Up; check the client's generated code") from None
