"""The simulator's two entry points: `run` for one scenario, and `sweep` for many cases on several seeds."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from edgespec.core.errors import UsageError, check_range
from edgespec.sim.experiment import Experiment, prepare
from edgespec.sim.results import Result
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import simulate
from edgespec.sim.studies.study import Study, load_result, save_result
from edgespec.sim.studies.tables import Run
from edgespec.sim.studies.workers import simulate_all

MAX_RUNS = 10_000
_COMPARED_POLICIES = {
    "stream": ("joint", "server-only", "device-only", "fixed"),
    "lockstep": ("joint", "multi-spin", "multi-spin-uniform", "gelato", "fixed", "best-fixed"),
}
# The cases that `edgespec sim compare` runs by default.
COMPARISON = [{"policy": policy, "mode": mode} for mode, policies in _COMPARED_POLICIES.items() for policy in policies]

# Dotted scenario keys, with their new values.
Changes = Mapping[str, Any]
# Either a grid, which maps each key to its values, or a list of cases.
Vary = Mapping[str, Sequence[Any]] | Sequence[Changes]


class _PlannedRun(NamedTuple):
    case: dict[str, str]
    experiment: Experiment
    digest: str


def run(scenario: str | Path, changes: Changes | None = None, *, out: str | Path | None = None) -> Result:
    """Runs a built-in scenario or a TOML file once.

    `changes` maps dotted keys to new values. If `out` is given, the tables and the report are written to that folder.
    """
    experiment = prepare(load_scenario(scenario, changes or {}))
    folder = _make_folder(out)
    with tqdm(total=100, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = simulate(experiment, lambda done: bar.update(int(100 * done) - bar.n))
    _warn_of_infeasible_budgets([result])
    if folder:
        digest = experiment.digest()
        save_result(folder, digest, result)
        Study(Path(scenario).stem, [Run({}, experiment.scenario.seed, digest, result)]).save(folder)
    return result


def sweep(
    scenario: str | Path,
    vary: Vary = (),
    changes: Changes | None = None,
    *,
    seeds: int = 5,
    out: str | Path | None = None,
    jobs: int = 1,
    dask: str | None = None,
) -> Study:
    """Runs each case on `seeds` seeds, which count up from the scenario's own.

    `vary` is a list of cases, or maps keys to lists of values, of which every combination is a case. `changes` apply
    to all cases. The runs go to `jobs` local processes, or to the Dask scheduler at the address `dask`. Each is saved
    in `out` as it ends, and one that is there already is not run again, so an interrupted sweep resumes.
    """
    check_range("seeds", seeds, 1, MAX_RUNS, whole=True)
    check_range("jobs", jobs, 1, 1024, whole=True)
    planned = _plan_runs(scenario, _expand_cases(vary, seeds), changes or {}, seeds)
    folder = _make_folder(out)

    results = {}
    if folder:
        results = {each.digest: result for each in planned if (result := load_result(folder, each.digest))}
    missing = {each.digest: each.experiment for each in planned if each.digest not in results}
    finishing = simulate_all(missing, jobs, dask)
    total = len(results) + len(missing)
    for digest, result in tqdm(finishing, total=total, initial=len(results), unit="run", disable=None):
        results[digest] = result
        if folder:
            save_result(folder, digest, result)
    _warn_of_infeasible_budgets(results.values())

    runs = [Run(each.case, each.experiment.scenario.seed, each.digest, results[each.digest]) for each in planned]
    study = Study(Path(scenario).stem, runs)
    if folder:
        study.save(folder)
    return study


def _expand_cases(vary: Vary, seeds: int) -> list[Changes]:
    """Returns the list of cases. With nothing to vary, there is one case, which changes nothing."""
    if isinstance(vary, Mapping):
        for key, values in vary.items():
            is_list = isinstance(values, Sized) and not isinstance(values, str)
            if not (is_list and 0 < len(values) == len(set(map(str, values)))):
                raise UsageError(f"{key} is to vary over {values!r}; give a list of distinct values")
        _check_run_count(math.prod(map(len, vary.values())) * seeds)
        cases: list[Changes] = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    else:
        _check_run_count(len(vary) * seeds)
        cases = list(vary)
    if any(case.keys() != cases[0].keys() or "seed" in case for case in cases):
        raise UsageError("every case must set the same keys, and seed is not one; give the number of seeds instead")
    return cases or [{}]


def _check_run_count(count: int) -> None:
    if count > MAX_RUNS:
        raise UsageError(f"the sweep has {count} runs, over the limit of {MAX_RUNS}; split it")


def _plan_runs(scenario: str | Path, cases: list[Changes], changes: Changes, seeds: int) -> list[_PlannedRun]:
    """Prepares every run before any starts, so that a mistake in the last case shows at once."""
    planned = []
    for case in cases:
        first = prepare(load_scenario(scenario, {**changes, **case}))
        for seed in range(first.scenario.seed, first.scenario.seed + seeds):
            experiment = replace(first, scenario=replace(first.scenario, seed=seed))
            case_as_text = {key: str(value) for key, value in case.items()}
            planned.append(_PlannedRun(case_as_text, experiment, experiment.digest()))
    return planned


def _make_folder(out: str | Path | None) -> Path | None:
    if out is None:
        return None
    try:
        (Path(out) / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {out}: {error.strerror}; give another") from None
    return Path(out)


def _warn_of_infeasible_budgets(results: Iterable[Result]) -> None:
    groups = {device["group"] for result in results for device in result.devices if device["infeasible"]}
    if groups:
        logging.getLogger("edgespec").warning(
            "devices.%s.power_budget is infeasible: it is below the draw of the idle device and its radio; raise it",
            min(groups),
        )
