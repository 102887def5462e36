"""Draws the figures of a study, at the width of one column of a paper."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from edgespec.config.units import BY_SUFFIX, parse_quantity
from edgespec.core.errors import UsageError, needs_extra, suggest
from edgespec.sim.results import Row
from edgespec.sim.studies.tables import StudyTables, confidence_interval, group_by, known_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Kind = Literal["metric", "cdf", "trace", "devices"]
# A figure is a function that draws on matplotlib's axes. `render` turns one into a file's bytes.
Draw = Callable[["Axes"], None]

COLUMN_INCHES = (3.5, 2.5)
# For each kind of figure, the tables in which to look for the column, and the column that it shows by default.
_TABLES = {"metric": ("runs",), "cdf": ("replies", "devices"), "trace": ("timeline",), "devices": ("devices",)}
_DEFAULT_Y = {"metric": "goodput_tokens_per_s", "cdf": "latency_s", "trace": "backlog_j", "devices": "uplink_share"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_OVER_BUDGET_COLOUR = "#BBBBBB"
_LINE_STYLES = ("-", "--", ":")
_MARKERS = "os^Dv"
_MAX_LEGEND_ENTRIES = 12
_LEGEND_ROW_INCHES = 0.13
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
    # A $ in a user's text must not start a formula.
    "text.parse_math": False,
    # A fixed salt makes the same figure give the same bytes.
    "svg.hashsalt": "edgespec",
    "pdf.fonttype": 42,
}
# The unit that each suffix of a column's name stands for. The first suffix that matches is taken.
_UNITS = {"_tokens_per_s": "tokens/s", "_j_per_token": "J/token", "_s": "s", "_w": "W", "_j": "J", "_db": "dB"}


class _Case(NamedTuple):
    """The rows of one case, and the style in which to draw them."""

    rows: list[Row]
    label: str
    colour: str
    line_style: str
    marker: str

    @property
    def line(self) -> dict[str, Any]:
        """The keyword arguments with which matplotlib draws this case's line."""
        return {"label": self.label, "color": self.colour, "linestyle": self.line_style}


def plot(
    study: StudyTables, out: str | Path, kind: Kind = "metric", *, y: str | None = None, x: str | None = None
) -> None:
    """Writes one figure of the column `y` to `out`, whose name ends in .pdf or .svg.

    `x` is a swept key for a "metric" figure, and a column for a "devices" figure. The other kinds take none.
    """
    file_format = Path(out).suffix.lower().removeprefix(".")
    if file_format not in ("pdf", "svg"):
        raise UsageError(f"cannot tell a figure's format from {out}; end the name with .pdf or .svg")
    Path(out).write_bytes(render(figure(study, kind, y, x), file_format))


def render(draw: Draw, file_format: str, inches: tuple[float, float] = COLUMN_INCHES) -> bytes:
    """Returns the figure as "pdf" or "svg". The file has no date in it, so that it is reproducible."""
    with needs_extra("sim"):
        import matplotlib
        from matplotlib.figure import Figure
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=inches, layout="constrained")
        axes = canvas.add_subplot()
        draw(axes)
        _add_legend(canvas, axes, inches)
        data = io.BytesIO()
        date_key = "Date" if file_format == "svg" else "CreationDate"
        canvas.savefig(data, format=file_format, metadata={date_key: None, "Creator": None})
    return data.getvalue()


def _add_legend(canvas: "Figure", axes: "Axes", inches: tuple[float, float]) -> None:
    """Puts a legend above the axes, in as many columns as fit, and makes the figure taller by its extra rows."""
    handles, labels = axes.get_legend_handles_labels()
    if not 1 < len(labels) <= _MAX_LEGEND_ENTRIES:
        return
    width_inches, height_inches = inches
    # About 18 characters fit in an inch, and an entry's sample line is as wide as 7.
    entry_characters = max(map(len, labels)) + 7
    columns = max(1, min(4, int(18 * width_inches // entry_characters)))
    extra_rows = (len(labels) - 1) // columns
    canvas.legend(handles, labels, loc="outside upper center", ncols=columns, columnspacing=1)
    canvas.set_figheight(height_inches + _LEGEND_ROW_INCHES * extra_rows)


def figure(study: StudyTables, kind: Kind, y: str | None = None, x: str | None = None) -> Draw:
    """Checks the arguments, which are those of `plot`, and returns the function that draws the figure."""
    if kind not in _TABLES:
        raise UsageError(f"there is no kind of figure {kind!r}; {suggest(kind, _TABLES)}")
    y = y or _DEFAULT_Y[kind]
    rows_by_column = _numeric_columns(study, kind)
    if y not in rows_by_column:
        raise UsageError(f"a {kind} figure has no {y!r} to show; {suggest(y, list(rows_by_column))}")
    x_choices = {"metric": study.keys, "devices": list(rows_by_column)}.get(kind, [])
    if x and x not in x_choices:
        advice = suggest(x, x_choices) if x_choices else "leave x out"
        raise UsageError(f"a {kind} figure cannot have {x!r} for x; {advice}")

    rows = rows_by_column[y]
    if kind == "cdf":
        return partial(_draw_cdf, rows, study.keys, y)
    if kind == "trace":
        return partial(_draw_trace, rows, study.keys, y)
    if kind == "devices":
        return partial(_draw_devices, rows, study.keys, y, x or "snr_db")
    if x := x or _last_numeric_key(study):
        return partial(_draw_metric_lines, rows, study.keys, y, x)
    return partial(_draw_metric_bars, rows, study.keys, y)


def column_label(column: str) -> str:
    """Turns a column's name into a label with its unit: "power_w" becomes "power (W)"."""
    # The underscore in front lets a name that is only a unit, such as "tokens_per_s", match its suffix.
    name = f"_{column}"
    for suffix, unit in _UNITS.items():
        if name.endswith(suffix):
            words = name.removesuffix(suffix).replace("_", " ").strip()
            return f"{words} ({unit})" if words else unit
    return name.replace("_", " ").strip()


def _numeric_columns(study: StudyTables, kind: Kind) -> dict[str, list[Row]]:
    """Maps each column that this kind of figure can show to the first of its tables that has the column."""
    rows_by_column = {}
    for table in reversed(_TABLES[kind]):
        if rows := study.table(table):
            for column, value in rows[0].items():
                if column != "seed" and not isinstance(value, str):
                    rows_by_column[column] = rows
    return rows_by_column


def _last_numeric_key(study: StudyTables) -> str | None:
    for key in reversed(study.keys):
        if _parse_quantities([run.case[key] for run in study.runs]):
            return key
    return None


def _parse_quantities(texts: Sequence[str]) -> list[float] | None:
    """Parses a swept key's values as numbers of one dimension, such as "20ms" and "1s". Returns None if they aren't."""
    for units in ({"": 1.0, "%": 0.01}, *BY_SUFFIX.values()):
        unit = next(iter(units))
        try:
            return [parse_quantity("", text, units, f"-1e30{unit}", f"1e30{unit}") for text in texts]
        except UsageError:
            continue
    return None


def _cases(rows: list[Row], keys: Sequence[str], *needed_columns: str) -> Iterator[_Case]:
    """Groups the rows by `keys`, and drops those that lack a needed value. A case has one style in every figure."""
    for index, (values, case_rows) in enumerate(group_by(rows, keys).items()):
        complete_rows = [row for row in case_rows if all(row[column] is not None for column in needed_columns)]
        if complete_rows:
            colour_cycles, colour = divmod(index, len(_COLOURS))
            yield _Case(
                complete_rows,
                label=", ".join(_setting_label(key, str(value)) for key, value in zip(keys, values, strict=True)),
                colour=_COLOURS[colour],
                line_style=_LINE_STYLES[colour_cycles % len(_LINE_STYLES)],
                marker=_MARKERS[index % len(_MARKERS)],
            )


def _setting_label(key: str, value: str) -> str:
    """Shortens a key and its value for a legend. A path is cut down to its file's name."""
    if key in ("policy", "mode"):
        return Path(value).name
    short_key = key.split(".")[-1]
    short_value = Path(value).name if len(value) > 20 else value
    return f"{short_key} {short_value}"


def _draw_metric_bars(rows: list[Row], keys: Sequence[str], y: str, axes: "Axes") -> None:
    """Draws a bar for each case: the mean over seeds, with its 95% interval. One that broke a power budget is grey."""
    means = []
    half_widths = []
    colours = []
    labels = []
    for case in _cases(rows, keys, y):
        mean, half_width = confidence_interval(known_values(case.rows, y))
        within_budgets = all(row["within_budgets"] for row in case.rows)
        means.append(mean)
        half_widths.append(half_width)
        colours.append(_COLOURS[0] if within_budgets else _OVER_BUDGET_COLOUR)
        labels.append(case.label if within_budgets else f"{case.label} (over budget)")
    positions = range(len(means))
    axes.barh(positions, np.array(means), xerr=np.array(half_widths), color=colours, error_kw={"linewidth": 1})
    axes.set_yticks(positions, labels, fontsize=7)
    axes.set_xlabel(column_label(y))
    axes.invert_yaxis()
    axes.grid(False, axis="y")


def _draw_metric_lines(rows: list[Row], keys: Sequence[str], y: str, x: str, axes: "Axes") -> None:
    """Draws means over seeds against the swept key `x`, with 95% intervals.

    If the key's values are not numbers, they are spaced evenly, and no line joins the points.
    """
    ticks = list(dict.fromkeys(row[x] for row in rows))
    numbers = _parse_quantities(ticks)
    position_by_tick = dict(zip(ticks, numbers or range(len(ticks)), strict=True))
    other_keys = [key for key in keys if key != x]
    for case in _cases(rows, other_keys, y):
        points = []
        for (tick,), seeds in group_by(case.rows, [x]).items():
            points.append((position_by_tick[tick], *confidence_interval(known_values(seeds, y))))
        positions, means, half_widths = zip(*sorted(points), strict=True)
        line = case.line if numbers else case.line | {"linestyle": ""}
        axes.errorbar(positions, means, half_widths, marker=case.marker, capsize=2, **line)
    if numbers and _spans_ratio(numbers, 20):
        axes.set_xscale("log")
        axes.minorticks_off()
    rotation = 0 if numbers else 30
    alignment = "center" if numbers else "right"
    axes.set_xticks(list(position_by_tick.values()), ticks, rotation=rotation, ha=alignment)
    axes.set(xlabel=x, ylabel=column_label(y))
    axes.set_ylim(bottom=0)


def _draw_cdf(rows: list[Row], keys: Sequence[str], y: str, axes: "Axes") -> None:
    for case in _cases(rows, keys, y):
        axes.ecdf(known_values(case.rows, y), **case.line)
    if _spans_ratio(known_values(rows, y), 100):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=column_label(y), ylabel="cumulative share")


def _draw_trace(rows: list[Row], keys: Sequence[str], y: str, axes: "Axes") -> None:
    """Draws a line over time for each case, averaged over devices and seeds. With no cases, each device has a line."""
    for case in _cases(rows, keys or ["device"], y):
        samples_by_time = group_by(case.rows, ["time_s"])
        times_s = [time_s for (time_s,) in samples_by_time]
        means = [np.mean(known_values(samples, y)) for samples in samples_by_time.values()]
        axes.plot(times_s, means, **case.line)
    axes.set(xlabel="time (s)", ylabel=column_label(y))


def _draw_devices(rows: list[Row], keys: Sequence[str], y: str, x: str, axes: "Axes") -> None:
    """Draws a point for each device of each run."""
    for case in _cases(rows, keys or ["group"], x, y):
        xs = known_values(case.rows, x)
        ys = known_values(case.rows, y)
        axes.scatter(xs, ys, s=12, c=case.colour, marker=case.marker, label=case.label)
    if (x, y) == ("budget_w", "power_w"):
        # A device above this line broke its budget.
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel=column_label(x), ylabel=column_label(y))


def _spans_ratio(values: Sequence[float], ratio: float) -> bool:
    """Whether the values are positive and the largest is over `ratio` times the smallest, which suits a log scale."""
    return bool(values) and min(values) > 0 and max(values) > ratio * min(values)
