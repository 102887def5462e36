"""Views a set of runs as tables, and computes statistics over seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgespec.core.errors import needs_extra
from edgespec.sim.results import Result, Row

TABLES = ("runs", "devices", "replies", "timeline")
# The columns of the overview that follow the goodput, with their headings.
_OVERVIEW_COLUMNS = {
    "accepted_share": "drafted",
    "fairness": "fairness",
    "ttft_p95_s": "first token p95 (s)",
    "energy_j_per_token": "J/token",
    "worst_power_over_budget": "worst power / budget",
    "mean_backlog_j": "backlog (J)",
}


class Run(NamedTuple):
    """One run of a study. Its `case` holds the values of the swept keys, as the user wrote them."""

    case: dict[str, str]
    seed: int
    digest: str
    result: Result


@dataclass(frozen=True)
class StudyTables:
    """The part of a study that plots and reports read. `Study` adds the means to save it."""

    name: str
    runs: list[Run]

    @property
    def keys(self) -> list[str]:
        """The scenario keys that were swept."""
        return list(self.runs[0].case)

    def table(self, name: str) -> list[Row]:
        """Returns the rows of "runs", "devices", "replies" or "timeline". Each starts with its case and its seed."""
        table = []
        for run in self.runs:
            rows = [run.result.summary] if name == "runs" else getattr(run.result, name)
            table += [run.case | {"seed": run.seed} | row for row in rows]
        return table

    def overview(self) -> list[list[str]]:
        """Returns a header, and then a row of text for each case, with its means over the seeds.

        Goodput is also given as a ratio to that of the first case, seed by seed. Confidence intervals are 95%.
        """
        cases = group_by(self.table("runs"), self.keys)
        baselines = known_values(next(iter(cases.values())), "goodput_tokens_per_s")
        lines = [[*self.keys, "goodput (tokens/s)", "against the first", *_OVERVIEW_COLUMNS.values()]]
        for case, rows in cases.items():
            goodputs = known_values(rows, "goodput_tokens_per_s")
            ratios = [goodput / baseline for goodput, baseline in zip(goodputs, baselines, strict=True) if baseline]
            line = [*case, _format_interval(goodputs, digits=1), _format_interval(ratios, digits=3)]
            for column in _OVERVIEW_COLUMNS:
                values = known_values(rows, column)
                line.append(f"{np.mean(values):.3g}" if values else "")
            lines.append(line)
        return lines


def group_by(rows: list[Row], keys: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    """Groups the rows by their values under `keys`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def known_values(rows: list[Row], column: str) -> list[float]:
    """Returns the values of a column, leaving out those that are None."""
    return [row[column] for row in rows if row[column] is not None]


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean, and the half-width of its 95% interval by Student's t. A single value has a width of 0."""
    if len(values) == 1:
        return values[0], 0.0
    with needs_extra("sim"):
        from scipy.special import stdtrit
    t_quantile = stdtrit(len(values) - 1, 0.975)
    half_width = t_quantile * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values)), float(half_width)


def _format_interval(values: Sequence[float], digits: int) -> str:
    if not values:
        return ""
    mean, half_width = confidence_interval(values)
    if half_width == 0:
        return f"{mean:.{digits}f}"
    return f"{mean:.{digits}f} ± {half_width:.{digits}f}"
