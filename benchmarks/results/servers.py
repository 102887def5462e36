"""Several servers: handovers, failures, and running short replies first."""

from pathlib import Path

from benchmarks.results.studies import Runs, Table, Workspace, interval, mean, ratio, values
from edgespec.core.errors import UsageError
from edgespec.sim.traces import read_arrivals

SEEDS = 5
# A 99th percentile differs much between seeds.
PERCENTILE_SEEDS = 10
TRACE_SEEDS = 3
TRACE_WARMUP_S = 40
TRACE_DURATION_S = 230
BY_LENGTH = "predicted-length"
ORDERINGS = {
    "first come, first served": {"servers.association": "least-loaded", "servers.order": "arrival"},
    "ordered by predicted length": {"servers.association": "least-loaded", "servers.order": BY_LENGTH},
    "placed by it": {"servers.association": BY_LENGTH, "servers.order": "arrival"},
    "both": {"servers.association": BY_LENGTH, "servers.order": BY_LENGTH},
}
# The key that each scenario varies, and its values.
MOVES = {
    "handover": ("servers.handover", ("stay", "move")),
    "failover": ("failures.crash.kind", ("reset", "silent")),
}


def move_replies(workspace: Workspace) -> dict[str, Table]:
    rows = []
    for scenario, (key, choices) in MOVES.items():
        runs = workspace.run(scenario, {choice: {key: choice} for choice in choices}, SEEDS)
        for choice, each in runs.items():
            longest_gap_s = max(reply["longest_gap_s"] or 0 for run in each for reply in run.replies)
            moved = sum(reply["moves"] > 0 for run in each for reply in run.replies)
            against_first = "" if choice == choices[0] else ratio(each, runs[choices[0]])
            figures = [mean(each), against_first, f"{longest_gap_s:.2f}", moved]
            rows.append([f"`{scenario}`", f"`{choice}`", *figures, sum(values(each, "failed_replies"))])
    header = ["scenario", "case", "tokens/s", "ratio", "longest gap (s)", "replies that moved", "replies that failed"]
    return {"moves": (header, rows)}


def run_short_first(workspace: Workspace) -> dict[str, Table]:
    return {"short-first": _latency_table(workspace.run("short-first", ORDERINGS, PERCENTILE_SEEDS))}


def check_arrivals(arrivals: Path) -> None:
    covered_s = read_arrivals(arrivals)[-1].at_s
    needed_s = TRACE_WARMUP_S + TRACE_DURATION_S
    if covered_s < needed_s:
        raise UsageError(f"{arrivals} covers {covered_s:.0f} s; give a trace that covers {needed_s} s or more")


def replay_arrivals(workspace: Workspace, arrivals: Path) -> dict[str, Table]:
    changes = {
        "warmup": f"{TRACE_WARMUP_S}s",
        "duration": f"{TRACE_DURATION_S}s",
        "workload": {"arrivals": "trace", "trace": arrivals},
        "devices": {"users": {"count": 300, "drafts": False, "link": "rtt=20ms"}},
        "servers.count": 2,
        "server.cache_tokens": 32768,
    }
    return {"short-first-trace": _latency_table(workspace.run("short-first", ORDERINGS, TRACE_SEEDS, changes))}


def _latency_table(runs: dict[str, Runs]) -> Table:
    first_come = next(iter(runs.values()))
    rows = []
    for name, each in runs.items():
        short_p99 = "short_latency_p99_s"
        pairs = zip(values(each, short_p99), values(first_come, short_p99), strict=True)
        better = f"{sum(own < first for own, first in pairs)} of {len(each)}"
        rows.append(
            [
                name,
                mean(each, "short_latency_samples", 0),
                mean(each, "short_latency_p50_s", 2),
                interval(values(each, short_p99), 2),
                "" if each is first_come else ratio(each, first_come, short_p99),
                "" if each is first_come else better,
                mean(each, "long_latency_p95_s"),
                mean(each, digits=0),
            ]
        )
    short_columns = ["short ones in a run", "p50 (s)", "p99 (s)", "p99, ratio", "seeds with a lower p99"]
    return ["replies are", *short_columns, "long ones' p95 (s)", "tokens/s"], rows
