"""The built-in policies on the built-in scenarios, and where the differences between them come from."""

from statistics import fmean

from scipy.stats import spearmanr

from benchmarks.results.studies import Runs, Table, Workspace, keeps_budgets, marked, mean, ratio, values
from edgespec.sim.studies.sweeps import COMPARISON

SEEDS = 3
BREAKDOWN_SEEDS = 5
SCENARIOS = ("mixed-cell", "multi-spin", "gelato", "commute", "crowd", "office-gpu")
MULTI_SPIN = {"policy": "multi-spin", "mode": "lockstep"}
NO_BARRIER = {"policy.barrier": "0s"}
TOKENS_ONLY = {"rule": "coupled"}
JOINT_LOCKSTEP = {"policy": "joint", "mode": "lockstep"}
CASES = {(f"`{case['policy']}`", case["mode"]): case for case in COMPARISON}
CASES["`multi-spin`, no barrier", "lockstep"] = MULTI_SPIN | NO_BARRIER

GELATO_SENDERS_ONLY = {"policy": "gelato", "mode": "lockstep", "policy.senders_only": True}
# Each row has its label, its case, the numbers of the rows to compare it with, and what that shows. Of several rows,
# the best one that keeps the power budgets counts.
BREAKDOWN = [
    ("`multi-spin`", MULTI_SPIN, (), ""),
    ("with `barrier=0s`", MULTI_SPIN | NO_BARRIER, (1,), "the barrier"),
    ("with `rule=coupled`", MULTI_SPIN | TOKENS_ONLY, (1,), "the payload"),
    ("with both", MULTI_SPIN | NO_BARRIER | TOKENS_ONLY, (2,), "the payload, with no barrier"),
    ("`gelato` with `senders_only`", GELATO_SENDERS_ONLY, (), ""),
    ("with `rule=coupled`", GELATO_SENDERS_ONLY | TOKENS_ONLY, (5,), "the payload"),
    ("`joint` in lockstep", JOINT_LOCKSTEP, (1, 2, 5), "**the allocation**"),
    ("with `rule=coupled`", JOINT_LOCKSTEP | TOKENS_ONLY, (3, 4, 6), "**the allocation**, with small uploads"),
    ("`joint` in stream mode", {"policy": "joint", "mode": "stream"}, (8,), "the protocol"),
]


def compare(workspace: Workspace) -> dict[str, Table]:
    runs = {scenario: workspace.run(scenario, CASES, SEEDS) for scenario in SCENARIOS}
    first, *others = CASES
    rows = [[*first, *(marked(f"{mean(each[first], digits=0)} tokens/s", each[first]) for each in runs.values())]]
    for name in others:
        rows.append([*name, *(marked(ratio(each[name], each[first]), each[name]) for each in runs.values())])
    return {
        "policies": (["policy", "mode", *(f"`{scenario}`" for scenario in SCENARIOS)], rows),
        **_multi_spins_findings(runs["multi-spin"]),
        "gelato-gains": _gelatos_gains(workspace),
    }


def break_down(workspace: Workspace) -> dict[str, Table]:
    scenarios = ("mixed-cell", "multi-spin")
    cases = {number: case for number, (_, case, _, _) in enumerate(BREAKDOWN, 1)}
    runs = [workspace.run(scenario, cases, BREAKDOWN_SEEDS) for scenario in scenarios]
    rows = []
    for number, (label, _, against, cause) in enumerate(BREAKDOWN, 1):
        row = [number, label, cause]
        for each in runs:
            comparison = ""
            if against:
                best = max(against, key=lambda other: (keeps_budgets(each[other]), fmean(values(each[other]))))
                comparison = f"{ratio(each[number], each[best])} of row {best}"
            row += [marked(mean(each[number]), each[number]), comparison]
        rows.append(row)
    header = ["row", "case", "what it shows"]
    for scenario in scenarios:
        header += [f"`{scenario}`, tokens/s", "ratio"]
    return {"breakdown": (header, rows)}


def _multi_spins_findings(runs: dict[tuple[str, str], Runs]) -> dict[str, Table]:
    def correlation(policy: str, column: str) -> str:
        by_seed = [
            spearmanr(*zip(*((device["uplink_share"], device[column]) for device in run.devices), strict=True))
            for run in runs[policy, "lockstep"]
        ]
        return f"{fmean(each.statistic for each in by_seed):+.2f}"

    shares = [
        [policy, *(correlation(policy, column) for column in ("snr_db", "pass_s", "acceptance"))]
        for policy in ("`multi-spin-uniform`", "`multi-spin`")
    ]
    baselines = {
        "A draft length of 3, with equal shares": "`fixed`",
        "The best fixed length, with equal shares": "`best-fixed`",
        "One length for all devices, with the best shares": "`multi-spin-uniform`",
    }
    gains = [
        [label, ratio(runs["`multi-spin`", "lockstep"], runs[policy, "lockstep"])]
        for label, policy in baselines.items()
    ]
    return {
        "multi-spin-shares": (["policy", "with the SNR", "with the time to draft a token", "with acceptance"], shares),
        "multi-spin-gains": (["Multi-SPIN against", "goodput"], gains),
    }


def _gelatos_gains(workspace: Workspace) -> Table:
    lockstep = {"mode": "lockstep"}
    cases = {
        "gelato": lockstep | {"policy": "gelato"},
        "A draft length of 8": lockstep | {"policy": "fixed", "policy.length": 8},
        "A draft length of 3": lockstep | {"policy": "fixed"},
        "The best fixed length within the budget": lockstep | {"policy": "best-fixed"},
    }
    runs = workspace.run("gelato", cases, SEEDS)
    gelato = runs.pop("gelato")
    columns = ("goodput_tokens_per_s", "energy_j_per_token", "mean_power_w")
    rows = [[marked(label, each), *(ratio(gelato, each, column) for column in columns)] for label, each in runs.items()]
    return ["GELATO against", "goodput", "energy per token", "power"], rows
