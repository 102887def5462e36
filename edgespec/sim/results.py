"""What a run yields: tables of plain values. docs/reference/simulator.md defines each column."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

Row = dict[str, Any]

# What a phone counts.
COUNTS = ("tokens", "accepted", "relaxed", "busy_s", "uplink_bytes", "downlink_bytes")
# How far over its budget a device's mean power may be, and still count as within it.
BUDGET_TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    """`scenario` has every key, resolved. All figures are simulated."""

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
    """Only what happened after the warm-up counts."""
    readings = defaultdict(list)
    for row in timeline:
        if row["time_s"] > warmup_s:
            readings[row["device"]].append(row)
    for device in devices:
        rows = readings[device["device"]]
        for name in (*COUNTS, "energy_j"):
            device[name] = sum(row[name] for row in rows)
        device["tokens_per_s"], device["power_w"] = device["tokens"] / duration_s, device["energy_j"] / duration_s
        for name in ("backlog_j", "draft_length", "uplink_share", "snr_db"):
            device[name] = _mean(row[name] for row in rows)

    def total(name: str) -> float:
        return float(sum(device[name] for device in devices))

    tokens = total("tokens")
    loads = [
        device["power_w"] / device["budget_w"] for device in devices if device["budget_w"] and not device["infeasible"]
    ]
    summary: Row = {
        "goodput_tokens_per_s": tokens / duration_s,
        "slowest_tokens_per_s": min(device["tokens_per_s"] for device in devices),
        "fairness": tokens and tokens**2 / len(devices) / sum(device["tokens"] ** 2 for device in devices),
        "accepted_share": total("accepted") / tokens if tokens else None,
        "relaxed_share": total("relaxed") / tokens if tokens else None,
        "uplink_bytes_per_token": total("uplink_bytes") / tokens if tokens else None,
        "energy_j_per_token": total("energy_j") / tokens if tokens else None,
        "mean_power_w": total("power_w") / len(devices),
        "mean_backlog_j": total("backlog_j") / len(devices),
        "worst_power_over_budget": max(loads, default=None),
        "within_budgets": max(loads, default=0) <= 1 + BUDGET_TOLERANCE,
        "infeasible_devices": int(total("infeasible")),
    }
    for name in ("ttft", "latency"):
        times = [
            row[f"{name}_s"] for row in replies if row[f"{name}_s"] and row["asked_s"] + row[f"{name}_s"] > warmup_s
        ]
        summary |= {f"{name}_p{p}_s": float(np.percentile(times, p)) if times else None for p in (50, 95, 99)}
    summary["unfinished_replies"] = sum(row["latency_s"] is None for row in replies)
    return Result(
        scenario, _rounded(summary), *([_rounded(row) for row in rows] for rows in (devices, replies, timeline))
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _rounded(row: Row) -> Row:
    return {name: round(float(value), 6) if isinstance(value, float) else value for name, value in row.items()}
