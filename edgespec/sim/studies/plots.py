"""Turns a request for a figure into a drawing, and applies the user's labels, limits and scales."""

import difflib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError, check_choice, check_range, suggest
from edgespec.sim.studies import drawing
from edgespec.sim.studies.canvas import COLUMN_INCHES, FORMATS, MAX_INCHES, Draw, new_figure, plain_text, to_bytes
from edgespec.sim.studies.cases import Case, select_cases
from edgespec.sim.studies.charts import CENSORED_COLUMNS, Chart, SweptAxis, check_has_data, check_has_ratio, swept_axis
from edgespec.sim.studies.tables import RUN_TABLES, StudyTables, check_table, has_rounds, numeric_columns, rows_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Kind = Literal["metric", "cdf", "trace", "devices", "scatter"]
Scale = Literal["linear", "log"]
Limits = tuple[float | None, float | None]

# For each kind of figure, the tables in which to look for its columns, in order.
_TABLES = {
    "metric": RUN_TABLES,
    "cdf": ("replies", "devices", "rounds", "timeline", "servers", "runs"),
    "trace": ("timeline", "rounds"),
    "devices": ("devices",),
    "scatter": ("devices", "replies", "rounds", "timeline", "servers", "runs"),
}
_DEFAULT_Y = {
    "metric": "goodput_tokens_per_s",
    "cdf": "latency_s",
    "trace": "backlog_j",
    "devices": "uplink_share",
    "scatter": "tokens_per_s",
}
_SCREEN_DPI = 100


def plot(
    study: StudyTables,
    out: str | Path | None = None,
    kind: Kind = "metric",
    *,
    y: str | None = None,
    x: str | None = None,
    table: str | None = None,
    along: str | None = None,
    where: Mapping[str, Any] | None = None,
    ratio: bool = False,
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    legend: Mapping[str, str] | None = None,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
    xscale: Scale | None = None,
    yscale: Scale | None = None,
    size: tuple[float, float] = COLUMN_INCHES,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws the column `y` against `x`, which is a swept key or another column, and returns matplotlib's axes.

    With `ratio`, a metric figure shows the paired ratio of `y` to the baseline's.

    The figure is written to `out` if that is given, as .pdf, .svg or .png. With `ax`, it is drawn on those axes, in
    the caller's style. docs/reference/simulator.md describes each kind and option.
    """
    file_format = Path(out).suffix.lower().removeprefix(".") if out is not None else None
    if out is not None and file_format not in FORMATS:
        raise UsageError(f"cannot tell a figure's format from {out}; end the name with .pdf, .svg or .png")
    for inches in size:
        check_range("a figure's size in inches", inches, 1, MAX_INCHES)
    _check_axis("x", xscale, xlim)
    _check_axis("y", yscale, ylim)
    names = _LegendNames(legend or {})
    draw_data = figure(study, kind, y, x, table=table, along=along, where=where, ratio=ratio, rename=names.rename)
    texts = {
        name: text for name, text in (("title", title), ("xlabel", xlabel), ("ylabel", ylabel)) if text is not None
    }

    def draw(axes: "Axes") -> None:
        draw_data(axes)
        names.check_all_used()
        axes.set(**texts)
        _set_axis(axes, "x", xscale, xlim)
        _set_axis(axes, "y", yscale, ylim)

    if ax is None:
        ax = new_figure(draw, size)
    else:
        draw(ax)
        if ax.get_legend_handles_labels()[1]:
            ax.legend()
    if out is not None and file_format:
        _check_formulas([*texts.values(), *(legend or {}).values()])
        _write(Path(out), to_bytes(ax, file_format))
    return ax


def figure(
    study: StudyTables,
    kind: Kind,
    y: str | None = None,
    x: str | None = None,
    *,
    table: str | None = None,
    along: str | None = None,
    where: Mapping[str, Any] | None = None,
    ratio: bool = False,
    rename: Callable[[str], str] = plain_text,
) -> Draw:
    """Checks the arguments, which are those of `plot`, and returns the function that draws the data."""
    if kind not in _TABLES:
        raise UsageError(f"there is no kind of figure {kind!r}; {suggest(kind, _TABLES)}")
    if x and kind in ("cdf", "trace"):
        raise UsageError(f"a {kind} figure cannot have {x!r} for x; leave x out")
    if ratio and kind != "metric":
        raise UsageError(
            f"a {kind} figure cannot show a ratio to the baseline; leave ratio out, or use the kind metric"
        )
    if kind in ("devices", "scatter"):
        x = x or "snr_db"
    y = y or _DEFAULT_Y[kind]
    cases = select_cases(list(study.cases), where or {}, "where")
    swept = [*study.keys, *study.si_columns.values()]
    x_column = x if x not in swept else None
    if along and (kind != "metric" or not x_column):
        raise UsageError("along joins the points of a metric figure whose x is a column; leave it out")
    if along and along not in swept:
        raise UsageError(f"{along!r} is not swept; {suggest(along, swept) if swept else 'leave along out'}")
    chart = Chart(study, cases, _find_table(study, kind, table, y, x_column, swept), y, rename, ratio)
    rows_of_case = chart.all_rows if kind == "trace" else chart.pooled_rows
    check_has_data([row for case in cases for row in rows_of_case(case)], chart.table, y, x_column)
    if chart.table == "rounds" and any(run.result.summary.get("rounds_left_out") for run in study.runs):
        logging.getLogger("edgespec").warning(
            "the figure lacks the rounds that did not fit in their table; shorten the run"
        )

    if kind == "cdf":
        return partial(drawing.draw_cdf, chart)
    if kind == "trace":
        return partial(drawing.draw_trace, chart)
    if kind != "metric":
        return partial(drawing.draw_scatter, chart, x_column or swept_axis(study, cases, str(x), none_is_name=True))

    _check_not_censored(chart, [y, x_column])
    if ratio:
        check_has_ratio(chart)
    key = along if x_column else x
    axis = swept_axis(study, cases, key) if key else _last_numeric_axis(study, cases)
    if x_column:
        return partial(drawing.draw_against_column, chart, x_column, axis)
    return partial(drawing.draw_against_key, chart, axis) if axis else partial(drawing.draw_bars, chart)


def render(draw: Draw, file_format: str, inches: tuple[float, float]) -> bytes:
    """Returns the file of a figure for a web page."""
    return to_bytes(new_figure(draw, inches), file_format, _SCREEN_DPI)


class _LegendNames:
    """Applies the user's names. Each replaces a whole label, or one of the parts between its commas."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._seen: dict[str, None] = {}

    def rename(self, label: str) -> str:
        parts = label.split(", ")
        self._seen |= dict.fromkeys([*parts, label])
        if label in self._names:
            return self._names[label]
        renamed = [self._names.get(part, plain_text(part)) for part in parts]
        return ", ".join(part for part in renamed if part)

    def check_all_used(self) -> None:
        for name in self._names:
            if name not in self._seen:
                advice = suggest(name, [repr(label) for label in self._seen]) if self._seen else "leave the name out"
                raise UsageError(f"the legend has no {name!r} to rename; {advice}")


def _find_table(study: StudyTables, kind: Kind, table: str | None, y: str, x: str | None, swept: list[str]) -> str:
    """Returns the first table that has both columns."""
    if table:
        check_table(study, table)
        if table not in _TABLES[kind]:
            raise UsageError(f"a {kind} figure cannot show the table {table}; use {' or '.join(_TABLES[kind])}")
    tables = [table] if table else _TABLES[kind]
    seen: dict[str, None] = {}
    for name in tables:
        columns = numeric_columns(row for run in study.runs for row in rows_of(run.result, name))
        if y in columns and (x is None or x in columns):
            return name
        seen |= dict.fromkeys(columns)

    without_rounds = "rounds" in tables and not has_rounds(study)
    rounds_advice = ". For a column of each round, run the study with --set rounds=true" if without_rounds else ""
    if y not in seen:
        advice = _suggest_column(y, list(seen)) if seen else "its table is empty, so run for longer"
        raise UsageError(f"a {kind} figure has no {y!r} to show; {advice}{rounds_advice}")
    if x and x not in seen:
        raise UsageError(
            f"a {kind} figure cannot have {x!r} for x; {_suggest_column(x, [*swept, *seen])}{rounds_advice}"
        )
    raise UsageError(f"no table has both {x!r} and {y!r}; choose two columns of one table{rounds_advice}")


def _suggest_column(name: str, columns: Sequence[str]) -> str:
    """There are too many columns to list, so only the closest are."""
    if close := difflib.get_close_matches(name[:100], columns, n=3, cutoff=0.5):
        return f"did you mean {' or '.join(close)}? The CSV files' headers list every column"
    return "use a numeric column from the header of a CSV file"


def _check_not_censored(chart: Chart, columns: Sequence[str | None]) -> None:
    """A mean over the replies that finished would favour a policy so slow that only its short replies do."""
    if chart.table != "replies":
        return
    for column in CENSORED_COLUMNS:
        if column in columns and any(row[column] is None for case in chart.cases for row in chart.pooled_rows(case)):
            median = column.replace("_s", "_p50_s")
            raise UsageError(f"{column} has no mean, since some replies did not finish; plot {median}, or a cdf")


def _last_numeric_axis(study: StudyTables, cases: Sequence[Case]) -> SweptAxis | None:
    """Returns the last swept key along which these cases have several numbers."""
    for key in reversed(study.keys):
        axis = swept_axis(study, cases, key)
        set_values = {position for case, position in axis.positions.items() if key in case.written}
        if not axis.names and len(set_values) > 1:
            return axis
    return None


def _check_axis(name: str, scale: Scale | None, limits: Limits | None) -> None:
    if scale is not None:
        check_choice(f"{name}scale", scale, ("linear", "log"))
    if limits is None:
        return
    if len(limits) != 2 or (limits[0] == limits[1] and limits[0] is not None):
        raise UsageError(f"{name}lim is {limits!r}; give two different ends")
    for end in limits:
        if end is not None:
            check_range(f"an end of {name}lim", end, -1e300, 1e300)
            if scale == "log" and end <= 0:
                raise UsageError(f"{name}lim has {end:g}, which a log scale cannot show; give ends above 0")


def _set_axis(axes: "Axes", name: str, scale: Scale | None, limits: Limits | None) -> None:
    lowest = min((end for end in limits or () if end is not None), default=math.inf)
    # A log scale that the figure chose by itself gives way to limits that it cannot show.
    if scale == "linear" or lowest <= 0:
        if getattr(axes, f"get_{name}scale")() == "log":
            axes.set(**{f"{name}scale": "linear"})
    elif scale == "log":
        if getattr(axes.dataLim, f"{name}max") <= 0:
            raise UsageError(f"the figure would be empty, since no value of {name} is above 0; leave {name}scale out")
        drawing.use_log_scale(axes, name)
    if limits is not None:
        axes.set(**{f"{name}lim": limits})


def _check_formulas(texts: Sequence[str]) -> None:
    from matplotlib.cbook import is_math_text
    from matplotlib.mathtext import MathTextParser

    for text in filter(is_math_text, texts):
        try:
            MathTextParser("path").parse(text)
        except ValueError:
            raise UsageError(rf"cannot typeset {text!r}; correct its formula, or write \$ for a dollar sign") from None


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; give another name") from None
