"""Figures of a study, as wide as a paper's column."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edgespec.config.units import BY_SUFFIX, parse_quantity
from edgespec.core.errors import UsageError, needs_extra, suggest
from edgespec.sim.results import Row
from edgespec.sim.studies.study import Study, grouped, interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Kind = Literal["metric", "cdf", "trace", "devices"]
Draw = Callable[["Axes"], None]

COLUMN_INCHES = (3.5, 2.5)
_TABLES = {"metric": ("runs",), "cdf": ("replies", "devices"), "trace": ("timeline",), "devices": ("devices",)}
_DEFAULTS = {"metric": "goodput_tokens_per_s", "cdf": "latency_s", "trace": "backlog_j", "devices": "uplink_share"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MAX_LEGEND = 12
_STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    # Users' text stays text, and the same figure is the same bytes.
    "text.parse_math": False,
    "svg.hashsalt": "edgespec",
    "pdf.fonttype": 42,
}
_UNITS = {"_tokens_per_s": "tokens/s", "_j_per_token": "J/token", "_s": "s", "_w": "W", "_j": "J", "_db": "dB"}


def plot(study: Study, out: str | Path, kind: Kind = "metric", *, y: str | None = None, x: str | None = None) -> None:
    """Writes one figure, as PDF or SVG by the name of `out`."""
    form = Path(out).suffix.lower()[1:]
    if form not in ("pdf", "svg"):
        raise UsageError(f"cannot tell a figure's format from {out}; end the name with .pdf or .svg")
    Path(out).write_bytes(render(figure(study, kind, y, x), form))


def render(draw: Draw, form: str, inches: tuple[float, float] = COLUMN_INCHES) -> bytes:
    with needs_extra("sim"):
        import matplotlib
        from matplotlib.figure import Figure
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=inches, layout="constrained")
        axes = canvas.add_subplot()
        draw(axes)
        handles, labels = axes.get_legend_handles_labels()
        if 1 < len(labels) <= _MAX_LEGEND:
            columns = max(1, min(4, int(18 * inches[0] // (max(map(len, labels)) + 7))))
            canvas.legend(handles, labels, loc="outside upper center", ncols=columns, columnspacing=1)
            canvas.set_figheight(inches[1] + 0.13 * ((len(labels) - 1) // columns))
        data = io.BytesIO()
        canvas.savefig(data, format=form, metadata={"Date" if form == "svg" else "CreationDate": None, "Creator": None})
    return data.getvalue()


def figure(study: Study, kind: Kind, y: str | None = None, x: str | None = None) -> Draw:
    if kind not in _TABLES:
        raise UsageError(f"there is no kind of figure {kind!r}; {suggest(kind, _TABLES)}")
    y = y or _DEFAULTS[kind]
    columns = {name: rows for table in reversed(_TABLES[kind]) if (rows := study.table(table)) for name in rows[0]}
    numbers = [name for name, rows in columns.items() if name != "seed" and not isinstance(rows[0][name], str)]
    choices = {"metric": study.keys, "devices": numbers}.get(kind, [])
    if y not in numbers:
        raise UsageError(f"a {kind} figure has no {y!r} to show; {suggest(y, numbers)}")
    if x and x not in choices:
        raise UsageError(
            f"a {kind} figure cannot have {x!r} for x; {suggest(x, choices) if choices else 'leave x out'}"
        )
    rows = columns[y]
    if kind == "metric":
        # By default, the last key whose values are quantities.
        x = x or next((key for key in reversed(study.keys) if _quantities([run.case[key] for run in study.runs])), None)
        return partial(_metric, rows, study.keys, y, x)
    if kind == "devices":
        return partial(_devices, rows, study.keys, y, x or "snr_db")
    return partial(_cdf if kind == "cdf" else _trace, rows, study.keys, y)


def label(column: str) -> str:
    ending = next((ending for ending in _UNITS if f"_{column}".endswith(ending)), "")
    words = f"_{column}".removesuffix(ending).replace("_", " ").strip()
    return f"{words} ({_UNITS[ending]})" if words and ending else words or _UNITS[ending]


def _series(rows: list[Row], keys: Sequence[str], *needed: str) -> Iterator[tuple[dict[str, Any], str, list[Row]]]:
    """Each case's line, marker and rows with the `needed` values. A case looks the same in every figure."""
    for index, (case, part) in enumerate(grouped(rows, keys).items()):
        line = {"label": _name(keys, case), "color": _COLOURS[index % 7], "linestyle": ("-", "--", ":")[index // 7 % 3]}
        if known := [row for row in part if all(row[name] is not None for name in needed)]:
            yield line, "os^Dv"[index % 5], known


def _name(keys: Sequence[str], case: Sequence[object]) -> str:
    pairs = zip(keys, map(str, case), strict=True)
    return ", ".join(
        Path(value).name
        if key in ("policy", "mode")
        else f"{key.split('.')[-1]} {Path(value).name if len(value) > 20 else value}"
        for key, value in pairs
    )


def _quantities(texts: Sequence[str]) -> list[float] | None:
    for units in ({"": 1.0, "%": 0.01}, *BY_SUFFIX.values()):
        with suppress(UsageError):
            unit = next(iter(units))
            return [parse_quantity("", text, units, f"-1e30{unit}", f"1e30{unit}") for text in texts]
    return None


def _metric(rows: list[Row], keys: Sequence[str], y: str, x: str | None, axes: "Axes") -> None:
    """Means over seeds, with 95% intervals: lines against `x`, or else a bar for each case."""
    if not x:
        cases = list(_series(rows, keys, y))
        means, halves = np.reshape([interval([row[y] for row in part]) for *_, part in cases], (-1, 2)).T
        within = [all(row["within_budgets"] for row in part) for *_, part in cases]
        colours = [_COLOURS[0] if each else "#BBBBBB" for each in within]
        axes.barh(range(len(cases)), means, xerr=halves, color=colours, error_kw={"linewidth": 1})
        names = [line["label"] + " (over budget)" * (not each) for (line, *_), each in zip(cases, within, strict=True)]
        axes.set_yticks(range(len(cases)), names, fontsize=7)
        axes.set_xlabel(label(y))
        axes.invert_yaxis()
        axes.grid(False, axis="y")
        return
    texts = list(dict.fromkeys(row[x] for row in rows))
    values = _quantities(texts)
    places = dict(zip(texts, values or range(len(texts)), strict=True))
    for style, marker, part in _series(rows, [key for key in keys if key != x], y):
        points = sorted(
            (places[text], *interval([row[y] for row in each])) for (text,), each in grouped(part, [x]).items()
        )
        at, means, halves = zip(*points, strict=True)
        style["linestyle"] *= bool(values)
        axes.errorbar(at, means, halves, marker=marker, capsize=2, **style)
    if values and min(values) > 0 and max(values) > 20 * min(values):
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(list(places.values()), texts, rotation=0 if values else 30, ha="center" if values else "right")
    axes.set(xlabel=x, ylabel=label(y))
    axes.set_ylim(bottom=0)


def _cdf(rows: list[Row], keys: Sequence[str], y: str, axes: "Axes") -> None:
    for style, _, part in _series(rows, keys, y):
        axes.ecdf([row[y] for row in part], **style)
    values = [row[y] for row in rows if row[y] is not None]
    if values and min(values) > 0 and max(values) > 100 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=label(y), ylabel="cumulative share")


def _trace(rows: list[Row], keys: Sequence[str], y: str, axes: "Axes") -> None:
    """A line for each case, averaged over devices and seeds. With no cases, a line for each device."""
    for style, _, part in _series(rows, keys or ["device"], y):
        times = grouped(part, ["time_s"])
        axes.plot([time for (time,) in times], [np.mean([row[y] for row in each]) for each in times.values()], **style)
    axes.set(xlabel="time (s)", ylabel=label(y))


def _devices(rows: list[Row], keys: Sequence[str], y: str, x: str, axes: "Axes") -> None:
    """A point for each device of each run."""
    for style, marker, part in _series(rows, keys or ["group"], x, y):
        axes.scatter(
            [row[x] for row in part], [row[y] for row in part], 12, style["color"], marker=marker, label=style["label"]
        )
    if (x, y) == ("budget_w", "power_w"):
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel=label(x), ylabel=label(y))
