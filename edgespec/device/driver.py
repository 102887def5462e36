"""The asyncio shell that runs one reply on a real device.

It connects the state machines in drafting/ to a gRPC call, the draft model's process and the clock. `Proposer` decides
what to draft and send, and `Retry` decides what to do when a call breaks.

Three tasks run beside the one that reads the call, and nothing awaits them, so each handles its own faults. The reply
goes on without the task that drafts or the one that reads the battery. It cannot go on without the one that writes.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from random import Random

from grpclib.client import Stream
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from edgespec.core.errors import IMAGE_NOT_FOUND, EdgespecError, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import Commit, Down, Draft, Open, Opened, States, Up
from edgespec.device.battery import battery_w
from edgespec.device.connection import CALL_ERRORS, Connection, describe_error
from edgespec.device.image_uploads import Upload
from edgespec.device.supervisor import DrafterSupervisor, log
from edgespec.draft_models.backend import Look
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.local import LocalDecoder
from edgespec.drafting.proposer import Proposer
from edgespec.drafting.retry import BrokenCall, GiveUp, GoOffline, Retry
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

# The longest that one message is held back to keep to the plan's uplink rate.
_MAX_PACE_S = 30.0
_BATTERY_PERIOD_S = 1.0

_Call = Stream[pb.Up, pb.Down]
_Deliver = Callable[[Commit], None]


class Driver:
    """Runs one reply to its end, over as many calls as it takes.

    After a break it keeps trying for `retry_s`. If `offline`, the draft model answers a request that no server takes.
    `images` are those that the request names, and a draft model that can see gets `image_share` of their tokens.
    """

    def __init__(
        self,
        proposer: Proposer,
        meter: EnergyMeter,
        connection: Connection,
        supervisor: DrafterSupervisor | None,
        retry_s: float,
        offline: bool,
        images: Sequence[Upload] = (),
        image_share: float = 0.0,
    ) -> None:
        # Is called with each message but the commits, from a server that has taken the reply.
        self.on_news: Callable[[Down], None] = lambda message: None
        # Is called whenever a call has broken, and another will be tried.
        self.on_break: Callable[[], None] = lambda: None
        self._proposer = proposer
        self._state = proposer.state
        self._images = images
        self._image_share = image_share
        # Whether the last call named an image without uploading it.
        self._has_withheld_images = False
        self._meter = meter
        self._connection = connection
        self._supervisor = supervisor
        self._retry = Retry(proposer.state.request, retry_s, offline, Random(), time.monotonic())
        self._outbox: asyncio.Queue[Up] = asyncio.Queue()
        self._message_arrived = asyncio.Event()
        # The error with which another task has ended the reply.
        self._fault: EdgespecError | None = None

    @property
    def opened(self) -> Opened | None:
        """The first message of the server that has the reply. It is None until one has, and when offline."""
        return self._state.opened

    @property
    def alone(self) -> bool:
        """Whether the draft model writes the reply by itself."""
        return self._state.alone

    async def run(self, deliver: _Deliver) -> None:
        """Passes each of the reply's commits to `deliver`, and returns after the last."""
        drafting = asyncio.create_task(self._draft(self._supervisor)) if self._supervisor else None
        metering = asyncio.create_task(self._read_battery()) if self._meter.budget_w else None
        try:
            await self._call_until_done(deliver)
            if self.alone and self._supervisor and drafting:
                drafting.cancel()
                async with self._supervisor.lock:
                    await self._decode_locally(self._supervisor, deliver)
        finally:
            for task in (drafting, metering):
                if task:
                    task.cancel()
            self._meter.advance(time.monotonic())
            self._meter.measured_w = None

    async def _call_until_done(self, deliver: _Deliver) -> None:
        """Returns when the reply has finished, or has been left to the draft model."""
        self._meter.open(time.monotonic())
        try:
            while not self.alone:
                broken = await self._call(deliver)
                if not broken:
                    return
                if self._fault:
                    raise self._fault
                if broken.code == IMAGE_NOT_FOUND and self._has_withheld_images:
                    self._mark_images(is_on_server=False)
                else:
                    await self._recover(broken)
        finally:
            self._meter.close(time.monotonic())

    async def _recover(self, broken: BrokenCall) -> None:
        """Carries out what `Retry` decides about a broken call."""
        connection = self._connection
        connection.refresh_addresses()
        servers = [endpoint.address for endpoint in connection.addresses]
        decision = self._retry.decide(broken, servers, time.monotonic())
        if decision.move_on:
            connection.move_on()
        if isinstance(decision, GiveUp):
            raise decision.error
        if isinstance(decision, GoOffline):
            self._proposer.go_offline()
            return
        self.on_break()
        if not decision.move_on:
            log.warning("lost the server at %s (%s); trying again", connection.address, broken.reason)
        await asyncio.sleep(decision.wait_s)

    async def _call(self, deliver: _Deliver) -> BrokenCall | None:
        """Runs one call. Returns how it broke, or None if the server has done its part."""
        self._outbox = asyncio.Queue()
        call = self._connection.reply()
        try:
            with suppress(_CallComplete):
                async with call:
                    await self._exchange_messages(call, deliver)
        except CALL_ERRORS as error:
            return _broken_call(error, call)
        return None

    async def _exchange_messages(self, call: _Call, deliver: _Deliver) -> None:
        await self._transmit(call, self._with_uploads(self._proposer.open(time.monotonic())))
        writer = asyncio.create_task(self._drain_outbox(call))
        try:
            async for encoded in call:
                if self._receive(encoded, deliver):
                    raise _CallComplete
            # grpclib reads the call's status while it handles this error, and raises that instead if there is one.
            raise StreamTerminatedError("the call ended early")
        finally:
            writer.cancel()

    def _with_uploads(self, request: Open) -> Open:
        uploads = tuple(image.data for image in self._images if not image.is_on_server)
        self._has_withheld_images = len(uploads) < len(self._images)
        return request.copy_unchecked(uploads=uploads)

    def _mark_images(self, *, is_on_server: bool) -> None:
        for image in self._images:
            image.is_on_server = is_on_server

    def _receive(self, encoded: pb.Down, deliver: _Deliver) -> bool:
        """Handles one message from the server. Returns whether it was the call's last."""
        self._meter.carried(0, codec.framed_size(encoded), time.monotonic())
        message = codec.decode_down(encoded)
        if not message:
            return False
        if isinstance(message, Opened):
            # With no credential, the server keeps nothing.
            self._mark_images(is_on_server=bool(self._state.request.credential))
            if self._supervisor and not self._supervisor.context_for(message.model):
                self._proposer.detach_model()
        self._send(self._proposer.receive(message, time.monotonic()))
        if self.alone:
            return True
        self._message_arrived.set()
        if not isinstance(message, Commit):
            self.on_news(message)
            return False
        self._retry.on_commit()
        self._connection.reset_ping_timeout()
        deliver(message)
        return message.finish_reason is not None

    def _send(self, messages: list[Up]) -> None:
        for message in messages:
            self._outbox.put_nowait(message)

    async def _drain_outbox(self, call: _Call) -> None:
        try:
            while True:
                await self._transmit(call, await self._outbox.get())
        except (StreamTerminatedError, ProtocolError, H2Error):
            pass  # The reading side learns of a broken call too, and reports it.
        except Exception as error:
            self._end_reply("sending to the server", error)

    def _end_reply(self, activity: str, error: Exception) -> None:
        """Ends the reply from another task. Closing the connection breaks the call, which wakes its reader."""
        log.error("%s failed, which ends this reply", activity, exc_info=error)
        self._fault = EdgespecError(f"{activity} failed on this device ({error!r}); report this fault")
        self._connection.close()

    async def _transmit(self, call: _Call, message: Up) -> None:
        encoded = codec.encode_up(message)
        size = codec.framed_size(encoded)
        planned_bps = self._proposer.plan.uplink_bps
        # Only lockstep's uploads are paced here. The proposer paces hints itself, so it can still drop those that wait.
        if isinstance(message, Draft | States) and planned_bps:
            # A shaped link adds its own upload time, so wait only for the rest.
            seconds = 8 * size * (1 / planned_bps - 1 / self._connection.link.up_bps)
            await asyncio.sleep(min(seconds, _MAX_PACE_S))
        self._meter.carried(size, 0, time.monotonic())
        await call.send_message(encoded)

    async def _draft(self, supervisor: DrafterSupervisor) -> None:
        try:
            await self._run_passes(supervisor)
        except Exception:
            log.exception("drafting failed, so this reply goes on without the draft model")
            self._proposer.detach_model()
            try:
                # In lockstep mode the server is waiting for this round's draft.
                self._send(self._proposer.flush(time.monotonic()))
            except Exception as error:
                self._end_reply("drafting", error)

    async def _run_passes(self, supervisor: DrafterSupervisor) -> None:
        """Runs passes of the draft model until it is cancelled.

        While another reply has the draft model, or its process is being restarted, this reply goes on without it.
        """
        # Replies that start together have each found the model free, and only the first of them gets it.
        if supervisor.lock.locked():
            self._proposer.detach_model()
        async with supervisor.lock:
            await self._prepare_draft_model(supervisor)
            while True:
                batch = self._proposer.begin(time.monotonic())
                if batch:
                    candidates = await self._run_pass(supervisor, batch)
                    self._send(self._proposer.finish(candidates, time.monotonic()))
                else:
                    await self._wait_for_message()

    async def _prepare_draft_model(self, supervisor: DrafterSupervisor) -> None:
        """Restarts the draft model if it has failed, and checks its vocabulary against that of the server's target."""
        await supervisor.revive()
        while not self.opened:
            await self._wait_for_message()
        await supervisor.check(self.opened.model, self._connection)
        if self._images:
            # The server encodes the images meanwhile. In lockstep mode, the rounds go on without drafts until then.
            self._proposer.detach_model()
            files = {image.digest: image.data for image in self._images} if self._image_share else {}
            await supervisor.look(Look(self.opened.prompt, self.opened.images, files, self._image_share))
        scores_trees = bool(supervisor.model_info and supervisor.model_info.trees)
        context = supervisor.context_for(self.opened.model)
        self._proposer.attach_model(context, scores_trees=scores_trees, is_mapped=supervisor.is_mapped)

    async def _run_pass(self, supervisor: DrafterSupervisor, batch: DraftBatch) -> Sequence[Candidates]:
        try:
            return await supervisor.run(batch)
        except EdgespecError:
            # The supervisor has logged the fault, which must not cost the user the reply.
            self._proposer.detach_model()
            return ()

    async def _wait_for_message(self) -> None:
        self._message_arrived.clear()
        await self._message_arrived.wait()

    async def _decode_locally(self, supervisor: DrafterSupervisor, deliver: _Deliver) -> None:
        await supervisor.revive()
        draft_model = supervisor.model_info
        if not draft_model:
            raise EdgespecError(f"the reply was left to the drafter {supervisor.name}, which has failed; try again")
        if self.opened:
            await supervisor.check(self.opened.model, self._connection)
        else:
            await supervisor.draft_for(None)
        if supervisor.is_mapped:
            raise UsageError(
                f"the server's policy leaves this reply to the drafter {supervisor.name}, which has another vocabulary "
                "and cannot write it alone; pick one of the target's family, or ngram"
            )
        why = "the server's policy leaves this reply to it" if self.opened else "no server answers"
        log.warning("this text is the drafter's own, since %s", why)
        if not self.opened:
            self._state.request = await supervisor.encode(self._state.request)
        decoder = LocalDecoder(self._state, draft_model.vocabulary, draft_model.context)
        while batch := decoder.begin(time.monotonic()):
            candidates = await supervisor.run(batch)
            if commit := decoder.finish(candidates, time.monotonic()):
                deliver(commit)

    async def _read_battery(self) -> None:
        try:
            while True:
                measured_w = await asyncio.to_thread(battery_w)
                self._meter.advance(time.monotonic())
                self._meter.measured_w = measured_w
                await asyncio.sleep(_BATTERY_PERIOD_S)
        except Exception:
            log.exception("reading the battery failed, so this reply's energy comes from the device's profile")
            self._meter.measured_w = None


class _CallComplete(Exception):
    """Leaves a call after its last message. Leaving it normally would wait for the server's trailers."""


def _broken_call(error: Exception, call: _Call) -> BrokenCall:
    """Translates a transport error, with the call's trailers, into the terms that `Retry` decides on."""
    if not isinstance(error, GRPCError):
        return BrokenCall(describe_error(error))
    # A call that is refused before its first message has its trailers among its headers.
    trailers: Mapping[str, object] = call.trailing_metadata or call.initial_metadata or {}
    retry_after = str(trailers.get(codec.RETRY_AFTER_TRAILER, ""))[:6]
    prompt_tokens = str(trailers.get(codec.PROMPT_TOKENS_TRAILER, ""))[:10]
    return BrokenCall(
        describe_error(error),
        status=error.status.name,
        retry_after_s=float(retry_after) if retry_after.isdecimal() else None,
        code=str(trailers.get(codec.ERROR_CODE_TRAILER, "")) or None,
        prompt_tokens=int(prompt_tokens) if prompt_tokens.isdecimal() else 0,
    )
