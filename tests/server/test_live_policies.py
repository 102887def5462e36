"""Each policy in a real daemon, with a real device. The target is its own draft model."""

import time
from pathlib import Path

import pytest

import edgespec
from tests.conftest import SMALL, drafters_own, quick_then_long, serving, tiny_target

EXAMPLE = str(Path(__file__).parents[2] / "schedulers/entropy_history.py")
POLICIES = ["multi-spin", EXAMPLE, "multi-spin-uniform", "gelato"]
ESSAY = "Write a long essay about rivers."
GREEDY = {"temperature": 0, "max_tokens": 24}


def tiny_serving(*flags):
    return serving(*flags, target=tiny_target())


def generate(client, **settings):
    reply = client.generate(ESSAY, **GREEDY | settings)
    list(reply)
    return reply.totals


def totals(address, settings=None, **options):
    with edgespec.connect(address, **{"drafter": tiny_target()} | options) as client:
        return generate(client, **settings or {})


@pytest.fixture(scope="module")
def expected(tiny_daemon):
    return totals(tiny_daemon.address, drafter="none").tokens


@pytest.mark.parametrize("policy", quick_then_long(POLICIES, 2))
def test_a_policy_plans_drafts_in_both_modes(policy, expected, capfd):
    # A random model is unsure of every token, so GELATO's default threshold would end each draft before it began.
    settings = ["--set=entropy_threshold=20"] if policy == "gelato" else []
    with (
        tiny_serving("--policy", policy, "--uplink=5mbit", *settings) as daemon,
        edgespec.connect(daemon.address, drafter=tiny_target(), link="rtt=50ms", power_budget_w=50) as client,
    ):
        lockstep = generate(client, mode="lockstep")
        assert generate(client).tokens == lockstep.tokens == expected
    assert lockstep.accepted > 0
    assert "failed" not in capfd.readouterr().err


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_plans_drafts_in_both_modes_for_a_real_model(policy, server, capfd):
    expected = totals(server, drafter="none").tokens
    with serving("--policy", policy, "--uplink=5mbit") as daemon:
        lockstep = totals(daemon.address, {"mode": "lockstep"}, drafter=SMALL, link="rtt=200ms", power_budget_w=50)
        assert totals(daemon.address, drafter=SMALL).tokens == lockstep.tokens == expected
    assert lockstep.accepted > 0
    assert "failed" not in capfd.readouterr().err


def test_server_only_never_runs_the_drafter(expected):
    with tiny_serving("--policy=server-only") as daemon:
        reply = totals(daemon.address)
    assert (reply.tokens, reply.drafter_busy_s) == (expected, 0)


def test_device_only_leaves_the_reply_to_a_device_with_a_model_and_says_so(expected, caplog, monkeypatch):
    with tiny_serving("--policy=device-only") as daemon:
        assert totals(daemon.address, drafter="ngram").tokens == expected
        assert not caplog.records
        reply = totals(daemon.address, drafter=SMALL)
    # A draft model's 8-bit KV cache is not rotated. The reference must round in the same way, or a near tie may flip.
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    assert (reply.tokens, reply.finish_reason) == (drafters_own(ESSAY, 24), "length")
    assert reply.downlink_bytes < 600
    assert "the server's policy leaves this reply to it" in caplog.text


@pytest.mark.long
def test_drafts_have_the_planned_length_and_are_paced_to_the_devices_share(expected):
    with (
        tiny_serving("--policy=fixed", "--set=length=4", "--uplink=80kbit") as daemon,
        edgespec.connect(daemon.address, drafter=tiny_target(), upload_top_k=256) as client,
    ):
        began_at = time.monotonic()
        reply = client.generate(ESSAY, mode="lockstep", **GREEDY)
        chunks = list(reply)
        assert time.monotonic() - began_at > 0.9 * 8 * reply.totals.uplink_bytes / 80e3 > 1
    assert reply.totals.tokens == expected
    # The drafter's 8-bit KV cache makes it miss a token now and then, and which one depends on the CPU.
    assert max(chunk.accepted for chunk in chunks) == 4


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_real_models_paced_drafts_are_all_accepted(server):
    expected = totals(server, drafter="none").tokens
    with serving("--policy=fixed", "--set=length=4", "--uplink=80kbit") as daemon:
        began_at = time.monotonic()
        reply = totals(daemon.address, {"mode": "lockstep"}, drafter=SMALL, upload_top_k=256)
        assert time.monotonic() - began_at > 0.9 * 8 * reply.uplink_bytes / 80e3 > 1
    assert (reply.tokens, reply.accepted) == (expected, 18)


@pytest.mark.long
def test_a_device_over_its_budget_is_told_to_stop_drafting(caplog):
    settings = {"mode": "lockstep", "max_tokens": 30}
    options = {"link": "rtt=50ms", "profile": "iphone17-gpu"}
    # At this V the first backlog stops the drafts, however little energy a pass takes on this machine.
    with tiny_serving("--set=v=0.0001") as daemon:
        free = totals(daemon.address, settings, **options)
        poor = totals(daemon.address, settings, power_budget_w=0.5, **options)
    assert "infeasible" in caplog.text
    assert poor.accepted < 0.8 * free.accepted
    assert free.energy_j > 5.7 * free.drafter_busy_s > 0


def test_a_policy_that_raises_is_named_and_the_daemon_goes_on(tmp_path, expected, capfd):
    (tmp_path / "mine.py").write_text("class Mine:\n    def plan(self, state, seen):\n        raise KeyError('oops')\n")
    with tiny_serving("--policy", str(tmp_path / "mine.py")) as daemon:
        assert totals(daemon.address).tokens == expected
    assert "mine.py failed: KeyError: 'oops' at line 3; going on with joint" in capfd.readouterr().err
