"""Gives figures the style of one column of a paper, and writes them as files whose bytes are reproducible."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from edgespec.core.errors import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A figure is a function that draws on matplotlib's axes.
Draw = Callable[["Axes"], None]

COLUMN_INCHES = (3.5, 2.5)
MAX_INCHES = 30
MAX_LEGEND_ENTRIES = 24
# For each format, the metadata to leave out because it differs from one day or version to the next.
FORMATS = {"pdf": ("CreationDate", "Creator", "Producer"), "svg": ("Date", "Creator"), "png": ("Software",)}
_PRINT_DPI = 300
# The height of a line of small text, and that of the ticks, label and legend round a chart of bars.
_TEXT_LINE_INCHES = 0.13
_BAR_MARGIN_INCHES = 0.7
_STYLE: Any = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.titlesize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    # A fixed salt makes the same figure give the same bytes.
    "svg.hashsalt": "edgespec",
    # Text stays text, which halves an SVG and lets an editor change it.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}


def new_figure(draw: Draw, inches: tuple[float, float]) -> "Axes":
    """Draws on a figure of its own, which pyplot does not know of."""
    with _style():
        from matplotlib.figure import Figure

        canvas = Figure(figsize=inches, layout="constrained")
        axes = canvas.add_subplot()
        draw(axes)
        _fit_bar_labels(canvas, axes)
        _add_legend(canvas, axes)
    return axes


def to_bytes(axes: "Axes", file_format: str, dpi: int = _PRINT_DPI) -> bytes:
    """Returns the file of the whole figure that holds these axes."""
    data = io.BytesIO()
    # The figure of a subfigure is the whole figure, and that of a whole figure is itself.
    canvas: Any = axes.figure.figure
    with _style():
        canvas.savefig(data, format=file_format, dpi=dpi, metadata=dict.fromkeys(FORMATS[file_format]))
    return data.getvalue()


def plain_text(text: str) -> str:
    """Keeps a $ in a name or a value from starting one of matplotlib's formulas."""
    return text.replace("$", r"\$")


def _style() -> AbstractContextManager[None]:
    with needs_extra("sim"):
        import matplotlib
    return matplotlib.rc_context(_STYLE)


def _fit_bar_labels(canvas: "Figure", axes: "Axes") -> None:
    """Makes a chart of bars taller if their labels would otherwise overlap."""
    from matplotlib.container import BarContainer

    if any(isinstance(container, BarContainer) for container in axes.containers):
        lines = [1 + label.get_text().count("\n") for label in axes.get_yticklabels()]
        needed_inches = _BAR_MARGIN_INCHES + _TEXT_LINE_INCHES * len(lines) * max(lines)
        canvas.set_figheight(max(canvas.get_figheight(), min(needed_inches, MAX_INCHES)))


def _add_legend(canvas: "Figure", axes: "Axes") -> None:
    """Puts a legend outside the axes, in as many columns as fit, and makes the figure taller by its extra rows."""
    handles, labels = axes.get_legend_handles_labels()
    if not labels:
        return
    width_inches, height_inches = canvas.get_size_inches()
    # About 20 characters fit in an inch, and an entry's sample line is as wide as 9.
    entry_characters = max(map(len, labels)) + 9
    columns = max(1, min(4, int(20 * width_inches // entry_characters)))
    extra_rows = (len(labels) - 1) // columns
    place: Any = "outside lower center" if axes.get_title() else "outside upper center"
    canvas.legend(handles, labels, loc=place, ncols=columns, columnspacing=1)
    canvas.set_figheight(height_inches + _TEXT_LINE_INCHES * extra_rows)
