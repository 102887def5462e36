"""Draws the figures of docs/reference/performance.md from that page's own tables."""

import re
from pathlib import Path

from edgespec.sim.studies.plots import render

DOCS = Path(__file__).parent.parent / "docs"
BLUE, GREEN, ORANGE = "#0072B2", "#009E73", "#D55E00"


def table(heading):
    """The first table under a heading, as {row: {column: the cell's first number}}."""
    section = (DOCS / "reference/performance.md").read_text().split(f"\n## {heading}\n")[1]
    head, _, *rows = (line.split("|")[1:-1] for line in re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines())
    return {
        name.strip(): {
            column.strip(): float(number[0].replace(",", ""))
            for column, cell in zip(head[1:], cells, strict=True)
            if (number := re.search(r"\d[\d,.]*", cell))
        }
        for name, *cells in rows
    }


def round_trips(axes):
    gains = {name: cells["against llama-server"] for name, cells in table("One user").items()}
    stream = {int(ms[1]): gain for name, gain in gains.items() if (ms := re.search(r"stream over rtt=(\d+)ms$", name))}
    axes.plot(*zip(*stream.items(), strict=True), "o-", color=BLUE, label="edgespec")
    axes.axhline(gains["edgespec, no drafter"], color=GREEN, linestyle="--", label="with no drafter")
    axes.axhline(1, color=ORANGE, linestyle=":", label="llama-server")
    axes.set(xscale="log", xlabel="round trip (ms)", ylabel="speed over llama-server's best")
    axes.set_ylim(0, 1.1 * max(stream.values()))
    axes.set_xticks(list(stream), map(str, stream))
    axes.minorticks_off()


def lines(heading, names, **labels):
    def draw(axes):
        rows = table(heading)
        for (name, label), style, colour in zip(names.items(), ("o-", "s--", "^:"), (BLUE, GREEN, ORANGE), strict=True):
            points = {
                int(column): value for column, value in rows[name].items() if column.isdigit() and int(column) <= 16
            }
            axes.plot(*zip(*points.items(), strict=True), style, color=colour, label=label)
        axes.set(xticks=list(points), ylim=(0, None), **labels)

    return draw


USERS = {
    "edgespec, replayed drafts": "edgespec",
    "edgespec, no drafter": "with no drafter",
    "llama-server": "llama-server",
}
STEPS = {"kernel": "kernel", "kernel, two threads": "on two threads", "stock": "stock"}
FIGURES = {
    "round-trip": round_trips,
    "users": lines("Many users", USERS, xlabel="users", ylabel="goodput (tokens/s)"),
    "steps": lines("Cost curves", STEPS, xlabel="rows", ylabel="step (ms)"),
}
for name, draw in FIGURES.items():
    (DOCS / f"images/{name}.svg").write_bytes(render(draw, "svg", (4.6, 2.7)))
