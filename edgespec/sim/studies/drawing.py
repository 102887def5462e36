"""Draws each kind of figure. Only a trace shows the warm-up, which it shades. The others leave it out, as tables do."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgespec.config.units import split_quantity
from edgespec.sim.latency import survival_curve
from edgespec.sim.results import Row
from edgespec.sim.studies.canvas import MAX_LEGEND_ENTRIES, plain_text
from edgespec.sim.studies.cases import Case
from edgespec.sim.studies.intervals import Estimate, estimate
from edgespec.sim.studies.overview import column_label
from edgespec.sim.studies.tables import Run, StudyTables, rows_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The columns of "replies" that are empty while a reply still waits.
CENSORED_COLUMNS = ("ttft_s", "latency_s")
# Okabe and Ito's colours, which colour-blind readers can tell apart. The three lists have lengths with no common
# factor, so neighbouring lines differ in all three, and no two lines of a legend share both dash and marker.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX*"
_GREY = "#BBBBBB"
# The distance between the markers of a dense line, as a share of the axes' diagonal.
_MARKER_SPACING = 0.12
# A trace may be jagged, so its markers are spaced in time, and not along the line.
_MARKERS_A_TRACE = 8
# More points than this are drawn as one image, which keeps a PDF or an SVG small.
_MAX_VECTOR_POINTS = 500


class SweptAxis(NamedTuple):
    """Where each case lies along a swept key. `names` has the ticks if the key's values are not numbers."""

    key: str
    label: str
    positions: dict[Case, float]
    names: list[str] | None


@dataclass(frozen=True)
class Chart:
    """What a figure shows. `rename` turns a case's label into the text for the legend."""

    study: StudyTables
    cases: list[Case]
    table: str
    y: str
    rename: Callable[[str], str]

    def measured_rows(self, run: Run) -> list[Row]:
        return [row for row in rows_of(run.result, self.table) if row.get("measured", True)]

    def pooled_rows(self, case: Case) -> list[Row]:
        """Returns the measured rows of all the case's seeds."""
        return [row for run in self.study.cases[case] for row in self.measured_rows(run)]

    def over_seeds(self, case: Case, column: str) -> Estimate:
        """Averages the column within each run, and then over the seeds. Only seeds are independent of each other."""
        columns = [_known(self.measured_rows(run), column) for run in self.study.cases[case]]
        return estimate(float(np.mean(values)) for values in columns if values)

    def missing_seeds(self, case: Case, *values: Estimate) -> str:
        known = min(value.n for value in values)
        seeds = len(self.study.cases[case])
        return f"{known} of {seeds} seeds" if known < seeds else ""


def swept_axis(study: StudyTables, cases: Sequence[Case], name: str) -> SweptAxis:
    """`name` is a swept key, whose axis has the unit that its values were written in, or the key's column in SI units.

    A case has no position if its policy lacks the key.
    """
    key = next((key for key, column in study.si_columns.items() if column == name), name)
    placed = [case for case in cases if key in case.written or case.values[key] is not None]
    texts = [case.written.get(key, str(case.values[key])) for case in placed]
    values = [case.value(key) for case in placed]
    if not values or not all(type(value) in (int, float) for value in values):
        texts = [case.protocol["mode"] for case in placed] if key == "mode" else texts
        names = list(dict.fromkeys(texts))
        return SweptAxis(key, column_label(key), dict(zip(placed, map(names.index, texts), strict=True)), names)

    label = column_label(study.si_columns.get(key, key))
    written = [split for text in texts if (split := split_quantity(text))]
    units = {unit for _, unit in written}
    if name in study.si_columns and len(written) == len(texts) and len(units) == 1 and units != {""}:
        label = column_label(key, units.pop())
        values = [number for number, _ in written]
    return SweptAxis(key, label, dict(zip(placed, values, strict=True)), None)


def draw_bars(chart: Chart, axes: "Axes") -> None:
    """Draws a bar for each case, with its interval. One that broke a power budget is grey and hatched."""
    labels = []
    for position, case in enumerate(chart.cases):
        value = chart.over_seeds(case, chart.y)
        within_budgets = all(run.result.summary["within_budgets"] for run in chart.study.cases[case])
        notes = [note for note in ("" if within_budgets else "over budget", chart.missing_seeds(case, value)) if note]
        labels.append(chart.rename(case.label()) + (f"\n({', '.join(notes)})" if notes else ""))
        fill: Any = {"color": _COLOURS[0]} if within_budgets else {"color": _GREY, "hatch": "///"}
        if value.mean is not None:
            axes.barh(position, value.mean, xerr=value.half_width, error_kw={"linewidth": 1}, **fill)
    axes.set_yticks(range(len(labels)), labels, fontsize=6.5)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(_label(chart.y))
    axes.locator_params(axis="x", nbins=4)
    axes.grid(False, axis="y")


def draw_against_key(chart: Chart, axis: SweptAxis, axes: "Axes") -> None:
    """Draws means over seeds against a swept key. If its values are not numbers, no line joins the points.

    A policy that lacks the key is a level line.
    """
    lowest = 0.0
    lines = list(_lines(chart, axis, axes))
    for index, (cases, style) in enumerate(lines):
        # The points at one name stand side by side, so that their intervals do not hide each other.
        shift = 0.5 * ((index + 0.5) / len(lines) - 0.5) if axis.names else 0
        points = [(case, value) for case in cases if (value := chart.over_seeds(case, chart.y)).mean is not None]
        lowest = min([lowest, *(value.mean or 0 for _, value in points)])
        if cases[0] in axis.positions:
            located = [(case, Estimate(value.n, axis.positions[case] + shift), value) for case, value in points]
            _draw_points(chart, located, style | {"linestyle": ""} if axis.names else style, axes)
            continue
        for case, value in points:
            level: Row = style | {"marker": ""}
            axes.axhline(value.mean or 0, **level)
            if value.half_width:
                axes.axhspan(*_floats(value.interval), color=style["color"], alpha=0.15, linewidth=0)
            if note := chart.missing_seeds(case, value):
                axes.text(0.02, value.mean or 0, note, transform=axes.get_yaxis_transform(), fontsize=5.5, va="bottom")

    axes.set(xlabel=plain_text(axis.label), ylabel=_label(chart.y))
    numbers = sorted(set(axis.positions.values()))
    if axis.names:
        axes.set_xticks(numbers, [plain_text(name) for name in axis.names], rotation=30, ha="right")
    elif _spans_ratio(numbers, 20) and "(dB" not in axis.label:
        use_log_scale(axes, "x")
    elif all(isinstance(number, int) for number in numbers):
        axes.locator_params(axis="x", integer=True)
    if lowest == 0:
        # Zero joins the data, where a fixed limit would outlast a change to a log scale.
        axes.update_datalim([(0, 0)], updatex=False)
        for line in axes.lines:
            line.sticky_edges.y.append(0)
        axes.autoscale_view()


def draw_against_column(chart: Chart, x: str, along: SweptAxis | None, axes: "Axes") -> None:
    """Draws a point for each case, with intervals on both axes. Lines join the points in the order of `along`."""
    for cases, style in _lines(chart, along, axes):
        points = [(case, chart.over_seeds(case, x), chart.over_seeds(case, chart.y)) for case in cases]
        points = [point for point in points if point[1].n and point[2].n]
        _draw_points(chart, points, style if len(points) > 1 else style | {"linestyle": ""}, axes)
        if along and len(points) > 1:
            for case, x_value, y_value in (points[0], points[-1]):
                text = f"{along.key.split('.')[-1]} {case.values[along.key]}"
                _annotate(plain_text(text), x_value, y_value, (3, -8), axes)
    axes.margins(0.1)
    axes.set(xlabel=_label(x), ylabel=_label(chart.y))


def draw_cdf(chart: Chart, axes: "Axes") -> None:
    """Pools the seeds. Waits are estimated as for the percentiles, so a curve with unfinished replies ends below 1."""
    every_value = []
    for (case,), style in _lines(chart, None, axes):
        rows = chart.pooled_rows(case)
        if chart.table == "replies" and chart.y in CENSORED_COLUMNS:
            values, shares = map(list, survival_curve(rows, chart.y))
            waits_s = [row["waited_s"] for row in rows if row[chart.y] is None]
        else:
            distinct, counts = np.unique(np.array(_known(rows, chart.y), dtype=float), return_counts=True)
            values = distinct.tolist()
            shares = (np.cumsum(counts) / max(1, counts.sum())).tolist()
            waits_s = []
        every_value += values
        # The curve rises from 0, and goes on for as long as any reply is known to have waited.
        xs = [min(values or waits_s), *values, max(values + waits_s)] if values or waits_s else []
        ys = [0, *shares, shares[-1] if shares else 0] if xs else []
        axes.plot(xs, ys, drawstyle="steps-post", markevery=_MARKER_SPACING, **style)
    if _spans_ratio(every_value, 100):
        use_log_scale(axes, "x")
    axes.set(xlabel=_label(chart.y), ylabel="cumulative share", ylim=(0, 1.02))


def draw_trace(chart: Chart, axes: "Axes") -> None:
    """Draws a line over time for each case, averaged over devices and seeds. In a single run, each device has one."""
    rows_by_case = {
        case: [row for run in chart.study.cases[case] for row in rows_of(run.result, chart.table)]
        for case in chart.cases
    }
    for rows, style in _split_single_case(chart, rows_by_case, "device", axes):
        values_by_time = defaultdict(list)
        for row in rows:
            if row.get(chart.y) is not None:
                values_by_time[row["time_s"]].append(row[chart.y])
        times_s = sorted(values_by_time)
        means = [sum(values_by_time[time_s]) / len(values_by_time[time_s]) for time_s in times_s]
        axes.plot(times_s, means, markevery=1 + len(times_s) // _MARKERS_A_TRACE, **style)
    if warmup_s := [row["time_s"] for rows in rows_by_case.values() for row in rows if not row["measured"]]:
        axes.axvspan(0, max(warmup_s), color=_GREY, alpha=0.3, linewidth=0)
    axes.set(xlabel="time (s)", ylabel=_label(chart.y))


def draw_scatter(chart: Chart, x: str | SweptAxis, axes: "Axes") -> None:
    """Draws a point for each measured row of each run."""
    rows_by_case = {case: chart.pooled_rows(case) for case in chart.cases}
    column = x.key if isinstance(x, SweptAxis) else x
    if isinstance(x, SweptAxis):
        for case, rows in rows_by_case.items():
            rows_by_case[case] = [row | {column: x.positions.get(case)} for row in rows]
        if x.names:
            axes.set_xticks(range(len(x.names)), [plain_text(name) for name in x.names], rotation=30, ha="right")
    is_dense = sum(map(len, rows_by_case.values())) > _MAX_VECTOR_POINTS
    dense_style = {"rasterized": True, "markersize": 2, "alpha": 0.6} if is_dense else {}
    swept = x if isinstance(x, SweptAxis) else None
    for rows, style in _split_single_case(chart, rows_by_case, "group", axes, swept):
        complete = [row for row in rows if row.get(column) is not None and row.get(chart.y) is not None]
        points: Row = style | dense_style | {"linestyle": ""}
        axes.plot(_known(complete, column), _known(complete, chart.y), **points)
    if (column, chart.y) == ("budget_w", "power_w"):
        # A device above this line broke its budget.
        axes.axline((0, 0), (1, 1), color="grey", linewidth=0.8)
    axes.set(xlabel=plain_text(swept.label) if swept else _label(column), ylabel=_label(chart.y))


def use_log_scale(axes: "Axes", which: str) -> None:
    """Makes the axis "x" or "y" logarithmic, with ticks such as 0.1 and 100 in place of powers of ten."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    # Matplotlib labels some minor ticks if the axis spans few decades. Those must be plain numbers too.
    default = axis.get_minor_formatter()

    def format_minor(value: float, _position: float) -> str:
        default.set_locs([])
        return f"{value:g}" if default(value) else ""

    axis.set_minor_formatter(format_minor)


def _lines(chart: Chart, along: SweptAxis | None, axes: "Axes") -> Iterator[tuple[list[Case], Row]]:
    """Groups the cases that differ only along the axis, in its order, and gives each group its style."""
    left_out = [along.key] if along else []
    groups = defaultdict(list)
    for case in chart.cases:
        settings = frozenset(item for item in case.written.items() if item[0] not in left_out)
        groups[case.label(left_out), settings, bool(along and case in along.positions)].append(case)
    styles = _styles(chart, [label for label, _, _ in groups], axes)
    for cases, style in zip(groups.values(), styles, strict=True):
        yield sorted(cases, key=lambda case: along.positions.get(case, 0) if along else 0), style


def _split_single_case(
    chart: Chart, rows_by_case: Mapping[Case, list[Row]], column: str, axes: "Axes", along: SweptAxis | None = None
) -> Iterator[tuple[list[Row], Row]]:
    """Yields the rows and the style of each line. If nothing was swept, each value of `column` has a line."""
    first_case, first_rows = next(iter(rows_by_case.items()))
    if chart.study.keys or not all(column in row for row in first_rows):
        for cases, style in _lines(chart, along, axes):
            yield [row for case in cases for row in rows_by_case[case]], style
        return
    groups = defaultdict(list)
    for row in first_rows:
        groups[f"{first_case.label()}, {column} {row[column]}"].append(row)
    yield from zip(groups.values(), _styles(chart, list(groups), axes), strict=True)


def _styles(chart: Chart, labels: Sequence[str], axes: "Axes") -> list[Row]:
    """Returns matplotlib's arguments for each line. If they are too many for a legend, a note gives their modes."""
    has_legend = len(labels) <= MAX_LEGEND_ENTRIES
    if not has_legend:
        modes = " and ".join(dict.fromkeys(case.protocol["mode"] for case in chart.cases))
        axes.set_title(f"{len(labels)} lines, {modes}", loc="right", fontsize=6.5)
    return [
        {
            "label": chart.rename(label) if has_legend else None,
            "color": _COLOURS[index % len(_COLOURS)],
            "linestyle": _DASHES[index % len(_DASHES)],
            "marker": _MARKERS[index % len(_MARKERS)],
        }
        for index, label in enumerate(labels)
    ]


def _draw_points(chart: Chart, points: Sequence[tuple[Case, Estimate, Estimate]], style: Row, axes: "Axes") -> None:
    """Draws a line through the means, and their intervals. A mean that lacks some seeds says so."""
    xs = _floats([x.mean for _, x, _ in points])
    ys = _floats([y.mean for _, _, y in points])
    axes.plot(xs, ys, **style)
    x_errors = _floats([x.half_width for _, x, _ in points])
    y_errors = _floats([y.half_width for _, _, y in points])
    for errors, name in ((x_errors, "xerr"), (y_errors, "yerr")):
        if not np.isnan(errors).all():
            bars: Any = {name: errors, "ecolor": style["color"]}
            axes.errorbar(xs, ys, fmt="none", elinewidth=0.7, capsize=2, capthick=0.7, **bars)
    for case, x, y in points:
        if note := chart.missing_seeds(case, x, y):
            _annotate(note, x, y, (3, 3), axes)


def _annotate(text: str, x: Estimate, y: Estimate, offset: tuple[int, int], axes: "Axes") -> None:
    axes.annotate(text, (x.mean or 0, y.mean or 0), offset, textcoords="offset points", fontsize=5.5)


def _floats(values: Sequence[float | None]) -> list[float]:
    """Matplotlib skips a NaN."""
    return [np.nan if value is None else value for value in values]


def _known(rows: Sequence[Row], column: str) -> list[float]:
    return [row[column] for row in rows if row.get(column) is not None]


def _label(column: str) -> str:
    return plain_text(column_label(column))


def _spans_ratio(values: Sequence[float], ratio: float) -> bool:
    """Whether the values are positive and the largest is over `ratio` times the smallest, which suits a log scale."""
    return bool(values) and min(values) > 0 and max(values) > ratio * min(values)
