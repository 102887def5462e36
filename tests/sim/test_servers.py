"""Several servers: association, handovers, failures, and the order of the queue."""

from itertools import pairwise

import numpy as np
import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.sim import site
from edgespec.sim.experiment import prepare
from edgespec.sim.length_predictor import LengthPredictor
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import build
from edgespec.sim.sources import ReplaySource
from edgespec.sim.virtual_time import Clock
from tests.fakes import World, request
from tests.sim.runs import column

PLAIN = {"policy": "server-only", "devices.one.drafts": False, "warmup": "0s", "workload.prompt_tokens": 20}
# The phone passes a station each second.
DRIVING = {
    "servers.count": 3,
    "servers.association": "nearest",
    "devices.one.link": "cell",
    "devices.one.snr": "30dB",
    "devices.one.speed": "100m/s",
    "cell.station_spacing": "100m",
    "cell.fading": "none",
}


def failure(**keys):
    return {"servers.count": 2, "users": 6, "failures.down": {"server": 0, "at": "2s"} | keys}


def one_reply(scenario, changes, **settings):
    experiment = prepare(load_scenario(scenario, {"models.kind": "recording", "workload.reply_tokens": 90} | changes))
    source = ReplaySource(experiment.scenario, [0.0], experiment.recording, filled=False)
    clock = Clock()
    (phone,) = build(experiment, source, clock)
    record = phone.ask(source.request(0, 0, 0, 90).copy_unchecked(device="0", **settings))
    clock.run(60)
    return record


@pytest.mark.parametrize("settings", [{}, {"mode": "lockstep", "rule": "coupled"}])
def test_the_text_after_moves_and_failures_is_the_text_without_them(one_phone, settings):
    still = one_reply(one_phone, {}, **settings)
    moved = one_reply(one_phone, DRIVING | {"servers.handover": "move", "cell.station_spacing": "50m"}, **settings)
    failures = {"a": {"at": "0.4s", "lasts": "1s"}, "b": {"server": 1, "at": "1.2s", "kind": "silent"}}
    failed = one_reply(one_phone, {"servers.count": 2, "failures": failures}, **settings)
    assert (len(still.tokens), still.moves) == (90, 0)
    assert moved.moves > 1
    assert failed.moves
    for record in (moved, failed):
        assert record.tokens == still.tokens
        assert "".join(commit.text for _, commit in record.commits) == "word" * 90


def test_a_reply_that_moves_pays_its_prefill_again(one_phone):
    result = sim.run(
        one_phone, PLAIN | DRIVING | {"servers.handover": "move", "duration": "6s", "workload.prompt_tokens": 100}
    )
    changes = [(before, after) for before, after in pairwise(result.rounds) if before["server"] != after["server"]]
    assert len(changes) >= 4
    for before, after in changes:
        assert after["server"] == (before["server"] + 1) % 3
        # The new server has nothing cached, and a step of 40 ms prefills 64 tokens.
        so_far = sum(row["tokens"] for row in result.rounds if row["time_s"] < after["time_s"])
        assert after["verify_s"] == pytest.approx(0.04 * np.ceil((100 + so_far) / 64))


def test_a_reply_that_stays_pays_the_backhaul_both_ways_while_it_is_away(one_phone):
    changes = {"servers.backhaul": "30ms", "policy": "fixed", "mode": "lockstep", "rule": "coupled", "duration": "6s"}
    result = sim.run(one_phone, DRIVING | changes | {"warmup": "0s"})
    assert result.replies[0]["moves"] == 0
    for part in ("upload_s", "download_s"):
        # The radio takes 5 ms, and the phone is at its server's station for one second in three.
        assert np.percentile(column(result.rounds, part), [15, 75]) == pytest.approx([0.005, 0.035], abs=0.001)


def test_devices_spread_over_the_servers_and_unlike_servers_keep_their_own_pace(one_phone):
    changes = {"servers.count": 2, "servers.slowdown": "1..2", "users": 8, "workload.think": "8s", "warmup": "10s"}
    result = sim.run(one_phone, PLAIN | changes | {"duration": "2s"})
    running = column(result.servers, "running")
    assert running.sum() == 8
    assert running.min() >= 3
    assert column(result.servers, "tokens_per_s") == pytest.approx(running / [0.04, 0.08], rel=0.05)
    assert column(result.servers, "busy_share") == pytest.approx(1)


def test_a_crash_costs_two_quick_tries_and_the_devices_do_not_come_back(one_phone):
    result = sim.run(one_phone, PLAIN | failure(lasts="1s") | {"duration": "4s"})
    moved = [reply for reply in result.replies if reply["moves"]]
    assert moved
    assert {reply["server"] for reply in result.replies} == {1}
    # The device waits 50 to 100 ms to try the same server, and twice that to try the next.
    assert all(0.15 < reply["longest_gap_s"] < 0.6 for reply in moved)
    assert column(result.servers, "down_s").tolist() == [1, 0]


def test_a_silent_server_costs_a_ping_timeout_and_then_a_connect_timeout(one_phone):
    result = sim.run(one_phone, PLAIN | failure(kind="silent") | {"duration": "13s"})
    gaps_s = [reply["longest_gap_s"] for reply in result.replies if reply["moves"]]
    assert gaps_s
    assert all(3 + 5 < gap_s < 2 + 3 + 5 + 0.6 for gap_s in gaps_s)


def test_a_device_that_chooses_for_each_reply_uses_a_server_that_has_come_back(one_phone):
    changes = {"servers.choose": "each-reply", "workload.reply_tokens": 10, "duration": "5s"}
    rounds = sim.run(one_phone, PLAIN | failure(lasts="1s") | changes).rounds
    times_s = [row["time_s"] for row in rounds if row["server"] == 0]
    assert not [time_s for time_s in times_s if 2.02 < time_s < 3]
    assert max(times_s) > 3


def test_replies_fail_when_no_server_comes_back_and_the_run_is_kept(one_phone):
    result = sim.run(one_phone, PLAIN | {"failures.down.at": "2s", "duration": "70s"})
    assert (result.replies[0]["failed"], result.summary["failed_replies"]) == (True, 1)
    assert result.replies[0]["waited_s"] == pytest.approx(2 + 60, abs=4)


def test_each_server_has_a_policy_of_its_own(one_phone):
    (one_phone.parent / "mine.py").write_text(
        "from edgespec.schedulers import Plan\n"
        "class Mine:\n"
        "    def __init__(self): self.seen = set()\n"
        "    def plan(self, state, observations):\n"
        "        self.seen |= {each.device for each in observations.devices.values()}\n"
        "        return state, {key: Plan(0, columns={'seen': len(self.seen)}) for key in observations.devices}\n"
    )
    changes = {"policy": one_phone.parent / "mine.py", "servers.count": 2, "users": 6, "warmup": "2s", "duration": "1s"}
    result = sim.run(one_phone, PLAIN | changes)
    assert set(column(result.devices, "policy_seen")) == set(column(result.servers, "running"))
    assert max(column(result.devices, "policy_seen")) < 6


def test_the_simulated_announcements_are_timed_as_the_daemons_are():
    pytest.importorskip("aiomqtt")
    from edgespec.server import announce
    from edgespec.wire import mqtt

    assert (site.ANNOUNCE_PERIOD_S, site.LAST_WILL_S) == (announce._PERIOD_S, 1.5 * mqtt._KEEPALIVE_S)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"failures.a.server": 1}, "numbered from 0 to 0"),
        ({"failures.a.at": "1s", "failures.b.at": "9s"}, "failures.b begins during failures.a"),
        ({"servers.handover": "move"}, 'association = "nearest"'),
        ({"servers.count": 65}, "from 1 to 64"),
        ({"servers.count": 2, "models.kind": "real"}, "use a recording"),
    ],
)
def test_a_mistake_names_its_key(one_phone, changes, message):
    with pytest.raises(UsageError, match=message):
        prepare(load_scenario(one_phone, changes))


def server_reply(verifier, tokens=0, prompt=8, **settings):
    reply = verifier.prepare(request(prompt=[1] * prompt, **settings), 0)
    reply.history.tokens += [1] * tokens
    return reply


def test_the_predictor_learns_from_group_prompt_and_device_but_not_from_max_tokens():
    verifier = World().verifier
    predictor = LengthPredictor()
    for _ in range(8):
        predictor.learn(server_reply(verifier, 10, group="chat", device="terse"))
        predictor.learn(server_reply(verifier, 30, group="chat", device="wordy"))
        predictor.learn(server_reply(verifier, 80, group="chat", prompt=100))
        predictor.learn(server_reply(verifier, 400, group="essays"))

    def predicted(tokens=0, **settings):
        return predictor.tokens_left(server_reply(verifier, tokens, **settings))

    assert predicted(group="chat", device="wordy") == 30
    assert predicted(group="chat", max_tokens=1) == predicted(group="chat", max_tokens=900) == 20
    assert predicted(group="chat", prompt=101) == 80
    assert predicted(group="chat", prompt=500) == 40
    assert predicted(group="new") == 130
    # Only the replies of 30 tokens got as far as 12.
    assert predicted(12, group="chat") == 18


def test_the_verifier_admits_first_the_reply_that_is_due_first():
    world = World(sequences=1)
    world.verifier.due_at = lambda reply, now: -reply.request.sampling.seed
    records = [world.phone().ask(request(seed, max_tokens=2)) for seed in (0, 1, 3, 2)]
    world.clock.run()
    # The first to come finds the server free.
    assert np.argsort([record.commits[0][0] for record in records]).tolist() == [0, 2, 3, 1]


QUEUEING = {
    "policy": "server-only",
    "warmup": "25s",
    "duration": "25s",
    # The KV cache admits one reply at a time.
    "server.context": 64,
    "server.cache_tokens": 64,
    "workload.prompt_tokens": 40,
    "workload.reply_tokens": 2,
    "workload.short_tokens": 2,
    "devices.one.count": 6,
    "devices.long": {"count": 2, "link": "rtt=20ms", "reply_tokens": 20},
    "devices.*.drafts": False,
}


@pytest.mark.long
def test_short_replies_go_first_but_none_passes_a_reply_that_is_older_by_the_patience(one_phone):
    patience_s = 6
    in_turn = sim.run(one_phone, QUEUEING)
    result = sim.run(one_phone, QUEUEING | {"servers.order": "predicted-length", "servers.patience": f"{patience_s}s"})
    # In order of arrival, each reply waits for all of the others: 6 of 2 steps, and 2 of 20.
    assert in_turn.summary["short_latency_p50_s"] == pytest.approx(52 * 0.04, rel=0.05)
    assert result.summary["short_latency_p50_s"] == pytest.approx(12 * 0.04, rel=0.1)
    assert result.summary["short_latency_samples"] > in_turn.summary["short_latency_samples"]
    started = sorted(
        (reply["asked_s"] + reply["ttft_s"], reply["asked_s"]) for reply in result.replies if reply["ttft_s"]
    )
    asked_s = np.array([asked_s for _, asked_s in started])
    passed_by_s = np.maximum.accumulate(asked_s) - asked_s
    assert patience_s / 2 < passed_by_s.max() <= patience_s
    assert result.summary["long_latency_samples"] >= 5


@pytest.mark.long
def test_the_built_in_scenario_serves_short_replies_sooner_at_the_same_goodput():
    in_turn = sim.run("short-first", {"servers.order": "arrival", "rounds": False}).summary
    ordered = sim.run("short-first", {"rounds": False}).summary
    assert ordered["short_latency_p95_s"] < in_turn["short_latency_p95_s"]
    assert ordered["goodput_tokens_per_s"] == pytest.approx(in_turn["goodput_tokens_per_s"], rel=0.02)
