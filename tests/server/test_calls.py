"""The logic of a call, driven with plain message objects and no gRPC."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, BusyError, Refusal, UsageError
from edgespec.core.messages import Commit, Draft, Opened, Report
from edgespec.credentials.folder import Credentials
from edgespec.server import callers as callers_module
from edgespec.server import calls as calls_module
from edgespec.server import workers as workers_module
from edgespec.server.callers import Caller, Identity
from edgespec.server.calls import Calls
from edgespec.server.local_engine import LocalEngine
from edgespec.server.metrics import Metrics
from edgespec.server.step_loop import Models, run_steps
from edgespec.server.workers import BackgroundGrammar, MaskWorkers
from edgespec.verifier.admission import Admission
from tests.chat.letters import END, letter_model
from tests.fakes import Hashing, World, picky_mask, plain, request

ANN = Identity(peer="test", claimed_name="ann")
BOB = Identity(peer="test", claimed_name="bob")
# After its first commit, this reply stays open until a draft comes.
LOCKSTEP = request(mode="lockstep", rule="coupled")


class QueueTransport:
    """The device's end of a call. An exception among its messages is raised by the read that meets it."""

    can_cancel_read = True
    bytes_read = 0

    def __init__(self, *messages):
        self.up = asyncio.Queue()
        self.down = asyncio.Queue()
        self.read_was_cancelled = False
        for message in messages:
            self.up.put_nowait(message)

    async def read(self):
        try:
            message = await self.up.get()
        except asyncio.CancelledError:
            self.read_was_cancelled = True
            raise
        if isinstance(message, Exception):
            raise message
        return message

    async def write(self, message):
        await self.down.put(message)

    async def next_of(self, kind):
        while True:
            message = await self.down.get()
            if isinstance(message, kind):
                return message

    async def all_tokens(self):
        tokens = []
        while True:
            commit = await self.next_of(Commit)
            tokens += commit.tokens
            if commit.finish_reason:
                return tokens


@asynccontextmanager
async def running_calls(credentials=None, max_calls=4, tokenize=lambda request: request, **options):
    """Yields the calls of a daemon that has a fake target and no network, and its verifier."""
    world = World(context=256, **options)
    metrics = Metrics(world.verifier)
    calls = Calls(world.verifier, tokenize, metrics, credentials, max_calls)
    with ThreadPoolExecutor(1) as thread:
        steps = asyncio.create_task(
            run_steps(world.verifier, Models(world.target, world.drafter), calls, metrics, thread)
        )
        yield calls, world.verifier
        steps.cancel()
    assert not calls.open
    assert not world.verifier.plans()


async def start_lockstep(calls, identity=ANN):
    """Returns the task and the transport of a call, and its first commit."""
    transport = QueueTransport(LOCKSTEP)
    task = asyncio.create_task(calls.carry(identity, transport))
    return task, transport, await transport.next_of(Commit)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


def test_a_request_alone_gets_the_targets_own_reply():
    async def run():
        transport = QueueTransport(request(), None)
        async with running_calls() as (calls, _):
            assert await calls.carry(ANN, transport) is None
        assert (await transport.next_of(Opened)).prompt == request().prompt_token_ids
        assert await transport.all_tokens() == plain(Hashing(), request())

    asyncio.run(run())


def test_later_messages_reach_the_verifier_and_cancelling_the_task_ends_the_reply():
    async def run():
        expected = plain(Hashing(), LOCKSTEP)
        async with running_calls() as (calls, _):
            task, transport, first = await start_lockstep(calls)
            transport.up.put_nowait(Report(rtt_s=0.02))
            transport.up.put_nowait(Draft(first.position + 1, tuple(expected[1:4])))
            second = await transport.next_of(Commit)
            assert (list(second.tokens), second.accepted, second.received) == (expected[1:5], 3, 2)
            await cancel(task)
            await asyncio.sleep(0)
            assert transport.read_was_cancelled

    asyncio.run(run())


def test_a_read_that_must_not_be_cancelled_is_left_to_end_and_opens_no_reply():
    async def run():
        transport = QueueTransport()
        transport.can_cancel_read = False
        async with running_calls() as (calls, verifier):
            other_tasks = asyncio.all_tasks()
            task = asyncio.create_task(calls.carry(ANN, transport))
            await asyncio.sleep(0)
            await cancel(task)
            (reader,) = asyncio.all_tasks() - other_tasks
            transport.up.put_nowait(LOCKSTEP)
            await reader
            assert not transport.read_was_cancelled
            assert verifier.counts.prompt_tokens == 0

    asyncio.run(run())


@pytest.mark.parametrize(
    ("messages", "status", "code", "words"),
    [
        ([None], "INVALID_ARGUMENT", None, "must start with Open"),
        ([Report()], "INVALID_ARGUMENT", None, "must start with Open"),
        ([LOCKSTEP, LOCKSTEP], "INVALID_ARGUMENT", None, "open already"),
        ([UsageError("it is malformed", code="odd")], "INVALID_ARGUMENT", "odd", "it is malformed"),
        ([LOCKSTEP, KeyError("secret")], "INTERNAL", "server_error", "the server failed"),
        ([LOCKSTEP, BrokenPipeError()], "INTERNAL", "server_error", "the server failed"),
        ([request(prompt=[1] * 256)], "INVALID_ARGUMENT", CONTEXT_LENGTH_EXCEEDED, "256 tokens"),
    ],
)
def test_a_call_that_fails_returns_its_refusal(messages, status, code, words):
    async def run():
        async with running_calls() as (calls, _):
            return await calls.carry(ANN, QueueTransport(*messages))

    refusal = asyncio.run(run())
    assert (refusal.status, refusal.code) == (status, code)
    assert words in str(refusal)


def test_one_devices_calls_are_limited_and_a_draining_daemon_takes_none():
    async def run():
        async with running_calls(max_calls=1) as (calls, _):
            task, _, _ = await start_lockstep(calls)
            refusal = await calls.carry(ANN, QueueTransport(request()))
            assert (refusal.status, refusal.retry_after_s) == ("RESOURCE_EXHAUSTED", 1)
            assert await calls.carry(BOB, QueueTransport(request())) is None
            await cancel(task)
            assert await calls.carry(ANN, QueueTransport(request())) is None
            calls.draining = True
            assert (await calls.carry(ANN, QueueTransport(request()))).status == "UNAVAILABLE"

    asyncio.run(run())


@pytest.mark.parametrize("message", [request(), UsageError("it is malformed")])
def test_a_large_open_delays_the_next_call_of_its_device_alone(message):
    async def run():
        async with running_calls() as (calls, _):
            large = QueueTransport(message)
            large.bytes_read = 4_000_000
            await calls.carry(ANN, large)
            delayed = QueueTransport(request())
            task = asyncio.create_task(calls.carry(ANN, delayed))
            assert await calls.carry(BOB, QueueTransport(request())) is None
            assert delayed.up.qsize() == 1
            await cancel(task)

    asyncio.run(run())


def test_a_token_names_the_caller_and_revoking_it_ends_the_call(tmp_path):
    async def run():
        credentials = Credentials(tmp_path)
        bob = Identity("test", claimed_name="ann", authorization=f"Bearer {credentials.issue('bob')}")
        async with running_calls(credentials=credentials) as (calls, _):
            assert (await calls.describe(bob, with_tokens=False)).device == "bob"
            with pytest.raises(Refusal, match="unknown or revoked"):
                await calls.describe(ANN, with_tokens=False)
            task, _, _ = await start_lockstep(calls, bob)
            credentials.revoke("bob")
            calls.sweep()
            assert (await task).status == "UNAUTHENTICATED"

    asyncio.run(run())


def test_a_call_whose_write_has_stalled_is_dropped(monkeypatch):
    async def run():
        transport = QueueTransport(LOCKSTEP)
        transport.down = asyncio.Queue(1)
        async with running_calls() as (calls, _):
            task = asyncio.create_task(calls.carry(ANN, transport))
            while not task.done():
                await asyncio.sleep(0.01)
                calls.sweep()
            assert task.cancelled()

    monkeypatch.setattr(calls_module, "WRITE_TIMEOUT_S", 0)
    asyncio.run(run())


class Gate:
    """Holds the threads that reach it until it opens."""

    def __init__(self):
        self.opened = threading.Event()
        self.arrivals = 0

    def hold(self):
        self.arrivals += 1
        assert self.opened.wait(60)

    async def reached(self):
        while not self.arrivals:
            await asyncio.sleep(0.001)


def test_a_device_that_cancels_while_its_request_is_prepared_still_occupies_only_one_thread(monkeypatch):
    gate = Gate()

    def tokenize(asked):
        if asked.max_tokens == 1:
            gate.hold()
        return asked

    async def run():
        async with running_calls(tokenize=tokenize) as (calls, verifier):
            for _ in range(12):
                task = asyncio.create_task(calls.carry(ANN, QueueTransport(request(max_tokens=1))))
                await gate.reached()
                assert await calls.carry(BOB, QueueTransport(request(prompt=[1], max_tokens=2))) is None
                await cancel(task)
                calls.sweep()
            assert gate.arrivals == 1
            gate.opened.set()
            assert await calls.carry(ANN, QueueTransport(request(prompt=[1], max_tokens=2))) is None
            assert verifier.counts.prompt_tokens == 13

    monkeypatch.setattr(callers_module, "_FORGET_AFTER_S", -60)
    asyncio.run(run())


@pytest.mark.parametrize("user", ["ann", ""], ids=["with a token", "without"])
def test_an_http_user_who_cancels_while_requests_are_prepared_occupies_one_thread_and_is_named(user, caplog):
    gate = Gate()

    def tokenize(asked):
        if asked.max_tokens == 1:
            gate.hold()
        return asked

    async def run():
        async with running_calls(tokenize=tokenize) as (calls, verifier):
            engine = LocalEngine(calls, verifier.model)
            for _ in range(12):
                reply = aiter(engine.start_reply(request(max_tokens=1), user))
                await gate.reached()
                assert len([chunk async for chunk in engine.start_reply(request(max_tokens=2), "bob")]) == 2
                reply.cancel()
            assert gate.arrivals == 1
            gate.opened.set()
            assert len([chunk async for chunk in engine.start_reply(request(max_tokens=2), user)]) == 2

    caplog.set_level("INFO")
    asyncio.run(run())
    ends = {(record.fields["device"], record.fields["outcome"]) for record in caplog.records}
    assert ends == {(user, "abort"), (user, "length"), ("bob", "length")}


def test_the_limit_on_one_devices_replies_holds_for_each_http_user_who_has_a_name():
    async def run():
        async with running_calls(max_calls=1, admission=Admission(max_per_device=1)) as (calls, verifier):
            engine = LocalEngine(calls, verifier.model)
            for user in ("ann", "bob", "", "", ""):
                await engine.start_reply(LOCKSTEP, user).wait_until_admitted()
            with pytest.raises(BusyError, match="1 replies open"):
                await engine.start_reply(LOCKSTEP, "ann").wait_until_admitted()
            for call in list(calls.open.values()):
                await cancel(call.writer)

    asyncio.run(run())


class GatedGrammar:
    """The fake grammar, whose mask after the third token waits at a gate, and then raises `error` if there is one."""

    def __init__(self, gate, error=None):
        self.gate = gate
        self.error = error
        self.tokens = []

    def accept(self, token):
        self.tokens.append(token)

    def forced(self):
        return ()

    def allowed(self):
        if len(self.tokens) == 3:
            self.gate.hold()
            if self.error:
                raise self.error
        return picky_mask(self.tokens)


CONSTRAINED = request(7, json_schema="{}")


def test_other_replies_run_to_their_end_during_a_slow_mask_and_its_own_reply_is_then_exact():
    async def run():
        gate = Gate()
        slow, other = QueueTransport(CONSTRAINED), QueueTransport(request())
        async with running_calls(grammars=lambda _: GatedGrammar(gate)) as (calls, _):
            task = asyncio.create_task(calls.carry(ANN, slow))
            await gate.reached()
            assert await calls.carry(ANN, other) is None
            assert not task.done()
            gate.opened.set()
            assert await task is None
        assert await other.all_tokens() == plain(Hashing(), request())
        assert await slow.all_tokens() == plain(Hashing(), CONSTRAINED)

    asyncio.run(run())


def test_a_prefill_only_request_gets_no_step_while_another_request_is_being_prepared():
    gate = Gate()
    typed = request(prompt=[1] * 200, credential=b"ann", prefill_only=True)

    def tokenize(asked):
        if not asked.prefill_only:
            gate.hold()
        return asked

    async def run():
        async with running_calls(tokenize=tokenize) as (calls, _):
            reply = asyncio.create_task(calls.carry(BOB, QueueTransport(request())))
            await gate.reached()
            prefill = asyncio.create_task(calls.carry(ANN, QueueTransport(typed)))
            done, _ = await asyncio.wait([prefill], timeout=0.3)
            assert not done
            gate.opened.set()
            assert await asyncio.gather(reply, prefill) == [None, None]

    asyncio.run(run())


def test_a_slow_mask_that_fails_ends_its_reply_and_is_logged_without_its_words(caplog):
    async def run():
        gate = Gate()
        async with running_calls(grammars=lambda _: GatedGrammar(gate, KeyError("secret"))) as (calls, _):
            task = asyncio.create_task(calls.carry(ANN, QueueTransport(CONSTRAINED)))
            await gate.reached()
            gate.opened.set()
            return await task

    refusal = asyncio.run(run())
    assert (refusal.status, refusal.code) == ("INTERNAL", "server_error")
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "KeyError" in record.fields["error"]
    assert "secret" not in record.fields["error"] + str(refusal)


def test_a_slow_mask_counts_against_its_device_after_its_call_has_ended():
    async def run():
        gate = Gate()
        async with running_calls(max_calls=1, grammars=lambda _: GatedGrammar(gate)) as (calls, _):
            task = asyncio.create_task(calls.carry(ANN, QueueTransport(CONSTRAINED)))
            await gate.reached()
            await cancel(task)
            assert (await calls.carry(ANN, QueueTransport(request()))).status == "RESOURCE_EXHAUSTED"
            gate.opened.set()
            while await calls.carry(ANN, QueueTransport(request())):
                await asyncio.sleep(0.001)

    asyncio.run(run())


class CostlyGrammar:
    """Each of its masks takes `cpu_s` of its thread's time, and then waits at the gate if there is one."""

    def __init__(self, cpu_s=0.0, gate=None):
        self.cpu_s = cpu_s
        self.gate = gate

    def accept(self, token):
        ends_at = time.thread_time() + self.cpu_s
        while time.thread_time() < ends_at:
            pass
        if self.gate:
            self.gate.hold()

    def forced(self):
        return ()

    def allowed(self):
        return picky_mask([])


@pytest.fixture
def mask_timeouts(monkeypatch):
    """The timeout of each wait of the event loop for a mask."""
    timeouts = []

    def recording_wait(futures, timeout):
        timeouts.append(timeout)
        return wait(futures, timeout)

    monkeypatch.setattr(workers_module, "wait", recording_wait)
    return timeouts


def test_all_masks_of_one_device_share_a_tenth_of_a_step_and_leave_other_devices_theirs(mask_timeouts):
    async def run():
        gate = Gate()
        workers = MaskWorkers(asyncio.Event())
        ann, bob = Caller("ann"), Caller("bob")
        for step in ([ann, ann, ann, bob], [ann]):
            workers.renew_allowances(forward_pass_s=0.05)
            for caller in step:
                BackgroundGrammar(CostlyGrammar(gate=gate), workers, caller, lambda: False).accept(0)
        gate.opened.set()

    asyncio.run(run())
    assert mask_timeouts == pytest.approx([0.005, 0, 0, 0.005, 0.005], abs=1e-4)


def test_a_forced_run_longer_than_the_lookahead_needs_a_worker_only_once_more(mask_timeouts):
    model = letter_model("Qwen3.5-4B")
    text = b"abcdefghij" * 4 + b'"'
    matcher = model.grammars(model.request(json_schema={"const": "abcdefghij" * 4}, thinking=False))
    matcher.accept(ord('"'))
    matcher.allowed()
    assert bytes(matcher.forced()) == text[:32]

    async def run():
        grammar = BackgroundGrammar(matcher, MaskWorkers(asyncio.Event()), Caller("ann"), lambda: False)
        for token, next_token in pairwise([*text, END]):
            grammar.accept(token)
            while grammar.allowed() is None:
                await asyncio.sleep(0.001)
            assert grammar.allowed().nonzero()[0].tolist() == [next_token]

    asyncio.run(run())
    assert len(mask_timeouts) == 1


def test_a_devices_slow_masks_take_one_thread_with_no_wait_and_are_dropped_when_their_replies_end(mask_timeouts):
    async def run():
        gate = Gate()
        workers = MaskWorkers(asyncio.Event())
        ann = Caller("ann")
        ended = asyncio.Event()
        costly = [CostlyGrammar(cpu_s=0.004) for _ in range(3)]
        grammars = [BackgroundGrammar(each, workers, ann, ended.is_set) for each in costly]
        for grammar in grammars:
            grammar.accept(0)
        await asyncio.gather(*ann.late_masks)
        mask_timeouts.clear()

        for each, grammar in zip(costly, grammars, strict=True):
            each.gate = gate
            grammar.accept(0)
        await gate.reached()
        quick = BackgroundGrammar(CostlyGrammar(), workers, ann, ended.is_set)
        quick.accept(0)
        while quick.allowed() is None:
            await asyncio.sleep(0.001)
        ended.set()
        gate.opened.set()
        await asyncio.gather(*ann.late_masks)
        assert (gate.arrivals, len(mask_timeouts)) == (1, 1)

    asyncio.run(run())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread its own priority")
def test_requests_are_prepared_at_a_lower_priority_than_the_target_runs_at():
    niceness = []

    def tokenize(asked):
        niceness.append(os.nice(0))
        return asked

    async def run():
        async with running_calls(tokenize=tokenize) as (calls, _):
            await calls.carry(ANN, QueueTransport(request(max_tokens=1)))

    before = os.nice(0)
    asyncio.run(run())
    assert (niceness, os.nice(0)) == ([min(19, before + 10)], before)
