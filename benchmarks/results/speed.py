"""Measures how long the Multi-SPIN solver and the simulator take, with 20 devices and with 200."""

import time
from statistics import median

from benchmarks.results.studies import Table, Workspace
from edgespec import sim
from edgespec.schedulers.multi_spin import MultiSpin
from tests.schedulers.cells import random_cell

FEW_DEVICES = 20
MANY_DEVICES = 200
PLANS = 40
SCENARIOS = ("multi-spin", "mixed-cell", "commute", "office-gpu")
WARMUP_S = 10
DURATION_S = 60
COLUMNS = ("scenario", "20 devices, against real time", "time per token at 20", "at 200", "ratio")


def time_plan(seed: int, devices: int) -> float:
    policy = MultiSpin()
    cell = random_cell(seed, devices)
    began_at = time.perf_counter()
    policy.plan(None, cell)
    return time.perf_counter() - began_at


def time_scenario(scenario: str, devices: int) -> tuple[float, int]:
    """Returns the seconds that the run took, and the tokens that it simulated."""
    began_at = time.perf_counter()
    result = sim.run(scenario, {"users": devices, "duration": f"{DURATION_S}s", "warmup": f"{WARMUP_S}s"})
    return time.perf_counter() - began_at, sum(row["tokens"] for row in result.timeline)


def scenario_row(scenario: str) -> list[str]:
    few_s, few_tokens = time_scenario(scenario, FEW_DEVICES)
    many_s, many_tokens = time_scenario(scenario, MANY_DEVICES)
    few_us = 1e6 * few_s / few_tokens
    many_us = 1e6 * many_s / many_tokens
    speed = (WARMUP_S + DURATION_S) / few_s
    return [f"`{scenario}`", f"{speed:.1f}x", f"{few_us:.0f} µs", f"{many_us:.0f} µs", f"{many_us / few_us:.2f}"]


def solver_row(devices: int) -> list[object]:
    time_plan(0, devices)  # A warm-up.
    times_ms = [1e3 * time_plan(seed, devices) for seed in range(1, PLANS + 1)]
    return [devices, f"{median(times_ms):.1f} ms", f"{max(times_ms):.1f} ms"]


def time_simulator(_: Workspace) -> dict[str, Table]:
    return {
        "speed": (COLUMNS, [scenario_row(scenario) for scenario in SCENARIOS]),
        "solver": (("devices", "median", "longest"), [solver_row(count) for count in (FEW_DEVICES, MANY_DEVICES)]),
    }
