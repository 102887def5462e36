"""The asyncio shell around the device's state machine: one reply, resumed if its call breaks."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from grpclib.client import Stream
from grpclib.const import Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from edgespec.core.errors import BusyError, EdgespecError, UsageError
from edgespec.core.interfaces import Candidates
from edgespec.core.messages import Commit, Draft, Opened, Queued, States, Up
from edgespec.device.battery import battery_w
from edgespec.device.connection import BROKEN, Connection, cause
from edgespec.device.supervisor import DrafterSupervisor, log
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.local import LocalDecoder
from edgespec.drafting.proposer import Proposer
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

# One try counts for no more than this, so that a phone which has slept does not wake with its patience spent.
_MAX_TRY_S = 15.0
_MAX_PACE_S = 30.0
_BATTERY_PERIOD_S = 1.0
_USERS_MISTAKE = (Status.INVALID_ARGUMENT, Status.UNIMPLEMENTED, Status.UNAUTHENTICATED)
# A stopping server, a proxy that has lost its server, and a lockstep reply whose device was asleep end with these.
_RESUMABLE = (Status.UNAVAILABLE, Status.CANCELLED, Status.UNKNOWN, Status.DEADLINE_EXCEEDED)


class Driver:
    """Tries for `retry_s` after a break. If `offline`, the drafter answers a request that no server has taken."""

    def __init__(
        self,
        device: Proposer,
        meter: EnergyMeter,
        connection: Connection,
        worker: DrafterSupervisor | None,
        retry_s: float,
        offline: bool,
    ) -> None:
        self.opened: Opened | None = None
        self.alone = False
        # Told of each change in the reply's place.
        self.on_queued: Callable[[Queued], None] = lambda queued: None
        self._device = device
        self._meter = meter
        self._connection = connection
        self._worker = worker
        self._retry_s = retry_s
        self._offline = offline and not device.request.needs_target
        self._outbox: asyncio.Queue[Up] = asyncio.Queue()
        self._woken = asyncio.Event()
        self._commits = 0

    async def run(self, deliver: Callable[[Commit], None]) -> None:
        drafting = [asyncio.create_task(self._draft(self._worker))] if self._worker else []
        metering = [asyncio.create_task(self._read_battery())] if self._meter.budget_w else []
        try:
            await self._call_until_done(deliver)
            if self.alone and self._worker:
                drafting[0].cancel()
                async with self._worker.lock:
                    await self._write_alone(self._worker, deliver)
        finally:
            for task in drafting + metering:
                task.cancel()
            self._meter.advance(time.monotonic())
            self._meter.measured_w = None

    async def _call_until_done(self, deliver: Callable[[Commit], None]) -> None:
        self._meter.open(tried_at := time.monotonic())
        try:
            commits, pause_s, waited_s, tries = -1, 0.0, 0.0, 0
            while broken := await self._call(deliver):
                busy = isinstance(broken, BusyError)
                if commits < self._commits and not busy:
                    commits, pause_s, waited_s = self._commits, 0.1, 0.0
                    log.warning("lost the server at %s (%s); trying again", self._connection.address, broken)
                else:
                    self._connection.move_on()
                    waited_s += min(time.monotonic() - tried_at, _MAX_TRY_S)
                tried_at, tries = time.monotonic(), tries + 1
                # Until a reply has begun, its user may rather know that every server is full.
                if isinstance(broken, BusyError) and tries >= len(self._connection.addresses):
                    if not self._commits:
                        raise broken
                    pause_s = min(max(pause_s, broken.retry_after_s), _MAX_TRY_S)
                if self._offline and not self._commits and tries > len(self._connection.addresses):
                    self.opened, self.alone = None, True
                    return
                if waited_s >= self._retry_s:
                    raise EdgespecError(
                        f"the server at {self._connection.address} has not answered for {waited_s:.0f} s ({broken}); "
                        "check that it runs, and the link"
                    )
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(max(2 * pause_s, 0.1), 3.0)
        finally:
            self._meter.close(time.monotonic())

    async def _call(self, deliver: Callable[[Commit], None]) -> str | BusyError | None:
        """Runs one call. Returns why it broke, or None when the reply is finished."""
        self._outbox = asyncio.Queue()
        call = self._connection.reply()
        try:
            async with call:
                await self._transmit(call, self._device.open(time.monotonic()))
                writer = asyncio.create_task(self._write(call))
                try:
                    async for encoded in call:
                        if self._receive(encoded, deliver):
                            raise _Finished  # Leaving by an exception does not wait for the call's trailers.
                    # grpclib reads a call's status as it handles this error.
                    raise StreamTerminatedError("the call ended early")
                finally:
                    writer.cancel()
        except _Finished:
            return None
        except BROKEN as error:
            trailers: Mapping[str, object] = call.trailing_metadata or call.initial_metadata or {}
            if (
                isinstance(error, GRPCError)
                and (seconds := str(trailers.get(codec.RETRY_AFTER_TRAILER, ""))[:6]).isdecimal()
            ):
                return BusyError(cause(error), float(seconds))
            # Another server may have the right target.
            elsewhere = [Status.FAILED_PRECONDITION] * (len(self._connection.addresses) > 1)
            if isinstance(error, GRPCError) and error.status not in (*_RESUMABLE, *elsewhere):
                kind = UsageError if error.status in _USERS_MISTAKE else EdgespecError
                raise kind(cause(error), code=str(trailers.get(codec.ERROR_CODE_TRAILER, "")) or None) from None
            return cause(error)
        raise AssertionError

    def _receive(self, encoded: pb.Down, deliver: Callable[[Commit], None]) -> bool:
        """Returns whether the call is over."""
        self._meter.carried(0, codec.framed_size(encoded), time.monotonic())
        message = codec.decode_down(encoded)
        if not message:
            return False
        if isinstance(message, Queued):
            self.on_queued(message)
        if isinstance(message, Opened):
            self.opened, self.alone = message, message.plan.alone
            if self.alone:
                return True
            if self._worker and not self._worker.context_for(message.model):
                self._device.model_context = 0
        self._send(self._device.receive(message, time.monotonic()))
        self._woken.set()
        if not isinstance(message, Commit):
            return False
        self._commits += 1
        self._connection.answered()
        deliver(message)
        return message.finish_reason is not None

    async def _draft(self, worker: DrafterSupervisor) -> None:
        """If another reply has the model, or it must be started again, this one goes without meanwhile."""
        device = self._device
        if worker.lock.locked():  # Replies that start together have each found it free.
            device.model_context = 0
        async with worker.lock:
            await worker.revive()
            while not self.opened:
                await self._wake()
            with suppress(EdgespecError):
                await worker.check(self.opened.model, self._connection)
            device.model_context = worker.context_for(self.opened.model)
            device.trees = bool(worker.traits and worker.traits.trees)
            while True:
                while not (batch := device.begin(time.monotonic())):
                    await self._wake()
                candidates: Sequence[Candidates] = ()
                try:
                    candidates = await worker.run(batch)
                except EdgespecError:  # The worker has named the fault, which must not cost the user the reply.
                    device.model_context = 0
                self._send(device.finish(candidates, time.monotonic()))

    async def _wake(self) -> None:
        self._woken.clear()
        await self._woken.wait()

    async def _write_alone(self, worker: DrafterSupervisor, deliver: Callable[[Commit], None]) -> None:
        await worker.revive()
        if not (traits := worker.traits):
            raise EdgespecError(f"the reply was left to the drafter {worker.name}, which has failed; try again")
        why = "the server's policy leaves this reply to it" if self.opened else "no server answers"
        log.warning("this text is the drafter's own, since %s", why)
        if not self.opened:
            self._device.request = await worker.encode(self._device.request)
        alone = LocalDecoder(self._device, self._meter, traits.vocabulary, traits.context, self.opened)
        while batch := alone.begin(time.monotonic()):
            if commit := alone.finish(await worker.run(batch), time.monotonic()):
                deliver(commit)

    async def _read_battery(self) -> None:
        while True:
            measured_w = await asyncio.to_thread(battery_w)
            self._meter.advance(time.monotonic())
            self._meter.measured_w = measured_w
            await asyncio.sleep(_BATTERY_PERIOD_S)

    async def _write(self, call: Stream[pb.Up, pb.Down]) -> None:
        # The reader learns of a broken call too, and reports it.
        with suppress(StreamTerminatedError, ProtocolError, H2Error):
            while True:
                await self._transmit(call, await self._outbox.get())

    async def _transmit(self, call: Stream[pb.Up, pb.Down], message: Up) -> None:
        encoded = codec.encode_up(message)
        size = codec.framed_size(encoded)
        # The state machine paces hints itself, so that those which wait can still be dropped.
        if isinstance(message, Draft | States) and self._device.plan.uplink_bps:
            # A shaped link takes its own part of the time.
            seconds = 8 * size * (1 / self._device.plan.uplink_bps - 1 / self._connection.link.up_bps)
            await asyncio.sleep(min(seconds, _MAX_PACE_S))
        self._meter.carried(size, 0, time.monotonic())
        await call.send_message(encoded)

    def _send(self, messages: list[Up]) -> None:
        for message in messages:
            self._outbox.put_nowait(message)


class _Finished(Exception):
    pass
