"""What policies achieve where power budgets bind: `joint`'s radio control, and GELATO's trade-off."""

from statistics import fmean

from benchmarks.results.studies import GOODPUT, Table, Workspace, interval, keeps_budgets, marked, mean, ratio, values

SEEDS = 5
SWEEP_SEEDS = 3
GELATO = {"policy": "gelato"}
NO_DRAFTS = {"policy": "fixed", "policy.length": 0, "policy.barrier": "1s"}
MULTI_SPIN = {"policy": "multi-spin"}
SENDERS_ONLY = GELATO | {"policy.senders_only": True}
BASELINES = {
    "`gelato` with `senders_only`": SENDERS_ONLY,
    "the same, with every phone at 20 dBm": SENDERS_ONLY | {"devices.*.transmit_power": "20dBm"},
    "`gelato`": GELATO,
    "`gelato`, with every phone at 20 dBm": GELATO | {"devices.*.transmit_power": "20dBm"},
    "`best-fixed`": {"policy": "best-fixed"},
    "`fixed` with no drafts, and a barrier": NO_DRAFTS,
    "`multi-spin`": MULTI_SPIN,
    "`multi-spin`, no barrier": MULTI_SPIN | {"policy.barrier": "0s"},
    "`multi-spin`, no barrier, at most 1 token": MULTI_SPIN | {"policy.barrier": "0s", "policy.max_length": 1},
}
JOINT = {"policy": "joint"}
VARIANTS = {
    "always at full power": JOINT | {"policy.power_control": False},
    "with a channel error of 0.5": JOINT | {"cell.csi_error": 0.5},
    "with a channel state that is 2 s old": JOINT | {"cell.csi_delay": "2s"},
    "with that old state, at full power": JOINT | {"cell.csi_delay": "2s", "policy.power_control": False},
    "with twice the band": JOINT | {"cell.bandwidth": "2MHz"},
    "with no budget": JOINT | {"devices.*.power_budget": "none"},
}
SNRS = ("-5dB", "5dB", "15dB", "25dB")
VS = (0.002, 0.004, 0.008, 0.016, 0.032, 0.1, 0.3, 1)


def control_radio(workspace: Workspace) -> dict[str, Table]:
    runs = workspace.run("cell-edge", {"joint": JOINT} | BASELINES | VARIANTS, SEEDS)
    joint = runs["joint"]
    best = max((name for name in BASELINES if keeps_budgets(runs[name])), key=lambda name: fmean(values(runs[name])))

    def figures(name: str) -> list[str]:
        worst_power = max(values(runs[name], "worst_power_over_budget"))
        return [marked(mean(runs[name]), runs[name]), f"{worst_power:.3f}"]

    baselines = [["`joint`", *figures("joint"), ""]]
    for name in BASELINES:
        gain = ratio(joint, runs[name], digits=3)
        baselines.append([name, *figures(name), f"**{gain}**" if name == best else gain])
    variants = [[name, marked(mean(runs[name]), runs[name]), ratio(runs[name], joint, digits=3)] for name in VARIANTS]
    return {
        "cell-edge": (["policy", "tokens/s", "highest power over budget", "`joint` against it"], baselines),
        "cell-edge-variants": (["`joint`", "tokens/s", "against `joint` as it is"], variants),
        "cell-edge-snr": _sweep_snr(workspace),
    }


def _sweep_snr(workspace: Workspace) -> Table:
    policies = {"joint": JOINT, "gelato": GELATO, "senders": SENDERS_ONLY, "fixed": NO_DRAFTS}
    cases = {(name, snr): case | {"devices.*.snr": snr} for name, case in policies.items() for snr in SNRS}
    runs = workspace.run("cell-edge", cases, SWEEP_SEEDS)
    workspace.plot("cell-edge", "snr.svg", x="devices.*.snr", xlabel="mean SNR (dB)", ylim=(0, None))
    labels = {"senders": "`gelato` with `senders_only`", "gelato": "`gelato`", "fixed": "no drafts, and a barrier"}
    rows = [
        [
            label,
            *(marked(ratio(runs["joint", snr], runs[name, snr]), runs["joint", snr] + runs[name, snr]) for snr in SNRS),
        ]
        for name, label in labels.items()
    ]
    return ["`joint` against", *(snr.replace("dB", " dB") for snr in SNRS)], rows


def trade_off(workspace: Workspace) -> dict[str, Table]:
    (unlimited,) = workspace.run("gelato-budget", {"": {"devices.*.power_budget": "none"}}, SEEDS).values()
    runs = workspace.run("gelato-budget", {v: {"policy.v": v} for v in VS}, SEEDS)
    axis = {"x": "policy.v", "xlabel": "V (J² per token)", "xscale": "log"}
    workspace.plot("gelato-budget", "v-goodput.svg", y=GOODPUT, **axis)
    workspace.plot("gelato-budget", "v-backlog.svg", y="mean_backlog_j", yscale="log", **axis)

    best_goodputs = values(runs[VS[-1]])
    rows = []
    for v, each in runs.items():
        gaps = (best - goodput for best, goodput in zip(best_goodputs, values(each), strict=True))
        power = mean(each, "worst_power_over_budget", 3)
        rows.append([v, mean(each, digits=2), interval(gaps, 2), mean(each, "mean_backlog_j", 2), power])
    rows.append(["no budget", mean(unlimited, digits=2), "", "", ""])
    return {"trade-off": (["`V`", "tokens/s", "short of the largest `V`", "backlog (J)", "power over budget"], rows)}
