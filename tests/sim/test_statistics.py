"""Latency percentiles, arrivals, the table of rounds and a policy's own columns."""

import json

import numpy as np
import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.sim import logs
from edgespec.sim.experiment import prepare
from edgespec.sim.latency import percentile, survival_curve
from edgespec.sim.scenario import load_scenario
from tests.sim.runs import column

BRIEF = {"duration": "2s", "warmup": "1s"}
LOCKSTEP = BRIEF | {"policy": "fixed", "policy.length": 4, "mode": "lockstep"}
PARTS = ("draft_s", "upload_s", "wait_s", "verify_s", "download_s")

NUMPY_POLICY = """
from dataclasses import dataclass, field
import numpy as np
from edgespec.schedulers import Plan

@dataclass
class Mine:
    length: int = np.int64(2)
    gain: float = np.float32(0.5)
    barrier_s: float = np.float64(0.005)
    pause_s: float = np.float32(0.25)
    greedy: bool = np.bool_(True)
    seen: list = field(default_factory=list)
    {extra}

    def plan(self, state, observations):
        self.seen.append(np.int64(1))
        plans = dict()
        for reply, device in observations.devices.items():
            columns = {columns}
            plans[reply] = Plan(self.length, transmit_power_w={power}, columns=columns)
        return state, plans
"""


def write_policy(folder, columns="{}", power="None", extra=""):
    path = folder / "mine.py"
    path.write_text(NUMPY_POLICY.format(columns=columns, power=power, extra=extra))
    return path


def waits(ended, open_=(), failed=0):
    rows = [{"latency_s": seconds, "waited_s": seconds} for seconds in ended]
    rows += [{"latency_s": None, "waited_s": seconds} for seconds in open_]
    return rows + [{"latency_s": None, "waited_s": 0.5, "failed": True}] * failed


def mean_parts_ms(result):
    return [1000 * result.summary[f"round_{part}"] for part in PARTS]


def test_the_curve_is_kaplan_and_meiers():
    # Of 5 replies, one ends at 1 s. Of the 3 that are seen to last 3 s, one ends then. The last is still open at 9 s.
    times_s, shares = survival_curve(waits([1, 3, 4], [2, 9]), "latency_s")
    assert times_s.tolist() == [1, 3, 4]
    assert 1 - shares == pytest.approx([4 / 5, 4 / 5 * 2 / 3, 4 / 5 * 2 / 3 / 2])


def test_a_percentile_is_right_although_a_third_of_the_replies_are_cut_short():
    rng = np.random.default_rng(0)
    true_s = rng.exponential(1, 9000)
    cut_s = rng.exponential(2, 9000)
    replies = waits(true_s[true_s < cut_s], cut_s[true_s >= cut_s])
    assert percentile(replies, "latency_s", 95) == pytest.approx(-np.log(0.05), rel=0.05)


@pytest.mark.parametrize(("percent", "needed"), [(50, 5), (95, 59), (99, 299)])
def test_a_percentile_with_too_few_samples_is_empty(percent, needed):
    assert percentile(waits([1] * needed), "latency_s", percent) == 1
    assert percentile(waits([1] * (needed - 1)), "latency_s", percent) is None


@pytest.mark.parametrize("unended", [{"open_": [500] * 10}, {"failed": 10}])
def test_a_percentile_that_the_curve_does_not_reach_is_empty(unended):
    replies = waits(range(1, 91), **unended)
    assert percentile(replies, "latency_s", 50) == 50
    assert percentile(replies, "latency_s", 95) is None


def test_a_slow_policy_does_not_get_the_better_percentiles(one_phone):
    changes = {"users": 12, "duration": "6s", "warmup": "1s", "workload.reply_tokens": "2..40", "models.size_ratio": 32}
    fast = sim.run(one_phone, changes | {"policy": "server-only"}).summary
    slow = sim.run(one_phone, changes | {"policy": "device-only"}).summary
    # A reply of 21 tokens takes that many steps of 40 ms, and the device's are 8 times as long.
    assert fast["latency_p50_s"] == pytest.approx(21 * 0.04, rel=0.3)
    assert slow["latency_samples"] < 10 < fast["latency_samples"]
    assert (slow["latency_p95_s"], slow["latency_p99_s"]) == (None, None)


def test_a_policy_that_ends_no_reply_from_the_warmup_has_no_percentiles(one_phone):
    result = sim.run(one_phone, {"duration": "1s", "warmup": "2s", "users": 6, "policy": "server-only"})
    summary = result.summary
    assert (summary["ttft_p50_s"], summary["ttft_samples"], summary["unsampled_devices"]) == (None, 0, 6)
    assert column(result.replies, "asked_s") + column(result.replies, "waited_s") == pytest.approx(3)


def test_each_devices_arrivals_are_poisson(one_phone):
    changes = {"policy": "server-only", "users": 4, "workload.arrivals": "poisson", "workload.rate": "1000/s"}
    replies = sim.run(one_phone, BRIEF | changes).replies
    gaps_s = np.diff([reply["asked_s"] for reply in replies if reply["device"] == 2])
    # Dealing requests in turn would halve the deviation.
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.004, 0.004), rel=0.15)


@pytest.fixture
def traced(one_phone):
    trace = one_phone.parent / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,2\n0.5,5,3\n")
    return BRIEF | {"workload": {"arrivals": "trace", "trace": trace}, "duration": "1.9s"}


def test_a_trace_that_runs_out_says_so(one_phone, traced, caplog):
    assert sim.run(one_phone, traced).summary["trace_ended_s"] == 0.5
    assert "runs out at 0.5 s of 2.9 s" in caplog.text


def test_a_trace_can_loop(one_phone, traced, caplog):
    result = sim.run(one_phone, traced | {"workload.loop": True})
    assert column(result.replies, "asked_s").tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert column(result.replies, "tokens").tolist() == [2, 3] * 3
    assert (result.summary["trace_ended_s"], caplog.text) == (None, "")


def test_a_trace_of_one_moment_cannot_loop(one_phone, traced):
    traced["workload"]["trace"].write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,2\n")
    with pytest.raises(UsageError, match="cannot loop"):
        sim.run(one_phone, traced | {"workload.loop": True})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"server.context": 1000}, "cuts some replies short"),
        ({"workload.rate": "3/s"}, "workload.rate has no effect"),
        ({"workload.arrivals": "poisson", "workload.think": "1s"}, "workload.think has no effect"),
        ({"models.kind": "recording"}, "are cut to the recording's"),
        ({"models.kind": "recording", "devices.one.prompt_tokens": 9}, "brings its own prompts"),
    ],
)
def test_a_length_or_rate_that_is_not_used_as_given_is_named(one_phone, changes, message, caplog):
    prepare(load_scenario(one_phone, changes))
    assert message in caplog.text


def test_a_lockstep_round_has_its_closed_form(one_phone):
    result = sim.run(one_phone, LOCKSTEP)
    assert mean_parts_ms(result) == pytest.approx([40, 10, 0, 40, 10], abs=0.01)
    assert {row["drafted"] for row in result.rounds[1:]} == {4}
    measured = [row for row in result.rounds if row["measured"]]
    assert column(measured, "tokens").sum() == result.devices[0]["tokens"]
    assert result.summary["accepted_length"] == pytest.approx(column(measured, "accepted").mean())


def test_in_stream_mode_the_step_hides_everything_else(one_phone):
    result = sim.run(one_phone, BRIEF)
    assert result.summary["accepted_length"] > 1
    assert mean_parts_ms(result) == pytest.approx([0, 0, 0, 40, 0], abs=0.01)


def test_the_first_round_holds_the_prefill(one_phone):
    first = sim.run(one_phone, BRIEF | {"workload.prompt_tokens": 3 * 64}).rounds[0]
    assert [first[part] for part in PARTS] == pytest.approx([0, 0.01, 0, 3 * 0.04, 0.01], abs=1e-5)


def test_wisvs_exchange_adds_a_round_trip(one_phone):
    rounds = sim.run(one_phone, LOCKSTEP | {"rule": "wisv"}).rounds[1:]
    assert {tuple(round(row[part], 4) for part in PARTS) for row in rounds} == {
        (0.04, 0.01, 0, 0.04, 0.01),
        (0.04, 0.02, 0, 0.04, 0.02),
    }


def test_a_servers_own_passes_count_as_drafting(one_phone):
    changes = {"devices.one.drafts": False, "server.draft_profile": one_phone.parent / "device.toml"}
    rounds = sim.run(one_phone, BRIEF | changes).rounds[1:]
    assert column(rounds, "verify_s") == pytest.approx(0.04, abs=1e-5)
    assert column(rounds, "wait_s") == pytest.approx(0, abs=1e-5)
    assert (column(rounds, "draft_s") >= 0.01 * column(rounds, "accepted") - 1e-5).all()
    assert column(rounds, "accepted").any()


@pytest.mark.parametrize("policy", ["joint", "multi-spin", "device-only"])
def test_a_rounds_parts_add_up_to_the_time_since_the_last_commit(policy):
    changes = {"policy": policy, "users": 3, "workload.reply_tokens": "5..20", "models.size_ratio": 2}
    result = sim.run("crowd", BRIEF | changes | {"workload.rate": "6/s"})
    last_s = {(reply["device"], reply["reply"]): reply["asked_s"] for reply in result.replies}
    assert len({(row["device"], row["reply"]) for row in result.rounds}) > 3
    for row in result.rounds:
        key = row["device"], row["reply"]
        assert min(row[part] for part in PARTS) >= 0
        assert sum(row[part] for part in PARTS) == pytest.approx(row["time_s"] - last_s[key], abs=1e-9)
        last_s[key] = row["time_s"]


def test_the_means_do_not_depend_on_how_many_rounds_are_kept(one_phone, monkeypatch, caplog):
    without = sim.run(one_phone, LOCKSTEP | {"rounds": False})
    monkeypatch.setattr(logs, "MAX_ROUNDS", 5)
    capped = sim.run(one_phone, LOCKSTEP)
    assert (len(without.rounds), len(capped.rounds)) == (0, 5)
    assert capped.summary["rounds_left_out"] > 10
    assert capped.summary | {"rounds_left_out": 0} == without.summary
    assert "limit of 5 rows" in caplog.text


def test_a_policys_columns_and_power_reach_every_table(one_phone):
    columns = "{'tiny': np.float32(2.0**-40) * (1 + int(device.device)), 'late': 7 if device.tokens > 9 else None}"
    policy = write_policy(one_phone.parent, columns, power="0.001 if device.device == '0' else None")
    cell = {"devices.one.link": "cell", "devices.one.snr": "20dB", "devices.one.transmit_power": "20dBm"}
    result = sim.run(one_phone, BRIEF | cell | {"policy": policy, "users": 2})
    assert column(result.devices, "policy_tiny") * 2**40 == pytest.approx([1, 2])
    assert result.summary["policy_tiny"] * 2**40 == pytest.approx(1.5)
    assert column(result.devices, "transmit_power_w") == pytest.approx([0.001, 0.1])
    assert result.summary["snr_db"] == pytest.approx(20)
    for table in (result.timeline, result.rounds):
        assert (table[0]["policy_late"], table[-1]["policy_late"]) == (None, 7)


def test_columns_past_the_limit_are_left_out_and_the_run_is_kept(one_phone, caplog):
    policy = write_policy(one_phone.parent, "{f'call{len(self.seen)}': 1}")
    result = sim.run(one_phone, {"policy": policy, "duration": "6s", "warmup": "0s"})
    assert sum(name.startswith("policy_") for name in result.summary) == 32
    assert caplog.text.count("over 32 columns") == 1


@pytest.mark.parametrize(
    "extra",
    [
        "",
        "mode = np.str_('lockstep')",
        "delays_s: np.ndarray = field(default_factory=lambda: np.ones(3))",
        "limit_w: float = np.inf",
        "table: dict = field(default_factory=lambda: {'a': np.int8(1)})",
    ],
)
def test_no_numpy_value_in_a_policy_loses_the_run(one_phone, extra):
    changes = {"policy": write_policy(one_phone.parent, extra=extra), "policy.seen": [], "duration": "1s"}
    result = sim.run(one_phone, changes | {"warmup": "1s", "workload.reply_tokens": 60})
    assert json.loads(json.dumps(vars(result)))["scenario"]["policies"]["mine"]["seen"] == []
    assert result.goodput_tokens_per_s > 0
