"""Selects the data of a figure, and refuses a figure that has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgespec.config.units import split_quantity
from edgespec.core.errors import UsageError
from edgespec.sim.latency import samples_needed
from edgespec.sim.results import Row
from edgespec.sim.studies.cases import Case
from edgespec.sim.studies.intervals import Estimate, estimate, paired_ratio
from edgespec.sim.studies.overview import column_label
from edgespec.sim.studies.tables import PERCENTILE, Run, StudyTables, has_ratio, rows_of

# The columns of "replies" that are empty while a reply still waits.
CENSORED_COLUMNS = ("ttft_s", "latency_s")
_RUN_FOR_LONGER = "run for longer, with --set duration=TIME"


class SweptAxis(NamedTuple):
    """Where each case lies along a swept key. `names` has the ticks if the key's values are not numbers."""

    key: str
    label: str
    positions: dict[Case, float]
    names: list[str] | None


@dataclass(frozen=True)
class Chart:
    """What a figure shows. `rename` turns a case's label into the text for the legend.

    With `ratio`, the figure shows the column `y` divided by the baseline's.
    """

    study: StudyTables
    cases: list[Case]
    table: str
    y: str
    rename: Callable[[str], str]
    ratio: bool

    def all_rows(self, case: Case) -> list[Row]:
        """Returns the rows of all the case's seeds, with those of the warm-up."""
        return [row for run in self.study.cases[case] for row in rows_of(run.result, self.table)]

    def pooled_rows(self, case: Case) -> list[Row]:
        """Returns the measured rows of all the case's seeds."""
        return [row for run in self.study.cases[case] for row in self._measured_rows(run)]

    def by_seed(self, case: Case, column: str) -> dict[int, float]:
        """Averages the column within each run that has a value."""
        means = {}
        for run in self.study.cases[case]:
            if values := known(self._measured_rows(run), column):
                # A run's own figure keeps its type, since a boolean gets no interval.
                means[run.seed] = values[0] if self.table == "runs" else float(np.mean(values))
        return means

    def over_seeds(self, case: Case, column: str) -> Estimate:
        """Averages the column within each run, and then over the seeds. Only seeds are independent of each other."""
        return estimate(self.by_seed(case, column).values())

    def y_over_seeds(self, case: Case) -> Estimate:
        if not self.ratio:
            return self.over_seeds(case, self.y)
        baseline = self.study.baselines.by_case[case]
        return paired_ratio(self.by_seed(case, self.y), self.by_seed(baseline, self.y) if baseline else {})

    def missing_seeds(self, case: Case, *values: Estimate) -> str:
        fewest = min(value.n for value in values)
        seeds = len(self.study.cases[case])
        return f"{fewest} of {seeds} seeds" if fewest < seeds else ""

    def is_over_budget(self, case: Case) -> bool:
        """Whether a device broke its power budget on any seed."""
        return not all(run.result.summary["within_budgets"] for run in self.study.cases[case])

    def _measured_rows(self, run: Run) -> list[Row]:
        return [row for row in rows_of(run.result, self.table) if row.get("measured", True)]


def swept_axis(study: StudyTables, cases: Sequence[Case], name: str, *, none_is_name: bool = False) -> SweptAxis:
    """`name` is a swept key, whose axis has the unit that its values were written in, or the key's column in SI units.

    A case has no position if its policy lacks the key. Nor has one that sets it to "none" where the others give
    numbers, unless `none_is_name`, which turns all the values into names instead.
    """
    key = next((key for key, column in study.si_columns.items() if column == name), name)
    placed = [case for case in cases if key in case.written or case.values[key] is not None]
    set_cases = [case for case in placed if case.written.get(key, "").lower() != "none"]
    if not none_is_name and _are_numbers(set_cases, key):
        placed = set_cases
    texts = [case.written.get(key, str(case.values[key])) for case in placed]
    if not _are_numbers(placed, key):
        texts = [case.protocol["mode"] for case in placed] if key == "mode" else texts
        names = list(dict.fromkeys(texts))
        return SweptAxis(key, column_label(key), dict(zip(placed, map(names.index, texts), strict=True)), names)

    values = [case.value(key) for case in placed]
    label = column_label(study.si_columns.get(key, key))
    written = [split for text in texts if (split := split_quantity(text))]
    units = {unit for _, unit in written}
    if name in study.si_columns and len(written) == len(texts) and len(units) == 1 and units != {""}:
        label = column_label(key, units.pop())
        values = [number for number, _ in written]
    return SweptAxis(key, label, dict(zip(placed, values, strict=True)), None)


def known(rows: Sequence[Row], column: str) -> list[float]:
    return [row[column] for row in rows if row.get(column) is not None]


def check_has_data(rows: Sequence[Row], table: str, y: str, x: str | None) -> None:
    """Raises a UsageError unless one of the rows that a figure would show has a value in its columns."""
    columns = {"y": y, "x": x} if x else {"y": y}
    if any(all(row.get(column) is not None for column in columns.values()) for row in rows):
        return
    raise UsageError(f"the figure would be empty, since {_explain_no_data(rows, table, columns)}")


def check_has_ratio(chart: Chart) -> None:
    """Raises a UsageError unless the column has a ratio to the baseline in some case."""
    if len(chart.study.cases) == 1:
        raise UsageError("the study has one case, so it has no baseline; leave ratio out, or compare several policies")
    if not has_ratio(chart.y, (value for case in chart.cases for value in chart.by_seed(case, chart.y).values())):
        raise UsageError(f"{chart.y} is a boolean or a level in decibels, so it has no ratio; leave ratio out")
    if not any(chart.y_over_seeds(case).n for case in chart.cases):
        raise UsageError(
            f"the figure would be empty, since the baseline's {chart.y} is 0 or missing; "
            "leave ratio out, or repeat the sweep with another --baseline"
        )


def _explain_no_data(rows: Sequence[Row], table: str, columns: dict[str, str]) -> str:
    """Returns the cause and the next step. `columns` is keyed by the names of the options, x and y."""
    if not rows:
        return f"the table {table} has no row after the warm-up; {_RUN_FOR_LONGER}"
    empty = {option: column for option, column in columns.items() if not known(rows, column)}
    if not empty:
        return f"no row of {table} has both {' and '.join(columns.values())}; choose other columns"
    for column in empty.values():
        if column in CENSORED_COLUMNS:
            event = "got its first token" if column == "ttft_s" else "finished"
            return f"no reply that began after the warm-up {event}; {_RUN_FOR_LONGER}"
        if match := PERCENTILE.fullmatch(column):
            needed = samples_needed(int(match[2]))
            advice = _RUN_FOR_LONGER
            if match[1] in ("short_latency", "long_latency"):
                advice += ", or change workload.short_tokens"
            return f"no run got through enough replies for {column}, which needs at least {needed}; {advice}"
    reason = " (only a device on a cell has an SNR)" if "snr_db" in empty.values() else ""
    return (
        f"these runs have no {' and no '.join(empty.values())}{reason}; "
        f"for {' and '.join(empty)}, choose a column that has values in {table}.csv"
    )


def _are_numbers(cases: Sequence[Case], key: str) -> bool:
    return bool(cases) and all(type(case.value(key)) in (int, float) for case in cases)
