"""The result of one run, as tables of plain values. docs/reference/simulator.md defines each column."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Row = dict[str, Any]

# The attributes of a Phone that count up over a run.
PHONE_COUNTERS = ("tokens", "accepted", "relaxed", "busy_s", "uplink_bytes", "downlink_bytes")
# A device's mean power may exceed its budget by this fraction and still count as within it.
BUDGET_TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    """The simulated figures of one run. `scenario` holds every setting, with the defaults filled in."""

    scenario: Row
    summary: Row
    devices: list[Row]
    replies: list[Row]
    timeline: list[Row]

    @property
    def goodput_tokens_per_s(self) -> float:
        return float(self.summary["goodput_tokens_per_s"])


def summarise(
    scenario: Row, warmup_s: float, duration_s: float, devices: list[Row], replies: list[Row], timeline: list[Row]
) -> Result:
    """Adds each device's totals to its row, and computes the summary. Both leave out the warm-up."""
    samples_by_device = defaultdict(list)
    for sample in timeline:
        if sample["time_s"] > warmup_s:
            samples_by_device[sample["device"]].append(sample)
    devices = [device | _device_totals(samples_by_device[device["device"]], duration_s) for device in devices]
    summary = _summarise_devices(devices, duration_s) | _summarise_replies(replies, warmup_s)
    return Result(
        scenario,
        summary=_rounded(summary),
        devices=[_rounded(row) for row in devices],
        replies=[_rounded(row) for row in replies],
        timeline=[_rounded(row) for row in timeline],
    )


def _device_totals(samples: list[Row], duration_s: float) -> Row:
    totals: Row = {name: sum(sample[name] for sample in samples) for name in (*PHONE_COUNTERS, "energy_j")}
    totals["tokens_per_s"] = totals["tokens"] / duration_s
    totals["power_w"] = totals["energy_j"] / duration_s
    for name in ("backlog_j", "draft_length", "uplink_share", "snr_db"):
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


def _summarise_replies(replies: list[Row], warmup_s: float) -> Row:
    """Returns the percentiles of the time to first token and of the latency, over waits that ended after warm-up."""
    summary: Row = {}
    for metric in ("ttft", "latency"):
        column = f"{metric}_s"
        waits_s = [reply[column] for reply in replies if reply[column] and reply["asked_s"] + reply[column] > warmup_s]
        for percent in (50, 95, 99):
            summary[f"{metric}_p{percent}_s"] = float(np.percentile(waits_s, percent)) if waits_s else None
    summary["unfinished_replies"] = sum(reply["latency_s"] is None for reply in replies)
    return summary


def _mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _rounded(row: Row) -> Row:
    return {name: round(float(value), 6) if isinstance(value, float) else value for name, value in row.items()}
