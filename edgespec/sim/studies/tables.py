"""Views a set of runs as tables, and summarises each case over its seeds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from edgespec.config.units import SECONDS, parse_quantity
from edgespec.core.errors import UsageError, suggest
from edgespec.sim.results import Result, Row
from edgespec.sim.studies.baselines import Baselines, find_baselines
from edgespec.sim.studies.cases import Case, describe_cases
from edgespec.sim.studies.intervals import Estimate, estimate, paired_ratio
from edgespec.sim.studies.provenance import ProfileSource

# The tables to which each run adds rows.
RUN_TABLES = ("runs", "devices", "replies", "rounds", "servers", "timeline")
PERCENTILE = re.compile(r"(?!policy_)(\w+)_p(\d+)_s")


class Run(NamedTuple):
    """One run of a study. Its `case` holds the values of the swept keys, as the user wrote them."""

    case: dict[str, str]
    seed: int
    digest: str
    result: Result


class Statistics(NamedTuple):
    """One metric of one case, over the seeds. For a percentile, `samples` counts the replies of all seeds."""

    seeds: int
    value: Estimate
    ratio: Estimate
    samples: int | None


@dataclass(frozen=True)
class StudyTables:
    """The part of a study that plots and reports read. `Study` adds the means to save it.

    `baseline` has the settings that name the baseline of its ratios. If it is empty, baselines.py chooses.
    `profiles` is empty for a study that was saved without them, as those of release 1 were.
    """

    name: str
    runs: list[Run]
    baseline: Mapping[str, str] = field(default_factory=dict)
    profiles: Sequence[ProfileSource] = ()

    @property
    def keys(self) -> list[str]:
        """The scenario keys that were swept."""
        return list(dict.fromkeys(key for run in self.runs for key in run.case))

    @cached_property
    def cases(self) -> dict[Case, list[Run]]:
        """Each case, with its runs."""
        groups = defaultdict(list)
        for run in self.runs:
            groups[frozenset(run.case.items())].append(run)
        cases = describe_cases([(runs[0].case, runs[0].result.scenario) for runs in groups.values()])
        return dict(zip(cases, groups.values(), strict=True))

    @cached_property
    def baselines(self) -> Baselines:
        return find_baselines(list(self.cases), self.baseline)

    @cached_property
    def si_columns(self) -> dict[str, str]:
        """Maps each swept key that has a unit to the name of its numeric column, such as cell.bandwidth_hz."""
        return {key: key + quantity.suffix for case in self.cases for key, quantity in case.quantities.items()}

    def table(self, name: str) -> list[Row]:
        """Returns the rows of "summary", "runs", "devices", "replies", "rounds", "servers" or "timeline".

        Each row starts with its case. All rows have the same columns, with None where one does not apply.
        """
        if name == "summary":
            return list(self._summary_rows())
        check_table(self, name, also=["summary"])
        rows = []
        for case, runs in self.cases.items():
            derived = self._derived_columns(case)
            for run in runs:
                start = case.values | {"seed": run.seed} | derived
                rows += [start | row for row in rows_of(run.result, name)]
        blank = dict.fromkeys(columns_of(rows))
        return [row if len(row) == len(blank) else blank | row for row in rows]

    def statistics(self, case: Case, metric: str) -> Statistics:
        """Summarises a column of "runs". The ratio to the baseline is taken on each seed, and then averaged."""
        runs = self.cases[case]
        values = {run.seed: run.result.summary.get(metric) for run in runs}
        ratio = Estimate(0)
        baseline = self.baselines.by_case[case]
        if baseline and has_ratio(metric, values.values()):
            ratio = paired_ratio(values, {run.seed: run.result.summary.get(metric) for run in self.cases[baseline]})
        return Statistics(len(runs), estimate(values.values()), ratio, _count_samples(runs, metric))

    def _derived_columns(self, case: Case) -> Row:
        in_si = dict.fromkeys(self.si_columns.values())
        return case.protocol | in_si | {self.si_columns[key]: case.value(key) for key in case.quantities}

    def _summary_rows(self) -> Iterator[Row]:
        metrics = numeric_columns(run.result.summary for run in self.runs)
        for case in self.cases:
            start = case.values | self._derived_columns(case)
            baseline = self.baselines.by_case[case]
            for metric in metrics:
                seeds, value, ratio, samples = self.statistics(case, metric)
                row = start | {"metric": metric, "seeds": seeds, "samples": samples}
                row |= _estimate_columns(value, "n", "mean", "low", "high")
                row["baseline"] = baseline.label() if baseline else None
                yield row | _estimate_columns(ratio, "ratio_n", "ratio", "ratio_low", "ratio_high")


def check_table(study: StudyTables, name: str, also: Iterable[str] = ()) -> None:
    """Raises a UsageError unless the study kept this table. `also` has more names for the message to offer."""
    if name not in RUN_TABLES:
        raise UsageError(f"there is no table {name!r} here; {suggest(name, [*RUN_TABLES, *also])}")
    if name == "rounds" and not has_rounds(study):
        raise UsageError("the study kept no row for each round; run it again with --set rounds=true")


def has_rounds(study: StudyTables) -> bool:
    return any(run.result.rounds or run.result.scenario.get("rounds") for run in study.runs)


def has_ratio(column: str, values: Iterable[object]) -> bool:
    """A ratio of two booleans, or of two levels in decibels, means nothing."""
    return not column.endswith(("_db", "_dbm")) and not any(isinstance(value, bool) for value in values)


def rows_of(result: Result, table: str) -> list[Row]:
    """Returns one run's rows of a table. Those that cover the warm-up too have the column `measured`."""
    if table == "runs":
        return [result.summary]
    if table == "timeline":
        # Times are stored to the microsecond, and the last sample of the warm-up is at its very end.
        warmup_s = round(scenario_seconds(result, "warmup"), 6)
        return [row | {"measured": row["time_s"] > warmup_s} for row in result.timeline]
    rows: list[Row] = getattr(result, table)
    return rows


def scenario_seconds(result: Result, key: str) -> float:
    return parse_quantity(key, result.scenario[key], SECONDS, "0s", "1e9s")


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Returns every column that any row has, in order of first appearance."""
    layouts = dict.fromkeys(tuple(row) for row in rows)
    return list(dict.fromkeys(column for layout in layouts for column in layout))


def numeric_columns(rows: Iterable[Row]) -> list[str]:
    """Returns the columns that hold no text. A column that is always empty is among them."""
    rows = list(rows)
    with_text = {column for row in rows for column, value in row.items() if isinstance(value, str)}
    return [column for column in columns_of(rows) if column not in with_text]


def _count_samples(runs: Iterable[Run], metric: str) -> int | None:
    if match := PERCENTILE.fullmatch(metric):
        return sum(run.result.summary.get(f"{match[1]}_samples", 0) for run in runs)
    return None


def _estimate_columns(value: Estimate, *names: str) -> Row:
    """Names the count, the mean and the two ends of the interval. Ten digits leave out the noise of the arithmetic."""
    numbers = [None if number is None else float(f"{number:.10g}") for number in (value.mean, *value.interval)]
    return dict(zip(names, [value.n, *numbers], strict=True))
