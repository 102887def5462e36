"""The logic of a call, driven with plain message objects and no gRPC."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, Refusal, UsageError
from edgespec.core.messages import Commit, Draft, Open, Opened, Report
from edgespec.core.prompt import TextPrompt
from edgespec.credentials.folder import Credentials
from edgespec.server import calls as calls_module
from edgespec.server.callers import Identity
from edgespec.server.calls import Calls
from edgespec.server.metrics import Metrics
from edgespec.server.step_loop import run_steps
from tests.fakes import Hashing, World, plain, request

ANN = Identity(peer="test", claimed_name="ann")
# After its first commit, this reply stays open until a draft comes.
LOCKSTEP = request(mode="lockstep", rule="coupled")


class QueueTransport:
    """The device's end of a call. An exception among its messages is raised by the read that meets it."""

    can_cancel_read = True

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
async def running_calls(credentials=None, max_calls=4):
    """Yields the calls of a daemon that has a fake target and no network, and its verifier."""
    world = World(context=256)
    metrics = Metrics(world.verifier)
    calls = Calls(world.verifier, lambda request: request, metrics, credentials, max_calls)
    with ThreadPoolExecutor(1) as thread:
        steps = asyncio.create_task(run_steps(world.verifier, world.target, calls, metrics, thread))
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
        ([LOCKSTEP, KeyError("secret")], "INTERNAL", None, "the server failed"),
        ([LOCKSTEP, BrokenPipeError()], "INTERNAL", None, "the server failed"),
        ([request(prompt=[1] * 256)], "INVALID_ARGUMENT", CONTEXT_LENGTH_EXCEEDED, "256 tokens"),
        ([Open(TextPrompt("a" * 257))], "INVALID_ARGUMENT", CONTEXT_LENGTH_EXCEEDED, "257 characters"),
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
            assert await calls.carry(Identity("test", "bob"), QueueTransport(request())) is None
            await cancel(task)
            assert await calls.carry(ANN, QueueTransport(request())) is None
            calls.draining = True
            assert (await calls.carry(ANN, QueueTransport(request()))).status == "UNAVAILABLE"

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
