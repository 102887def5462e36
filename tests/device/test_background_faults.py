"""Faults in the tasks that run beside a reply's call. None may be silent, and none may leave the reply hanging."""

import asyncio
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError

import edgespec
from edgespec.core.messages import Draft
from edgespec.device import drafter_process, driver, supervisor
from edgespec.device.connection import Connection
from edgespec.drafting.proposer import Proposer
from edgespec.wire import codec
from tests.conftest import tiny_target

LOCKSTEP = {"seed": 7, "temperature": 0.3, "max_tokens": 12, "mode": "lockstep", "rule": "coupled"}


def generate(client, **settings):
    reply = client.generate("Hello", **LOCKSTEP | settings)
    list(reply)
    return reply.totals


def fail(*_):
    raise ZeroDivisionError("planted")


@pytest.fixture(scope="module")
def client(tiny_daemon):
    with edgespec.connect(tiny_daemon.address, drafter=tiny_target()) as client:
        yield client


# In stream mode a draft model as slow as its target may rest, and then no pass would finish.
@pytest.mark.parametrize(("method", "mode"), [("begin", "stream"), ("begin", "lockstep"), ("finish", "lockstep")])
def test_a_fault_in_drafting_is_logged_and_the_reply_goes_on(client, monkeypatch, caplog, method, mode):
    expected = generate(client, max_tokens=40).tokens
    monkeypatch.setattr(Proposer, method, fail)
    assert generate(client, mode=mode, max_tokens=40).tokens == expected
    (record,) = caplog.records
    assert record.message.startswith("drafting failed")
    assert record.exc_info[0] is ZeroDivisionError


def test_a_fault_that_leaves_the_device_no_draft_to_send_ends_the_reply_with_its_cause(client, monkeypatch):
    monkeypatch.setattr(Proposer, "finish", fail)
    monkeypatch.setattr(Proposer, "flush", fail)
    with pytest.raises(edgespec.EdgespecError, match=r"drafting failed on this device.*planted"):
        generate(client)


def test_a_fault_in_sending_ends_the_reply_with_its_cause_and_spares_the_next(client, monkeypatch, caplog):
    encode = codec.encode_up
    with monkeypatch.context() as patch:
        patch.setattr(codec, "encode_up", lambda message: fail() if isinstance(message, Draft) else encode(message))
        with pytest.raises(edgespec.EdgespecError, match=r"sending to the server failed.*planted"):
            generate(client)
    assert caplog.messages == ["sending to the server failed, which ends this reply"]
    assert len(generate(client).tokens) == 12


def test_a_fault_in_reading_the_battery_is_logged_and_the_reply_goes_on(tiny_server, monkeypatch, caplog):
    monkeypatch.setattr(driver, "battery_w", fail)
    with edgespec.connect(tiny_server, profile="zen5-135m", power_budget_w=9) as client:
        assert generate(client, max_tokens=40).finish_reason
    assert "reading the battery failed" in caplog.text


def test_a_vocabulary_that_cannot_be_downloaded_leaves_the_replys_call_running(client, monkeypatch, caplog):
    """The server's vocabulary seems to be a new one, so the device asks for it during the call."""
    decode_model = codec.decode_model
    opened_calls = []
    open_call = Connection.reply

    async def refuse(*_, **__):
        raise GRPCError(Status.UNAVAILABLE, "not now")

    monkeypatch.setattr(
        codec, "decode_model", lambda model: replace(decode_model(model), vocabulary_fingerprint=b"new")
    )
    monkeypatch.setattr(Connection, "reply", lambda self: opened_calls.append(self) or open_call(self))
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "_describe_current", refuse)
        assert len(generate(client).tokens) == 12
    assert len(opened_calls) == 1
    (message,) = caplog.messages
    assert "did not send its vocabulary (not now)" in message
    # A later reply checks the vocabulary again. It may end before the check does.
    assert any(generate(client, max_tokens=40).accepted for _ in range(20))


def test_an_answer_that_cannot_be_read_stops_the_draft_model(monkeypatch):
    failures = []

    async def load():
        process = await drafter_process.DrafterProcess.spawn(failures.append)
        try:
            await process.ask(drafter_process.LoadRequest("", 64, 1))
        finally:
            await process.close()

    monkeypatch.setattr(pickle, "loads", fail)
    with pytest.raises(edgespec.EdgespecError, match="its answer cannot be read"):
        asyncio.run(load())
    assert len(failures) == 1


def test_the_wait_before_a_restart_doubles_until_the_draft_model_has_recovered(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    crashes = []

    class Process:
        @classmethod
        async def spawn(cls, on_failure):
            crashes.append(on_failure)
            return cls()

        async def ask(self, request):
            return "an answer"

        async def close(self):
            pass

    async def waits_after(pass_counts):
        model = supervisor.DrafterSupervisor(drafter_process.LoadRequest("model", 64, 1))
        await model.start(quietly=False)
        waits = []
        for passes in pass_counts:
            for _ in range(passes):
                await model.run(None)
            crashes[-1]("it crashed")
            crashed_at = clock.now
            while not model.model_info:
                clock.now += 1
                await model.revive()
            waits.append(clock.now - crashed_at)
        return waits

    monkeypatch.setattr(supervisor, "DrafterProcess", Process)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert asyncio.run(waits_after([0, 999, 999, 1000, 0])) == [15, 30, 60, 15, 30]
    assert len(caplog.records) == 2
