"""The result of one run, as tables of plain values. docs/reference/columns.md defines each column."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgespec.config import schema
from edgespec.sim.latency import percentile, sample_count
from edgespec.sim.scenario import Scenario

Row = dict[str, Any]

# The attributes of a Phone that count up over a run.
PHONE_COUNTERS = ("tokens", "accepted", "relaxed", "busy_s", "uplink_bytes", "downlink_bytes")
# A device's mean power may exceed its budget by this fraction and still count as within it.
BUDGET_TOLERANCE = 0.02
# The columns of the timeline that are a state and not a count. A device's row has their means.
_GAUGES = ("backlog_j", "draft_length", "uplink_share", "snr_db", "transmit_power_w")


@dataclass(frozen=True)
class Result:
    """The simulated figures of one run. `scenario` holds every setting, with the defaults filled in."""

    scenario: Row
    summary: Row
    devices: list[Row]
    replies: list[Row]
    timeline: list[Row]
    rounds: list[Row] = field(default_factory=list)
    servers: list[Row] = field(default_factory=list)

    @property
    def goodput_tokens_per_s(self) -> float:
        return float(self.summary["goodput_tokens_per_s"])


def summarise(
    scenario: Scenario,
    *,
    devices: list[Row],
    replies: list[Row],
    timeline: list[Row],
    rounds: list[Row],
    servers: list[Row],
    figures: Row,
    policy_columns: Sequence[str],
) -> Result:
    """Adds each device's totals to its row, and computes the summary. Both leave out the warm-up.

    `figures` are the columns of the summary that these tables cannot give.
    """
    samples_by_device = defaultdict(list)
    for sample in timeline:
        if sample["time_s"] > scenario.warmup_s:
            samples_by_device[sample["device"]].append(sample)
    gauges = (*_GAUGES, *policy_columns)
    devices = [row | _device_totals(samples_by_device[row["device"]], scenario.duration_s, gauges) for row in devices]

    summary = _summarise_devices(devices, scenario.duration_s)
    summary |= _summarise_replies(replies, scenario.workload.short_tokens)
    summary |= figures
    for name in ("snr_db", *policy_columns):
        summary[name] = _mean_of_known(device[name] for device in devices)
    return Result(
        schema.write(scenario),
        summary=_rounded([summary])[0],
        devices=_rounded(devices),
        replies=_rounded(replies),
        timeline=_rounded(timeline),
        rounds=rounds,
        servers=_rounded(servers),
    )


def _device_totals(samples: list[Row], duration_s: float, gauges: Sequence[str]) -> Row:
    totals: Row = {name: sum(sample[name] for sample in samples) for name in (*PHONE_COUNTERS, "energy_j")}
    totals["tokens_per_s"] = totals["tokens"] / duration_s
    totals["power_w"] = totals["energy_j"] / duration_s
    for name in gauges:
        totals[name] = _mean_of_known(sample[name] for sample in samples)
    return totals


def _summarise_devices(devices: list[Row], duration_s: float) -> Row:
    def total(name: str) -> float:
        return float(sum(device[name] for device in devices))

    tokens = total("tokens")

    def per_token(name: str) -> float | None:
        return total(name) / tokens if tokens else None

    squared_tokens = sum(device["tokens"] ** 2 for device in devices)
    jains_index = tokens**2 / len(devices) / squared_tokens if tokens else 0.0
    budgeted = [device for device in devices if device["budget_w"] and not device["infeasible"]]
    power_over_budget = [device["power_w"] / device["budget_w"] for device in budgeted]
    return {
        "goodput_tokens_per_s": tokens / duration_s,
        "slowest_tokens_per_s": min(device["tokens_per_s"] for device in devices),
        "fairness": jains_index,
        "accepted_share": per_token("accepted"),
        "relaxed_share": per_token("relaxed"),
        "uplink_bytes_per_token": per_token("uplink_bytes"),
        "energy_j_per_token": per_token("energy_j"),
        "mean_power_w": total("power_w") / len(devices),
        "mean_backlog_j": total("backlog_j") / len(devices),
        "worst_power_over_budget": max(power_over_budget, default=None),
        "within_budgets": max(power_over_budget, default=0) <= 1 + BUDGET_TOLERANCE,
        "infeasible_devices": int(total("infeasible")),
    }


def _summarise_replies(replies: list[Row], short_tokens: int) -> Row:
    measured = [reply for reply in replies if reply["measured"]]
    unfinished = [reply for reply in replies if reply["latency_s"] is None]
    short = [reply for reply in measured if reply["asked_tokens"] <= short_tokens]
    long = [reply for reply in measured if reply["asked_tokens"] > short_tokens]
    # In a closed loop, a device that is stuck in a reply from the warm-up asks for no other.
    unsampled_devices = {reply["device"] for reply in unfinished} - {reply["device"] for reply in measured}
    return {
        **_percentiles("ttft", measured, "ttft_s"),
        **_percentiles("latency", measured, "latency_s"),
        "unfinished_replies": len(unfinished),
        "failed_replies": sum(reply["failed"] for reply in replies),
        "unsampled_devices": len(unsampled_devices),
        **_percentiles("short_latency", short, "latency_s"),
        **_percentiles("long_latency", long, "latency_s"),
    }


def _percentiles(name: str, replies: list[Row], metric: str) -> Row:
    columns: Row = {f"{name}_p{percent}_s": percentile(replies, metric, percent) for percent in (50, 95, 99)}
    return columns | {f"{name}_samples": sample_count(replies, metric)}


def _mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _rounded(rows: list[Row]) -> list[Row]:
    """Rounds floats to six decimals, in place. All rows have the same columns."""
    for name in list(rows[0]) if rows else ():
        # A policy's own figure, or its transmit power, may be far below a millionth.
        if name.startswith(("policy_", "transmit_power")):
            continue
        for row in rows:
            if isinstance(row[name], float):
                row[name] = round(float(row[name]), 6)
    return rows
