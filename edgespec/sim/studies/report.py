"""Renders a study as one self-contained HTML page, with its figures inline and no scripts."""

import base64
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import tomli_w

from edgespec.core.errors import UsageError
from edgespec.sim.results import Row
from edgespec.sim.studies.canvas import Draw
from edgespec.sim.studies.overview import (
    device_table,
    latency_table,
    overview_notes,
    overview_table,
    profile_table,
    row_table,
)
from edgespec.sim.studies.plots import figure, render
from edgespec.sim.studies.tables import StudyTables, columns_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Prepares a figure, or raises a UsageError that says why the study has no data for it.
_Request = Callable[[], Draw]

_FIGURE_INCHES = (4.8, 3.0)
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
# The figures that compare the cases of a sweep, by title.
_SWEEP_METRICS = {
    "Goodput": "goodput_tokens_per_s",
    "Fairness (Jain's index)": "fairness",
    "Reply latency, 95th percentile": "latency_p95_s",
    "Energy": "energy_j_per_token",
}


def render_report(study: StudyTables) -> str:
    first = study.runs[0]
    open_if_one_run = " open" if len(study.runs) == 1 else ""
    first_title = escape(f"{next(iter(study.cases)).label()}, seed {first.seed}")
    servers = ""
    if rows := first.result.servers:
        table = _html_table(row_table(rows, columns_of(rows)))
        servers = f"<details><summary>Servers: {first_title}</summary>{table}</details>"
    profiles = "<p>This study was saved without the sources of its profiles.</p>"
    if study.profiles:
        profiles = _html_table(profile_table(study))
    figures, refusals = _prepare(_result_figures(study))
    left_out = "".join(f"<p>{escape(refusal)}</p>" for refusal in refusals)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{escape(study.name)}</title><style>{_CSS}</style>
<h1>{escape(study.name)}</h1>
<p>{escape(first.result.scenario["description"])}</p>
<p>{escape(" ".join(overview_notes(study)))}</p>
{_html_table(overview_table(study))}
<h2>Profiles</h2>{profiles}
<h2>Results</h2>{_html_figures(figures)}{left_out}
<h2>Each device over time</h2>{_html_figures(_timeline_figures(study))}
<h2>Details</h2>
<details{open_if_one_run}><summary>Latency percentiles</summary>{_html_table(latency_table(study))}</details>
<details><summary>Devices: {first_title}</summary>{_html_table(device_table(first.result.devices))}</details>
{servers}
<details><summary>Scenario: {first_title}</summary>
<pre>{escape(tomli_w.dumps(first.result.scenario))}</pre></details>
</html>
"""


def _prepare(requests: Mapping[str, _Request]) -> tuple[dict[str, Draw], list[str]]:
    """Returns the figures that have data, by title, and a sentence for each of the others."""
    figures = {}
    refusals = []
    for title, request in requests.items():
        try:
            figures[title] = request()
        except UsageError as error:
            refusals.append(f'"{title}" is left out: {error}.')
    return figures, refusals


def _result_figures(study: StudyTables) -> dict[str, _Request]:
    """Chooses the figures that suit the study, and returns them by title."""
    devices = study.table("devices")
    figures: dict[str, _Request] = {}
    if study.keys:
        for title, column in _SWEEP_METRICS.items():
            figures[title] = partial(figure, study, "metric", column)
    if any(run.result.replies for run in study.runs):
        figures["Time to first token"] = partial(figure, study, "cdf", "ttft_s")
        figures["Reply latency"] = partial(figure, study, "cdf", "latency_s")
    if any(run.result.rounds for run in study.runs):
        figures["Accepted tokens in a round"] = partial(figure, study, "cdf", "accepted", table="rounds")
    figures["Goodput by device"] = partial(figure, study, "devices", "tokens_per_s", "device")

    if any(device["budget_w"] for device in devices):
        if study.keys:
            figures["Power against budget"] = partial(figure, study, "metric", "worst_power_over_budget")
        else:
            figures["Power against budget"] = partial(figure, study, "devices", "power_w", "budget_w")
        figures["Energy queues"] = partial(figure, study, "trace", "backlog_j")
    else:
        figures["Power by device"] = partial(figure, study, "devices", "power_w", "device")

    if any(device["uplink_share"] for device in devices):
        if any(device["snr_db"] is not None for device in devices):
            figures["Shares by channel"] = partial(figure, study, "devices", "uplink_share", "snr_db")
        if devices[0]["acceptance"] is not None:
            figures["Shares by acceptance"] = partial(figure, study, "devices", "uplink_share", "acceptance")
    return figures


def _timeline_figures(study: StudyTables) -> dict[str, Draw]:
    """Returns a heat map for each of the first cases, on the first seed."""
    figures: dict[str, Draw] = {}
    for case, runs in list(study.cases.items())[:_MAX_TIMELINES]:
        figures[f"{case.label()}, seed {runs[0].seed}"] = partial(_draw_heat_map, runs[0].result.timeline)
    return figures


def _draw_heat_map(timeline: list[Row], axes: "Axes") -> None:
    """Draws the speed of each device over time."""
    devices = 1 + max(row["device"] for row in timeline)
    speeds = np.reshape([row["tokens_per_s"] for row in timeline], (-1, devices)).T
    time_edges_s = [0, *(row["time_s"] for row in timeline[::devices])]
    device_edges = np.arange(devices + 1) - 0.5
    axes.grid(False)
    mesh = axes.pcolormesh(time_edges_s, device_edges, speeds, vmin=0, rasterized=True)
    axes.figure.colorbar(mesh, label="tokens/s")
    axes.set_yticks(range(0, devices, 1 + devices // 13))
    axes.set(xlabel="time (s)", ylabel="device")


def _html_figures(figures: Mapping[str, Draw]) -> str:
    html = ""
    for title, draw in figures.items():
        svg = base64.b64encode(render(draw, "svg", _FIGURE_INCHES)).decode()
        image = f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{svg}">'
        html += f"<figure><figcaption>{escape(title)}</figcaption>{image}</figure>"
    return f"<section>{html}</section>"


def _html_table(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the header."""
    html = ""
    for index, line in enumerate(lines):
        tag = "<th>" if index == 0 else "<td>"
        html += "<tr>" + "".join(tag + escape(text) for text in line)
    return f"<table>{html}</table>"
