"""The simulator's two entry points: `run` for one scenario, and `sweep` for many cases on several seeds."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import fields, is_dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from edgespec.config import schema
from edgespec.config.units import BY_SUFFIX
from edgespec.core.errors import UsageError, check_range
from edgespec.sim.experiment import Experiment, prepare
from edgespec.sim.results import Result
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import simulate
from edgespec.sim.studies.cases import describe_cases, select_cases
from edgespec.sim.studies.provenance import profile_sources
from edgespec.sim.studies.study import Study, load_result, save_result
from edgespec.sim.studies.tables import Run
from edgespec.sim.studies.workers import simulate_all

MAX_RUNS = 10_000
MAX_SEED = 2**32 - 1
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
    return run_as_study(scenario, changes or {}, out).runs[0].result


def run_as_study(scenario: str | Path, changes: Changes, out: str | Path | None) -> Study:
    """Does the work of `run`, and returns a study of one run, which also has the sources of its profiles."""
    experiment = prepare(load_scenario(scenario, changes))
    folder = _make_folder(out)
    with tqdm(total=100, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = simulate(experiment, lambda done: bar.update(int(100 * done) - bar.n))
    _warn_of_infeasible_budgets([result])
    # The digest reads all of edgespec's code, and only a saved run needs it.
    digest = experiment.digest() if folder else ""
    runs = [Run({}, experiment.scenario.seed, digest, result)]
    study = Study(Path(scenario).stem, runs, profiles=profile_sources([experiment]))
    if folder:
        save_result(folder, digest, result)
        study.save(folder)
    return study


def sweep(
    scenario: str | Path,
    vary: Vary = (),
    changes: Changes | None = None,
    *,
    seeds: int | Sequence[int] = 5,
    baseline: str | Path | Changes | None = None,
    out: str | Path | None = None,
    jobs: int = 1,
    dask: str | None = None,
) -> Study:
    """Runs each case on `seeds` seeds, which count up from the scenario's own, or on each seed of a list.

    `vary` is a list of cases, or maps keys to lists of values, of which every combination is a case. `changes` apply
    to all cases. The runs go to `jobs` local processes, or to the Dask scheduler at the address `dask`. Each is saved
    in `out` as it ends, and one that is there already is not run again, so an interrupted sweep resumes.

    Ratios are against the `baseline`, which is a policy or the values of some swept keys. It is by default the first
    policy.
    """
    seed_count = _count_seeds(seeds)
    check_range("jobs", jobs, 1, 1024, whole=True)
    changes = changes or {}
    cases = _expand_cases(vary, seed_count)
    if isinstance(vary, Mapping) and len(vary.get("policy", ())) > 1:
        cases = _without_missing_parameters(scenario, cases, changes)
    planned = _plan_runs(scenario, cases, changes, seeds)
    baseline_settings = _read_baseline(baseline, planned[::seed_count])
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
    study = Study(Path(scenario).stem, runs, baseline_settings, profile_sources(each.experiment for each in planned))
    if folder:
        study.save(folder)
    return study


def _count_seeds(seeds: int | Sequence[int]) -> int:
    if isinstance(seeds, str) or not isinstance(seeds, Sized):
        check_range("seeds", seeds, 1, MAX_RUNS, whole=True)
        return int(seeds)
    _check_run_count(len(seeds))
    for seed in seeds:
        check_range("a seed", seed, 0, MAX_SEED, whole=True)
    if not 0 < len(seeds) == len(set(seeds)):
        raise UsageError("the list of seeds is empty or repeats one; give distinct seeds, or their number")
    return len(seeds)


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
    if not all(isinstance(case, Mapping) for case in cases):
        raise UsageError("vary has a case that is not a dict; give a list of dicts, or a dict of lists")
    if any("seed" in case for case in cases):
        raise UsageError("seed is not a key to vary; give the number of seeds instead")
    return cases or [{}]


def _without_missing_parameters(scenario: str | Path, cases: list[Changes], changes: Changes) -> list[Changes]:
    """Drops each swept `policy.KEY` from the cases whose policy lacks it. If all lack it, it stays, as a mistake."""
    swept = [key for key in cases[0] if key.startswith("policy.")]
    if not swept:
        return cases
    lacking: dict[str, list[str]] = {}
    for case in cases:
        if str(case["policy"]) not in lacking:
            others = {key: value for key, value in case.items() if key not in swept}
            lacking[str(case["policy"])] = _missing_parameters(scenario, {**changes, **others}, swept)
    unknown = [key for key in swept if all(key in keys for keys in lacking.values())]
    dropped = {policy: [key for key in keys if key not in unknown] for policy, keys in lacking.items()}
    for policy, keys in dropped.items():
        for key in keys:
            logging.getLogger("edgespec").warning("%s has no %s, so one case stands for all its values", policy, key)
    return [{key: value for key, value in case.items() if key not in dropped[str(case["policy"])]} for case in cases]


def _missing_parameters(scenario: str | Path, changes: Changes, keys: Sequence[str]) -> list[str]:
    try:
        policy: Any = prepare(load_scenario(scenario, changes)).policy()
    except UsageError:
        # The policy may require a swept parameter. Any other mistake shows again when the runs are planned.
        return []
    if not is_dataclass(policy):
        return list(keys)
    names = {f"policy.{field.name}" for field in fields(policy) if field.init}
    return [key for key in keys if not any(key + suffix in names for suffix in ("", *BY_SUFFIX))]


def _check_run_count(count: int) -> None:
    if count > MAX_RUNS:
        raise UsageError(f"the sweep has {count} runs, over the limit of {MAX_RUNS}; split it")


def _plan_runs(
    scenario: str | Path, cases: list[Changes], changes: Changes, seeds: int | Sequence[int]
) -> list[_PlannedRun]:
    """Prepares every run before any starts, so that a mistake in the last case shows at once.

    A case that is listed twice runs once, since its seeds would otherwise count twice and narrow its intervals.
    """
    planned = []
    seen = set()
    for case in cases:
        case_as_text = {key: str(value) for key, value in case.items()}
        if frozenset(case_as_text.items()) in seen:
            continue
        seen.add(frozenset(case_as_text.items()))
        first = prepare(load_scenario(scenario, {**changes, **case}))
        first_seed = first.scenario.seed
        for seed in seeds if isinstance(seeds, Sized) else range(first_seed, first_seed + int(seeds)):
            # The rows of the rounds are many, so a sweep keeps them only if it is asked to.
            seeded = replace(first.scenario, seed=int(seed), rounds=bool(first.scenario.rounds))
            experiment = replace(first, scenario=seeded)
            planned.append(_PlannedRun(case_as_text, experiment, experiment.digest()))
    return planned


def _read_baseline(baseline: str | Path | Changes | None, run_of_each_case: Sequence[_PlannedRun]) -> dict[str, str]:
    """Returns the settings that name the baseline, having checked that some case has them."""
    if baseline is None:
        return {}
    settings = baseline if isinstance(baseline, Mapping) else {"policy": baseline}
    cases = describe_cases([(each.case, schema.write(each.experiment.scenario)) for each in run_of_each_case])
    select_cases(cases, settings, "the baseline")
    return {key: str(value) for key, value in settings.items()}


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
