from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Sampling
from edgespec.sim.recording import make_scripts, read_recording, save_recording
from edgespec.sim.studies.sweeps import COMPARISON
from tests.conftest import SMALL

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared/data"
SHORT = {"duration": "8s", "warmup": "3s"}
SCENARIOS = ["multi-spin", "gelato", "mixed-cell", "commute", "crowd", "office-gpu"]


def column(rows, name):
    return np.array([row[name] for row in rows])


@pytest.fixture
def simple(tmp_path):
    """Steps of 40 ms, passes of 10 ms, a round trip of 20 ms, and one endless reply."""
    (tmp_path / "server.toml").write_text('[steps]\n1 = "40ms"\n64 = "40ms"')
    (tmp_path / "device.toml").write_text('drafting_power = "4W"\nidle_power = "1W"\n[steps]\n1 = "10ms"\n64 = "10ms"')
    (tmp_path / "simple.toml").write_text("""
        duration = "200s"
        server.profile = "server.toml"
        workload.reply_tokens = 16000
        devices.one = { profile = "device.toml", link = "rtt=20ms", acceptance = 0.8 }
    """)
    return tmp_path / "simple.toml"


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_lockstep_goodput_and_power_are_the_closed_forms(simple, rule):
    result = sim.run(simple, {"policy": "fixed", "policy.length": 4, "mode": "lockstep", "rule": rule})
    assert result.goodput_tokens_per_s == pytest.approx((1 - 0.8**5) / 0.2 / 0.1, rel=0.03)
    assert result.devices[0]["power_w"] == pytest.approx(1 + 0.13286 + 4 * 0.4, rel=0.02)


def test_the_baselines_that_need_no_link_run_at_their_own_pace(simple):
    assert sim.run(simple, SHORT | {"policy": "server-only"}).goodput_tokens_per_s == pytest.approx(25, rel=0.01)
    alone = sim.run(simple, SHORT | {"policy": "device-only", "models.size_ratio": 5})
    assert (alone.goodput_tokens_per_s, alone.devices[0]["uplink_bytes"]) == (pytest.approx(20, rel=0.01), 0)


def test_the_search_finds_the_best_fixed_length(simple):
    # (1 - 0.6^(L + 1)) / (60 + 10 L) peaks at 3, and is within 3% of that at 2 and 4.
    changes = {"policy": "best-fixed", "mode": "lockstep", "devices.one.acceptance": 0.6, "duration": "100s"}
    result = sim.run(simple, changes)
    assert result.scenario["policies"]["fixed"]["length"] in (2, 3, 4)
    assert result.goodput_tokens_per_s == pytest.approx((1 - 0.6**4) / 0.4 / 0.09, rel=0.05)


def test_upload_size_is_real_bytes_and_apart_from_the_policy(simple):
    def per_drafted_token(top_k):
        changes = SHORT | {"policy": "fixed", "policy.length": 4, "mode": "lockstep", "upload_top_k": top_k}
        return sim.run(simple, changes).devices[0]["uplink_bytes"] / (8 / 0.1 * 4)

    assert per_drafted_token(1024) - per_drafted_token(24) == pytest.approx(4 * 1000, rel=0.03)


def test_every_policy_meets_the_same_devices_channels_and_requests():
    joint, spin = (sim.run("crowd", SHORT | {"policy": policy, "users": 12}) for policy in ("joint", "multi-spin"))
    assert joint.goodput_tokens_per_s != spin.goodput_tokens_per_s
    for table, name in [("devices", "acceptance"), ("timeline", "snr_db"), ("replies", "asked_s")]:
        assert column(getattr(joint, table), name).tolist() == column(getattr(spin, table), name).tolist()


def test_poisson_arrivals_come_at_their_rate():
    changes = {
        "policy": "server-only",
        "workload.rate": "20/s",
        "workload.reply_tokens": 1,
        "workload.prompt_tokens": 1,
    }
    gaps_s = np.diff(column(sim.run("crowd", changes | {"users": 4}).replies, "asked_s"))
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.05, 0.05), rel=0.1)


def test_a_reply_survives_an_outage_longer_than_the_servers_patience():
    changes = {"cell.outage_rate": "3/min", "cell.outage": "70s", "duration": "4min", "warmup": "0s"}
    replies = sim.run("gelato", changes).replies
    assert any(reply["latency_s"] and reply["longest_gap_s"] > 70 and reply["tokens"] >= 400 for reply in replies)


def test_the_papers_findings_on_bandwidth_hold_in_a_running_cell():
    changes = {"duration": "20s", "warmup": "20s", "devices.*.slowdown": 1}
    uniform = sim.run("multi-spin", changes | {"policy": "multi-spin-uniform"}).devices
    assert spearmanr(column(uniform, "uplink_share"), column(uniform, "snr_db")).statistic < -0.9
    each = sim.run("multi-spin", changes | {"devices.*.distance": "300m"}).devices
    assert spearmanr(column(each, "uplink_share"), column(each, "acceptance")).statistic > 0.7


def test_gelato_keeps_its_budget_and_trades_backlog_for_throughput():
    changes = {"duration": "100s", "warmup": "40s", "upload_top_k": 32}
    low, middle, high = (sim.run("gelato", changes | {"policy.v": v}).summary for v in (0.003, 0.5, 5))
    assert low["worst_power_over_budget"] < 1.02
    assert [middle["worst_power_over_budget"], high["worst_power_over_budget"]] == pytest.approx([1, 1], abs=0.02)
    assert low["mean_backlog_j"] < middle["mean_backlog_j"] < high["mean_backlog_j"]
    assert low["goodput_tokens_per_s"] < high["goodput_tokens_per_s"]


def test_a_drafter_that_was_rested_gets_another_chance():
    result = sim.run("gelato", {"duration": "100s", "devices.phone.power_budget": "2.5W"})
    assert result.summary["worst_power_over_budget"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_joint_keeps_each_budget(mode):
    result = sim.run("mixed-cell", {"duration": "30s", "mode": mode, "users": 6, "devices.*.power_budget": "2.3W..3W"})
    assert 0.9 < result.summary["worst_power_over_budget"] < 1.02


def test_a_higher_floor_saves_the_devices_work():
    base = {"duration": "10s", "users": 3, "devices.*.power_budget": "none", "devices.*.slowdown": 1}
    eager, thrifty = (sim.run("mixed-cell", base | {"policy.floor": floor}).devices[0] for floor in (0.02, 0.05))
    assert thrifty["accepted"] > 0
    assert thrifty["busy_s"] / thrifty["tokens"] < 0.9 * eager["busy_s"] / eager["tokens"]


def test_an_impossible_budget_is_reported(caplog):
    result = sim.run("gelato", SHORT | {"devices.phone.power_budget": "1W"})
    assert (result.devices[0]["infeasible"], result.devices[0]["accepted"]) == (True, 0)
    assert "devices.phone.power_budget is infeasible" in caplog.text


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_weights_and_fairness_move_tokens_between_devices(mode):
    base = {"duration": "15s", "warmup": "5s", "mode": mode, "devices.*.power_budget": "none", "workload.think": "0s"}
    base |= {"devices.*.slowdown": 1, "devices.flagship.acceptance": 0.9, "devices.older.acceptance": 0.5}
    plain, heavy, fair = (
        sim.run("mixed-cell", base | each) for each in ({}, {"devices.older.weight": 5}, {"policy.fairness": 2})
    )
    older = [sum(device["tokens"] for device in each.devices if device["group"] == "older") for each in (plain, heavy)]
    assert older[1] > 1.05 * older[0]
    assert fair.summary["fairness"] > plain.summary["fairness"]


def assert_joint_leads(scenario, changes, seeds, cases):
    means = {}
    study = sim.sweep(scenario, cases, changes, seeds=seeds, jobs=2)
    for run in study.runs:
        means.setdefault(tuple(run.case.values()), []).append(run.result)
    goodputs = {case: np.mean([each.goodput_tokens_per_s for each in runs]) for case, runs in means.items()}
    within = {case for case, runs in means.items() if all(each.summary["within_budgets"] for each in runs)}
    assert ("joint", "stream") in within
    assert goodputs["joint", "stream"] >= 0.99 * max(goodputs[case] for case in within)
    return goodputs


def test_joint_leads_on_the_mixed_cell():
    cases = [case for case in COMPARISON if case["policy"] in ("joint", "server-only", "multi-spin", "gelato")]
    # A budget holds for the mean power, which takes some 20 s after the warm-up to settle.
    goodputs = assert_joint_leads("mixed-cell", {"duration": "30s"}, 1, cases)
    assert goodputs["joint", "stream"] > 1.25 * goodputs["multi-spin", "lockstep"]


@pytest.mark.long
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_joint_leads_on_every_built_in_scenario(scenario):
    assert_joint_leads(scenario, {}, 3, COMPARISON)


@pytest.mark.skipif(not DATA.exists(), reason="the public data is not beside the checkout")
@pytest.mark.parametrize(
    "changes",
    [
        {"devices.*.trace": DATA / "links/mahimahi/ATT-LTE-driving-2016.up", "devices.*.link": "rtt=40ms"},
        {"devices.*.trace": DATA / "links/5g/driving_B_2020.02.27_20.35.57.csv"},
        {"cell.bler_table": DATA / "phy/PUSCH_table1.json", "cell.parameters": DATA / "phy/UMa_LoS.json"},
        {"workload.arrivals": "trace", "workload.trace": DATA / "arrivals/AzureLLMInferenceTrace_conv_5000.csv"},
    ],
    ids=["mahimahi", "5g", "phy", "arrivals"],
)
def test_the_public_data_drives_a_run(changes):
    base = SHORT | {"users": 3}
    changed, plain = sim.run("commute", base | changes), sim.run("commute", base)
    assert changed.goodput_tokens_per_s > 0
    assert changed.devices != plain.devices


def test_a_recording_predicts_the_real_models_that_it_came_from(simple, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Write a long essay about rivers."}')
    drafter = SMALL.replace("Q8", "Q4")
    scripts = list(make_scripts(SMALL, drafter, ["Write a long essay about rivers."], Sampling(), 60, 1))
    save_recording(tmp_path / "r.npz", scripts, "")
    base = {"duration": "2s", "warmup": "0s", "workload.reply_tokens": 60, "workload.think": "1s"}
    real = {
        "kind": "real",
        "target": SMALL,
        "drafter": drafter,
        "temperature": 0,
        "prompts": tmp_path / "prompts.jsonl",
    }
    for mode in ("stream", "lockstep"):
        replies = [
            sim.run(
                simple,
                base | {"mode": mode, "duration": "5s"} | {f"models.{key}": value for key, value in models.items()},
            ).replies[0]
            for models in (real, {"kind": "recording", "recording": tmp_path / "r.npz"})
        ]
        assert replies[0]["accepted"] > 20
        assert replies[1]["latency_s"] == pytest.approx(replies[0]["latency_s"], rel=0.1)


@pytest.mark.parametrize(
    "changes", [{"models.lookup": True}, {"mode": "lockstep"}, {"mode": "lockstep", "rule": "block"}]
)
def test_the_built_in_recording_runs(simple, changes):
    result = sim.run(simple, changes | {"duration": "20s", "models.kind": "recording"})
    assert 0.4 < result.summary["accepted_share"] < 0.8


@pytest.mark.parametrize("length", [0, 3000, -20])
def test_a_damaged_recording_is_refused(tmp_path, length):
    (tmp_path / "r.npz").write_bytes((ROOT / "sim/smollm2.npz").read_bytes()[:length])
    with pytest.raises(UsageError, match="damaged"):
        read_recording(tmp_path / "r.npz")
