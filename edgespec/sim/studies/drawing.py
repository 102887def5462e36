"""Draws each kind of figure. Only a trace shows the warm-up, which it shades. The others leave it out, as tables do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgespec.sim.latency import survival_curve
from edgespec.sim.results import Row
from edgespec.sim.studies.canvas import MAX_LEGEND_ENTRIES, plain_text
from edgespec.sim.studies.cases import Case
from edgespec.sim.studies.charts import CENSORED_COLUMNS, Chart, SweptAxis, known
from edgespec.sim.studies.intervals import Estimate
from edgespec.sim.studies.overview import baseline_labels, column_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart. The three lists have lengths with no common
# factor, so neighbouring lines differ in all three, and no two lines of a legend share both dash and marker.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX*"
_GREY = "#BBBBBB"
_OVER_BUDGET = "over budget"
_NO_SAMPLES = "no samples"
# A hollow marker is drawn over the line's own, and is larger so that it hides it.
_HOLLOW: Row = {"linestyle": "", "markerfacecolor": "white", "markersize": 5.5, "markeredgewidth": 0.9, "zorder": 2.5}
# The distance between the markers of a dense line, as a share of the axes' diagonal.
_MARKER_SPACING = 0.12
# A trace may be jagged, so its markers are spaced in time, and not along the line.
_MARKERS_A_TRACE = 8
# More points than this are drawn as one image, which keeps a PDF or an SVG small.
_MAX_VECTOR_POINTS = 500


def draw_bars(chart: Chart, axes: "Axes") -> None:
    """Draws a bar for each case, with its interval. One that broke a power budget is grey and hatched."""
    labels = []
    hatched = None
    for position, case in enumerate(chart.cases):
        value = chart.y_over_seeds(case)
        note = chart.missing_seeds(case, value) if value.n else _NO_SAMPLES
        labels.append(chart.rename(case.label()) + (f"\n({note})" if note else ""))
        if value.mean is None:
            continue
        fill: Any = {"color": _GREY, "hatch": "///"} if chart.is_over_budget(case) else {"color": _COLOURS[0]}
        bar = axes.barh(position, value.mean, xerr=value.half_width, error_kw={"linewidth": 1}, **fill)
        if chart.is_over_budget(case):
            hatched = bar
    if hatched:
        hatched.set_label(chart.rename(_OVER_BUDGET))
    if chart.ratio:
        axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=6.5)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(_metric_label(chart))
    axes.locator_params(axis="x", nbins=4)
    axes.grid(False, axis="y")


def draw_against_key(chart: Chart, axis: SweptAxis, axes: "Axes") -> None:
    """Draws means over seeds against a swept key. If its values are not numbers, no line joins the points.

    A case that has no place on the axis is a level line: a policy that lacks the key, or the value "none".
    """
    lowest = 0.0
    drawn = []
    lines = list(_lines(chart, axis, axes))
    for index, (cases, style) in enumerate(lines):
        # The points at one name stand side by side, so that their intervals do not hide each other.
        shift = 0.5 * ((index + 0.5) / len(lines) - 0.5) if axis.names else 0
        points = [(case, value) for case in cases if (value := chart.y_over_seeds(case)).n]
        lowest = min([lowest, *(value.mean or 0 for _, value in points)])
        if points and cases[0] not in axis.positions:
            _draw_level(chart, *points[0], style, axes)
            continue
        located = [(case, Estimate(value.n, axis.positions[case] + shift), value) for case, value in points]
        _draw_points(chart, located, style | {"linestyle": ""} if axis.names else style, axes)
        drawn += [case for case, _ in points]
    _explain_hollow_markers(chart, drawn, axes)

    axes.set(xlabel=plain_text(axis.label), ylabel=_metric_label(chart))
    numbers = sorted(set(axis.positions.values()))
    if axis.names:
        axes.set_xticks(numbers, [plain_text(name) for name in axis.names], rotation=30, ha="right")
    elif _spans_ratio(numbers, 20) and "(dB" not in axis.label:
        use_log_scale(axes, "x")
    elif all(isinstance(number, int) for number in numbers):
        axes.locator_params(axis="x", integer=True)
    if chart.ratio:
        axes.axhline(1, color="grey", linewidth=0.8, zorder=1)
    elif lowest == 0:
        # Zero joins the data, where a fixed limit would outlast a change to a log scale.
        axes.update_datalim([(0, 0)], updatex=False)
        for line in axes.lines:
            line.sticky_edges.y.append(0)
        axes.autoscale_view()


def draw_against_column(chart: Chart, x: str, along: SweptAxis | None, axes: "Axes") -> None:
    """Draws a point for each case, with intervals on both axes. Lines join the points in the order of `along`."""
    drawn = []
    for cases, style in _lines(chart, along, axes):
        points = [(case, chart.over_seeds(case, x), chart.y_over_seeds(case)) for case in cases]
        points = [point for point in points if point[1].n and point[2].n]
        drawn += [case for case, _, _ in points]
        _draw_points(chart, points, style if len(points) > 1 else style | {"linestyle": ""}, axes)
        if along and len(points) > 1:
            for case, x_value, y_value in (points[0], points[-1]):
                text = f"{along.key.split('.')[-1]} {case.values[along.key]}"
                _annotate(plain_text(text), x_value, y_value, (3, -8), axes)
    _explain_hollow_markers(chart, drawn, axes)
    axes.margins(0.1)
    axes.set(xlabel=_label(x), ylabel=_metric_label(chart))


def draw_cdf(chart: Chart, axes: "Axes") -> None:
    """Pools the seeds. Waits are estimated as for the percentiles, so a curve with unfinished replies ends below 1."""
    every_value = []
    for (case,), style in _lines(chart, None, axes):
        rows = chart.pooled_rows(case)
        if chart.table == "replies" and chart.y in CENSORED_COLUMNS:
            values, shares = map(list, survival_curve(rows, chart.y))
            waits_s = [row["waited_s"] for row in rows if row[chart.y] is None]
        else:
            distinct, counts = np.unique(np.array(known(rows, chart.y), dtype=float), return_counts=True)
            values = distinct.tolist()
            shares = (np.cumsum(counts) / max(1, counts.sum())).tolist()
            waits_s = []
        every_value += values
        # The curve rises from 0, and goes on for as long as any reply is known to have waited.
        xs = [min(values or waits_s), *values, max(values + waits_s)] if values or waits_s else []
        ys = [0, *shares, shares[-1] if shares else 0] if xs else []
        style = _with_budget_note(chart, [case], style) if values else _with_note(style, _NO_SAMPLES)
        axes.plot(xs, ys, drawstyle="steps-post", markevery=_MARKER_SPACING, **style)
    if _spans_ratio(every_value, 100):
        use_log_scale(axes, "x")
    axes.set(xlabel=_label(chart.y), ylabel="cumulative share", ylim=(0, 1.02))


def draw_trace(chart: Chart, axes: "Axes") -> None:
    """Draws a line over time for each case, averaged over devices and seeds. In a single run, each device has one."""
    rows_by_case = {case: chart.all_rows(case) for case in chart.cases}
    for rows, style in _split_single_case(chart, rows_by_case, "device", axes):
        values_by_time = defaultdict(list)
        for row in rows:
            if row.get(chart.y) is not None:
                values_by_time[row["time_s"]].append(row[chart.y])
        times_s = sorted(values_by_time)
        means = [sum(values_by_time[time_s]) / len(values_by_time[time_s]) for time_s in times_s]
        style = style if times_s else _with_note(style, _NO_SAMPLES)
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
        style = style if complete else _with_note(style, _NO_SAMPLES)
        points: Row = style | dense_style | {"linestyle": ""}
        axes.plot(known(complete, column), known(complete, chart.y), **points)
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
    groups = defaultdict(list)
    for case in chart.cases:
        is_placed = along is not None and case in along.positions
        # The label of a case with no place on the axis keeps the key, as in "power_budget none".
        left_out = [along.key] if along and is_placed else []
        settings = frozenset(item for item in case.written.items() if item[0] not in left_out)
        groups[case.label(left_out), settings, is_placed].append(case)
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
            yield [row for case in cases for row in rows_by_case[case]], _with_budget_note(chart, cases, style)
        return
    # The lines follow the order of the devices, so that each has the same style whichever table is drawn.
    devices = chart.study.cases[first_case][0].result.devices
    groups: dict[Any, list[Row]] = {device[column]: [] for device in devices}
    for row in first_rows:
        groups.setdefault(row[column], []).append(row)
    labels = [f"{first_case.label()}, {column} {value}" for value in groups]
    yield from zip(groups.values(), _styles(chart, labels, axes), strict=True)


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


def _with_note(style: Row, note: str) -> Row:
    """Adds a note to a line's entry in the legend, if it has one."""
    return style | {"label": f"{style['label']} ({note})"} if style["label"] else style


def _with_budget_note(chart: Chart, cases: Sequence[Case], style: Row) -> Row:
    """A line with no point for each case cannot have hollow markers, so its label tells of a broken budget."""
    are_over = [chart.is_over_budget(case) for case in cases]
    if not any(are_over):
        return style
    return _with_note(style, _OVER_BUDGET if all(are_over) else f"partly {_OVER_BUDGET}")


def _explain_hollow_markers(chart: Chart, drawn: Sequence[Case], axes: "Axes") -> None:
    if any(map(chart.is_over_budget, drawn)):
        axes.plot([], [], color="black", marker="o", label=chart.rename(f"hollow: {_OVER_BUDGET}"), **_HOLLOW)


def _draw_level(chart: Chart, case: Case, value: Estimate, style: Row, axes: "Axes") -> None:
    """Draws a mean as a line across the figure, and its interval as a band."""
    level: Row = _with_budget_note(chart, [case], style) | {"marker": ""}
    axes.axhline(value.mean or 0, **level)
    if value.half_width:
        axes.axhspan(*_floats(value.interval), color=style["color"], alpha=0.15, linewidth=0)
    if note := chart.missing_seeds(case, value):
        axes.text(0.02, value.mean or 0, note, transform=axes.get_yaxis_transform(), fontsize=5.5, va="bottom")


def _draw_points(chart: Chart, points: Sequence[tuple[Case, Estimate, Estimate]], style: Row, axes: "Axes") -> None:
    """Draws a line through the means, and their intervals.

    A mean that lacks some seeds says so, and one whose case broke a power budget has a hollow marker.
    """
    xs = _floats([x.mean for _, x, _ in points])
    ys = _floats([y.mean for _, _, y in points])
    axes.plot(xs, ys, **(style if points else _with_note(style, _NO_SAMPLES)))
    if over_budget := [index for index, (case, _, _) in enumerate(points) if chart.is_over_budget(case)]:
        axes.plot(xs, ys, markevery=over_budget, color=style["color"], marker=style["marker"], **_HOLLOW)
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


def _metric_label(chart: Chart) -> str:
    """A ratio has no unit, and names its baseline."""
    if not chart.ratio:
        return _label(chart.y)
    name = _label(chart.y).split(" (")[0]
    return f"{name} ratio to\n{' or '.join(map(chart.rename, baseline_labels(chart.study)))}"


def _label(column: str) -> str:
    return plain_text(column_label(column))


def _spans_ratio(values: Sequence[float], ratio: float) -> bool:
    """Whether the values are positive and the largest is over `ratio` times the smallest, which suits a log scale."""
    return bool(values) and min(values) > 0 and max(values) > ratio * min(values)
