"""Runs a list of cases, and formats their figures. Every section of the page uses it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec import sim
from edgespec.bench.machine import cores
from edgespec.sim.studies.intervals import Estimate, estimate, paired_ratio

GOODPUT = "goodput_tokens_per_s"

# One case's results, with one for each seed.
Runs = list[sim.Result]
# A header and its rows.
Table = tuple[Sequence[object], Iterable[Iterable[object]]]


@dataclass(frozen=True)
class Workspace:
    """Where the runs are saved, so that a command which was stopped resumes, and where the plots go."""

    runs: Path
    images: Path

    def run(
        self, scenario: str, cases: Mapping[Any, dict[str, Any]], seeds: int, changes: Mapping[str, Any] | None = None
    ) -> dict[Any, Runs]:
        """Runs each of the named cases, and returns its results under the same name."""
        out = self.runs / Path(scenario).stem
        study = sim.sweep(scenario, list(cases.values()), changes, seeds=seeds, out=out, jobs=len(cores()))
        results = [run.result for run in study.runs]
        assert len(results) == len(cases) * seeds, "two cases are the same"
        return {name: results[index * seeds : (index + 1) * seeds] for index, name in enumerate(cases)}

    def plot(self, scenario: str, file_name: str, **options: Any) -> None:
        """Draws a figure from the scenario's last `run`."""
        sim.plot(sim.load(self.runs / scenario), self.images / file_name, size=(4.6, 2.7), **options)


def values(runs: Runs, column: str = GOODPUT) -> list[float]:
    return [run.summary[column] for run in runs]


def interval(samples: Iterable[float], digits: int) -> str:
    """Returns the mean over the seeds and its 95% interval. Every seed must have a value."""
    samples = list(samples)
    return _formatted(estimate(samples), len(samples), digits)


def _formatted(result: Estimate, seeds: int, digits: int) -> str:
    assert result.n == seeds, "a seed has no value, such as a percentile of too few replies"
    if not result.half_width:
        return f"{result.mean:.{digits}f}"
    return f"{result.mean:.{digits}f} ± {result.half_width:.{digits}f}"


def mean(runs: Runs, column: str = GOODPUT, digits: int = 1) -> str:
    return f"{estimate(values(runs, column)).mean:.{digits}f}"


def ratio(runs: Runs, baseline: Runs, column: str = GOODPUT, digits: int = 2) -> str:
    """Returns the ratio to the baseline, paired by seed."""
    assert len(runs) == len(baseline), "the two cases ran on different seeds"
    by_seed = dict(enumerate(values(runs, column)))
    baseline_by_seed = dict(enumerate(values(baseline, column)))
    return _formatted(paired_ratio(by_seed, baseline_by_seed), len(runs), digits)


def keeps_budgets(runs: Runs) -> bool:
    return all(values(runs, "within_budgets"))


def marked(text: str, runs: Runs) -> str:
    return text if keeps_budgets(runs) else f"{text} †"


# A section of the page returns its tables, by the names of their markers.
Section = Callable[[Workspace], dict[str, Table]]
