"""What the scheduling policies achieve in whole runs. docs/reference/results.md reports these findings."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.stats import spearmanr

from edgespec import sim
from edgespec.sim.studies.sweeps import COMPARISON
from tests.sim.runs import SCENARIOS, SHORT, column

JOINT = ("joint", "stream")
MULTI_SPIN = ("multi-spin", "lockstep")
SETTLED_CELL = {"duration": "20s", "warmup": "20s", "devices.*.slowdown": 1}


def rank_correlation(devices, first, second):
    return spearmanr(column(devices, first), column(devices, second)).statistic


@pytest.mark.long
def test_with_one_draft_length_multi_spin_gives_weak_channels_more_bandwidth():
    devices = sim.run("multi-spin", SETTLED_CELL | {"policy": "multi-spin-uniform"}).devices
    assert rank_correlation(devices, "uplink_share", "snr_db") < -0.9


@pytest.mark.long
def test_with_a_draft_length_each_multi_spin_gives_high_acceptance_more_bandwidth():
    devices = sim.run("multi-spin", SETTLED_CELL | {"devices.*.distance": "300m"}).devices
    assert rank_correlation(devices, "uplink_share", "acceptance") > 0.7


@pytest.mark.long
def test_gelato_keeps_its_budget_and_trades_backlog_for_throughput():
    changes = {"duration": "100s", "warmup": "40s", "upload_top_k": 32}
    low, middle, high = (sim.run("gelato", changes | {"policy.v": v}).summary for v in (0.003, 0.5, 5))
    assert low["worst_power_over_budget"] < 1.02
    assert middle["worst_power_over_budget"] == pytest.approx(1, abs=0.02)
    assert high["worst_power_over_budget"] == pytest.approx(1, abs=0.02)
    assert low["mean_backlog_j"] < middle["mean_backlog_j"] < high["mean_backlog_j"]
    assert low["goodput_tokens_per_s"] < high["goodput_tokens_per_s"]


@pytest.mark.long
def test_gelatos_loss_falls_and_its_backlog_grows_with_v():
    small, middle, large, largest = (sim.run("gelato-budget", {"policy.v": v}).summary for v in (0.003, 0.01, 0.1, 1))
    unlimited = sim.run("gelato-budget", {"devices.*.power_budget": "none"})
    best = largest["goodput_tokens_per_s"]
    assert best < 0.75 * unlimited.goodput_tokens_per_s
    assert best - small["goodput_tokens_per_s"] > 2 * (best - middle["goodput_tokens_per_s"]) > 0
    assert largest["mean_backlog_j"] == pytest.approx(10 * large["mean_backlog_j"], rel=0.15)
    assert largest["within_budgets"]


@pytest.mark.long
def test_joint_leads_gelato_by_a_tenth_where_energy_and_uplink_both_bind():
    joint, gelato = (sim.run("cell-edge", {"policy": policy}) for policy in ("joint", "gelato"))
    assert joint.summary["worst_power_over_budget"] == pytest.approx(1, abs=0.02)
    assert joint.goodput_tokens_per_s > 1.1 * gelato.goodput_tokens_per_s


@pytest.mark.long
def test_a_device_that_was_stopped_to_save_energy_drafts_again():
    # If it never drafted again, it would use less than its budget.
    result = sim.run("gelato", {"duration": "100s", "devices.phone.power_budget": "2.5W"})
    assert result.summary["worst_power_over_budget"] == pytest.approx(1, abs=0.02)


def test_an_infeasible_budget_stops_drafting_and_is_reported(caplog):
    (device,) = sim.run("gelato", SHORT | {"devices.phone.power_budget": "1W"}).devices
    assert device["infeasible"] is True
    assert device["accepted"] == 0
    assert "devices.phone.power_budget is infeasible" in caplog.text


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_joint_uses_the_power_budgets_and_keeps_them(mode):
    changes = {"duration": "30s", "mode": mode, "users": 6, "devices.*.power_budget": "2.3W..3W"}
    assert 0.9 < sim.run("mixed-cell", changes).summary["worst_power_over_budget"] < 1.02


def test_a_higher_probability_floor_saves_the_devices_work():
    changes = {"duration": "10s", "users": 3, "devices.*.power_budget": "none", "devices.*.slowdown": 1}
    eager = sim.run("mixed-cell", changes | {"policy.floor": 0.02}).devices[0]
    thrifty = sim.run("mixed-cell", changes | {"policy.floor": 0.05}).devices[0]
    assert thrifty["accepted"] > 0
    assert thrifty["busy_s"] / thrifty["tokens"] < 0.9 * eager["busy_s"] / eager["tokens"]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_weights_and_fairness_move_tokens_between_devices(mode):
    changes = {
        "duration": "15s",
        "warmup": "5s",
        "mode": mode,
        "workload.think": "0s",
        "devices.*.power_budget": "none",
        "devices.*.slowdown": 1,
        "devices.flagship.acceptance": 0.9,
        "devices.older.acceptance": 0.5,
    }

    def older_phones_tokens(result):
        return sum(device["tokens"] for device in result.devices if device["group"] == "older")

    plain = sim.run("mixed-cell", changes)
    weighted = sim.run("mixed-cell", changes | {"devices.older.weight": 5})
    assert older_phones_tokens(weighted) > 1.05 * older_phones_tokens(plain)

    fair = sim.run("mixed-cell", changes | {"policy.fairness": 2})
    assert fair.summary["fairness"] > plain.summary["fairness"]


def mean_goodputs(study):
    """Returns the mean over seeds, by policy and mode."""
    goodputs = defaultdict(list)
    for run in study.runs:
        goodputs[run.case["policy"], run.case["mode"]].append(run.result.goodput_tokens_per_s)
    return {case: np.mean(values) for case, values in goodputs.items()}


def assert_joint_leads(study):
    """Joint in stream mode keeps the power budgets, and no case that also keeps them is more than 1% faster."""
    over_budget = {
        (run.case["policy"], run.case["mode"]) for run in study.runs if not run.result.summary["within_budgets"]
    }
    assert JOINT not in over_budget
    goodputs = mean_goodputs(study)
    best = max(goodput for case, goodput in goodputs.items() if case not in over_budget)
    assert goodputs[JOINT] >= 0.99 * best


@pytest.mark.long
def test_joint_leads_on_the_mixed_cell():
    cases = [case for case in COMPARISON if case["policy"] in ("joint", "server-only", "multi-spin", "gelato")]
    study = sim.sweep("mixed-cell", cases, {"duration": "20s"}, seeds=1)
    assert_joint_leads(study)
    goodputs = mean_goodputs(study)
    assert goodputs[JOINT] > 1.4 * goodputs[MULTI_SPIN]


@pytest.mark.long
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_joint_leads_on_every_built_in_scenario(scenario):
    assert_joint_leads(sim.sweep(scenario, COMPARISON, seeds=3, jobs=2))
