"""The table that sums up the runs of `edgespec bench`."""

import numpy as np

from edgespec.bench.runs import ALL_CORES, BEST, PLAIN_CLIENT, TUNING, Results, row_name, tuning_prefix
from edgespec.bench.tables import markdown_header, markdown_row

_EDGESPEC = "edgespec"


def table(results: Results) -> str:
    """Returns the results as a Markdown table, with notes on how to read it."""
    rows = [row for row in results.rows if not row.startswith(TUNING) and results.speeds(row)]
    servers = dict.fromkeys(row.split(", ")[0] for row in rows)
    peers = [server for server in servers if server != _EDGESPEC]
    columns = ["", "tokens/s (quartiles)", *(f"against {peer}" for peer in peers), "against no drafter"]
    columns += ["drafted", "uplink per token", "drafter per token", "server memory", "against a plain client (lowest)"]
    lines = [markdown_header(columns)]
    lines += [markdown_row(_row_values(results, row, peers)) for row in rows]

    replies = max(len(results.rows[row]) for row in rows) if rows else 0
    lines.append(f"\nMeasured on {results.setup['cpu']}: medians of {replies} replies a row.")
    if results.versions - {results.setup.get("version")}:
        versions = " and ".join(sorted(results.versions))
        lines.append(
            f"The runs are from edgespec {versions}. To measure only this version, give a new file with --out."
        )
    if peers:
        lines.append("Each ratio is against the peer's faster row with the same cores, or a URL's one row.")
    for peer_row in (row_name(peer, all_cores=all_cores) for all_cores in (True, False) for peer in peers):
        prefix = tuning_prefix(peer_row)
        if tuning_rows := [row for row in results.rows if row.startswith(prefix)]:
            setting = max(tuning_rows, key=results.mean_speed).removeprefix(prefix)
            lines.append(f"{peer_row}: the {BEST}, found on other prompts, is {setting}")
    return "\n".join(lines)


def _row_values(results: Results, row: str, peers: list[str]) -> list[str]:
    runs = results.rows[row].values()
    tokens = sum(run.tokens for run in runs)
    all_cores = ALL_CORES in row.split(", ")
    daemon = row_name(_EDGESPEC, all_cores=all_cores)
    no_drafter = f"{daemon}, no drafter"
    to_plain_client = _ratios(results, row, f"{daemon}, {PLAIN_CLIENT}")

    def per_token(total: float, template: str) -> str:
        return template.format(total / tokens) if total and row != no_drafter else ""

    low, median, high = np.percentile(list(results.speeds(row).values()), [25, 50, 75])
    memory_bytes = max(run.memory_bytes for run in runs)
    return [
        row,
        f"{median:.1f} ({low:.1f} to {high:.1f})",
        *(_speedup(results, row, _faster_row(results, peer, all_cores=all_cores)) for peer in peers),
        _speedup(results, row, no_drafter),
        per_token(sum(run.accepted for run in runs), "{:.0%}"),
        per_token(sum(run.uplink_bytes for run in runs), "{:.0f} B"),
        per_token(sum(1e3 * run.drafter_busy_s for run in runs), "{:.1f} ms"),
        f"{memory_bytes / 1e9:.2f} GB" if memory_bytes else "",
        f"{np.median(to_plain_client):.2f}x ({min(to_plain_client):.2f})" if to_plain_client else "",
    ]


def _faster_row(results: Results, peer: str, *, all_cores: bool) -> str:
    """A peer that was given as a URL has one row, with whatever cores it was started on."""
    plain = row_name(peer, all_cores=all_cores)
    rows = [row for row in (plain, f"{plain}, {BEST}") if results.speeds(row)]
    return max(rows, key=results.mean_speed, default=peer)


def _speedup(results: Results, row: str, baseline: str) -> str:
    ratios = _ratios(results, row, baseline)
    return f"{np.median(ratios):.2f}x" if ratios else ""


def _ratios(results: Results, row: str, baseline: str) -> list[float]:
    """Returns the ratio of two rows' speeds in each case that both of them ran."""
    speeds = results.speeds(row)
    baseline_speeds = results.speeds(baseline)
    return [speeds[case] / baseline_speeds[case] for case in speeds.keys() & baseline_speeds.keys()]
