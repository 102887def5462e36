"""Draws the figures of docs/reference/performance.md from that page's own tables."""

import argparse
import re
from pathlib import Path

from matplotlib.axes import Axes

from edgespec.sim.studies.plots import render

DOCS = Path(__file__).parent.parent / "docs"
SIZE_INCHES = (4.6, 2.7)
BLUE = "#0072B2"
GREEN = "#009E73"
ORANGE = "#D55E00"
LINE_STYLES = (("o-", BLUE), ("s--", GREEN), ("^:", ORANGE))
# Columns beyond this, such as a prefill's 128 rows, would squeeze the rest of a plot.
MAX_X = 16


def read_table(heading: str) -> dict[str, dict[str, float]]:
    """Returns the first table under a heading, as the first number in each cell, by row and then by column."""
    section = (DOCS / "reference/performance.md").read_text("utf-8").split(f"\n## {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    header, _rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    table = {}
    for name, *cells in rows:
        table[name] = {}
        for column, cell in zip(header[1:], cells, strict=True):
            if number := re.search(r"\d[\d,.]*", cell):
                table[name][column] = float(number[0].replace(",", ""))
    return table


def draw_round_trips(axes: Axes) -> None:
    speedups = {name: row["against llama-server"] for name, row in read_table("One core, and a device").items()}
    by_rtt_ms = {}
    for name, speedup in speedups.items():
        if match := re.search(r"a device at (\d+) ms$", name):
            by_rtt_ms[int(match[1])] = speedup
    axes.plot(list(by_rtt_ms), list(by_rtt_ms.values()), "o-", color=BLUE, label="with a device")
    axes.axhline(speedups["a plain client"], color=GREEN, linestyle="--", label="a plain client")
    axes.axhline(1, color=ORANGE, linestyle=":", label="llama-server")
    axes.set(xscale="log", xlabel="round trip (ms)", ylabel="speed over llama-server's best")
    axes.set_ylim(0, 1.1 * max(speedups.values()))
    axes.set_xticks(list(by_rtt_ms), map(str, by_rtt_ms))
    axes.minorticks_off()


def draw_users(axes: Axes) -> None:
    labels = {name: name for name in ("edgespec", "ik_llama.cpp", "llama-server")}
    draw_rows(axes, "Many users", labels)
    axes.set(xlabel="users", ylabel="goodput (tokens/s)")


def draw_steps(axes: Axes) -> None:
    draw_rows(axes, "Cost curves", {"kernel": "kernel", "kernel, two threads": "on two threads", "stock": "stock"})
    axes.set(xlabel="rows", ylabel="step (ms)")


def draw_rows(axes: Axes, heading: str, labels: dict[str, str]) -> None:
    """Draws a line for each of the table's rows that has a label. The columns whose titles are numbers give x."""
    table = read_table(heading)
    for (name, label), (style, colour) in zip(labels.items(), LINE_STYLES, strict=True):
        points = {int(x): y for x, y in table[name].items() if x.isdigit() and int(x) <= MAX_X}
        axes.plot(list(points), list(points.values()), style, color=colour, label=label)
    axes.set(xticks=list(points), ylim=(0, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "images", metavar="DIR", help="default: docs/images")
    arguments = parser.parse_args()
    for name, draw in {"round-trip": draw_round_trips, "users": draw_users, "steps": draw_steps}.items():
        (arguments.out / f"{name}.svg").write_bytes(render(draw, "svg", SIZE_INCHES))


if __name__ == "__main__":
    main()
