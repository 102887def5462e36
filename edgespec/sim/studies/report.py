"""A study as one HTML page, which needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import tomli_w

from edgespec.sim.results import Row
from edgespec.sim.studies.plots import Draw, figure, label, render
from edgespec.sim.studies.study import Run, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INCHES = (4.8, 3.0)
_MAX_TIMELINES = 12
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { display: block; overflow-x: auto; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #ddd }
td { white-space: nowrap }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% } pre { overflow-x: auto }
"""
_DEVICE_COLUMNS = "device group acceptance pass_s snr_db draft_length uplink_share tokens_per_s power_w budget_w"


def report(study: Study) -> str:
    first, devices = study.runs[0], study.table("devices")
    seeds = len({run.seed for run in study.runs})
    basis = f"{seeds} seeds. Intervals are 95%, and ratios are paired by seed" if seeds > 1 else "one seed"
    figures = {}
    if study.keys:
        metrics = {"goodput_tokens_per_s": "Goodput", "fairness": "Fairness (Jain's index)"}
        metrics |= {"latency_p95_s": "Reply latency, 95th percentile", "energy_j_per_token": "Energy"}
        figures = {title: figure(study, "metric", name) for name, title in metrics.items()}
    if any(run.result.replies for run in study.runs):
        figures["Time to first token"] = figure(study, "cdf", "ttft_s")
        figures["Reply latency"] = figure(study, "cdf", "latency_s")
    figures["Goodput by device"] = figure(study, "devices", "tokens_per_s", "device")
    if any(device["budget_w"] for device in devices):
        figures["Power against budget"] = (
            figure(study, "metric", "worst_power_over_budget")
            if study.keys
            else figure(study, "devices", "power_w", "budget_w")
        )
        figures["Energy queues"] = figure(study, "trace", "backlog_j")
    else:
        figures["Power by device"] = figure(study, "devices", "power_w", "device")
    if any(device["uplink_share"] for device in devices):
        figures["Shares by channel"] = figure(study, "devices", "uplink_share", "snr_db")
        if devices[0]["acceptance"] is not None:
            figures["Shares by acceptance"] = figure(study, "devices", "uplink_share", "acceptance")
    shown = [run for run in study.runs if run.seed == first.seed][:_MAX_TIMELINES]
    timelines = {_title(run): partial(_timeline, run.result.timeline) for run in shown}
    percentiles = [name for name in first.result.summary if name.startswith(("ttft_p", "latency_p"))]
    latencies = [[*study.keys, "seed", *map(label, percentiles)]]
    latencies += [[cell(row[name]) for name in (*study.keys, "seed", *percentiles)] for row in study.table("runs")]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(study.name)}</title><style>{_CSS}</style>
<h1>{escape(study.name)}</h1>
<p>{escape(first.result.scenario["description"])}</p>
<p>All figures are simulated, on {basis}.</p>
{_table(study.overview())}
<h2>Results</h2>{_figures(figures)}
<h2>Each device over time</h2>{_figures(timelines)}
<h2>Details</h2>
<details{" open" * (len(study.runs) == 1)}><summary>Latency percentiles</summary>{_table(latencies)}</details>
<details><summary>Devices: {escape(_title(first))}</summary>{_table(device_table(first.result.devices))}</details>
<details><summary>Scenario: {escape(_title(first))}</summary>
<pre>{escape(tomli_w.dumps(first.result.scenario))}</pre></details>
</html>
"""


def device_table(devices: list[Row]) -> list[list[str]]:
    names = [name for name in _DEVICE_COLUMNS.split() if any(device[name] is not None for device in devices)]
    return [list(map(label, names)), *([cell(device[name]) for name in names] for device in devices)]


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def _title(run: Run) -> str:
    return ", ".join([*(f"{key} {value}" for key, value in run.case.items()), f"seed {run.seed}"])


def _timeline(rows: list[Row], axes: "Axes") -> None:
    count = 1 + max(row["device"] for row in rows)
    speeds = np.reshape([row["tokens_per_s"] for row in rows], (-1, count)).T
    times = [0, *(row["time_s"] for row in rows[::count])]
    axes.grid(False)
    mesh = axes.pcolormesh(times, np.arange(count + 1) - 0.5, speeds, vmin=0, rasterized=True)
    axes.figure.colorbar(mesh, label="tokens/s")
    axes.set_yticks(range(0, count, 1 + count // 13))
    axes.set(xlabel="time (s)", ylabel="device")


def _figures(figures: Mapping[str, Draw]) -> str:
    images = {escape(title): base64.b64encode(render(draw, "svg", _INCHES)).decode() for title, draw in figures.items()}
    parts = (
        f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="data:image/svg+xml;base64,{data}"></figure>'
        for title, data in images.items()
    )
    return f"<section>{''.join(parts)}</section>"


def _table(lines: Sequence[Sequence[str]]) -> str:
    rows = ("".join(f"<{'td' if index else 'th'}>{escape(text)}" for text in line) for index, line in enumerate(lines))
    return f"<table>{''.join(f'<tr>{row}' for row in rows)}</table>"
