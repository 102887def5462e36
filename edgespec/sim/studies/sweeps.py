"""Runs scenarios: one, or many on local processes or a Dask cluster."""

import logging
import math
import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping, Sequence, Sized
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from multiprocessing.connection import wait
from pathlib import Path
from threading import Thread
from typing import Any

from tqdm import tqdm

from edgespec.core.errors import EdgespecError, UsageError, check_range, needs_extra
from edgespec.sim.experiment import Experiment, prepare
from edgespec.sim.results import Result
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import simulate
from edgespec.sim.studies.study import Run, Study, load_result, save_result

MAX_RUNS = 10_000
# What `sim compare` runs.
COMPARISON = [
    {"policy": policy, "mode": mode}
    for mode, policies in {
        "stream": ("joint", "server-only", "device-only", "fixed"),
        "lockstep": ("joint", "multi-spin", "multi-spin-uniform", "gelato", "fixed", "best-fixed"),
    }.items()
    for policy in policies
]

Changes = Mapping[str, Any]
Vary = Mapping[str, Sequence[Any]] | Sequence[Changes]


def run(scenario: str | Path, changes: Changes | None = None, *, out: str | Path | None = None) -> Result:
    """Runs a built-in scenario or a TOML file once. `changes` maps dotted keys to values."""
    experiment = prepare(load_scenario(scenario, changes or {}))
    folder = _made(out)
    with tqdm(total=100, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        result = simulate(experiment, lambda done: bar.update(int(100 * done) - bar.n))
    _warn([result])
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
    """Runs every combination of `vary`'s values, or each of a list of cases, on `seeds` seeds from the scenario's.

    Runs that `out` holds already are not made again.
    """
    check_range("seeds", seeds, 1, MAX_RUNS, whole=True)
    check_range("jobs", jobs, 1, 1024, whole=True)
    planned: list[tuple[dict[str, str], Experiment, str]] = []
    for case in _cases(vary, seeds):
        base = prepare(load_scenario(scenario, {**(changes or {}), **case}))
        for seed in range(base.scenario.seed, base.scenario.seed + seeds):
            experiment = replace(base, scenario=replace(base.scenario, seed=seed))
            planned.append(({key: str(value) for key, value in case.items()}, experiment, experiment.digest()))
    folder = _made(out)
    results = {digest: result for _, _, digest in planned if folder and (result := load_result(folder, digest))}
    missing = {digest: experiment for _, experiment, digest in planned if digest not in results}
    done = _simulate_all(missing, jobs, dask)
    for digest, result in tqdm(done, total=len(results) + len(missing), initial=len(results), unit="run", disable=None):
        results[digest] = result
        if folder:
            save_result(folder, digest, result)
    _warn(list(results.values()))
    study = Study(
        Path(scenario).stem, [Run(case, each.scenario.seed, key, results[key]) for case, each, key in planned]
    )
    if folder:
        study.save(folder)
    return study


def _cases(vary: Vary, seeds: int) -> list[Changes]:
    for key, values in vary.items() if isinstance(vary, Mapping) else ():
        listed = isinstance(values, Sized) and not isinstance(values, str)
        if not (listed and 0 < len(values) == len(set(map(str, values)))):
            raise UsageError(f"{key} is to vary over {values!r}; give a list of distinct values")
    count = math.prod(map(len, vary.values())) if isinstance(vary, Mapping) else len(vary)
    if count * seeds > MAX_RUNS:
        raise UsageError(f"the sweep has {count * seeds} runs, over the limit of {MAX_RUNS}; split it")
    if isinstance(vary, Mapping):
        vary = [dict(zip(vary, each, strict=True)) for each in product(*vary.values())]
    if any(case.keys() != vary[0].keys() or "seed" in case for case in vary):
        raise UsageError("every case must set the same keys, and seed is not one; give the number of seeds instead")
    return list(vary) or [{}]


def _made(out: str | Path | None) -> Path | None:
    if out is None:
        return None
    try:
        (Path(out) / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {out}: {error.strerror}; give another") from None
    return Path(out)


def _warn(results: list[Result]) -> None:
    if groups := sorted({device["group"] for result in results for device in result.devices if device["infeasible"]}):
        logging.getLogger("edgespec").warning(
            "devices.%s.power_budget is infeasible: it is below the draw of the idle device and its radio; raise it",
            groups[0],
        )


def _simulate_all(experiments: Mapping[str, Experiment], jobs: int, dask: str | None) -> Iterator[tuple[str, Result]]:
    if not experiments or not (dask or min(jobs, len(experiments)) > 1):
        yield from ((digest, simulate(experiment)) for digest, experiment in experiments.items())
        return
    with _cluster(dask) if dask else _processes(min(jobs, len(experiments))) as executor:
        futures = {executor.submit(simulate, experiment): digest for digest, experiment in experiments.items()}
        try:
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        except BrokenExecutor:
            raise EdgespecError("a worker died, perhaps for lack of memory; run the sweep again to resume it") from None


@contextmanager
def _processes(jobs: int) -> Iterator[Executor]:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _end_with_parent) as executor:
        try:
            yield executor
        except BaseException:
            # The pool would first finish the runs that it has begun.
            for process in list(executor._processes.values()):
                process.terminate()
            raise


def _end_with_parent() -> None:
    """A pool's workers would outlive a parent that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            wait([parent.sentinel])
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    with needs_extra("dask"):
        import distributed
    try:
        client: Any = distributed.Client(address, timeout="10s", set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError):
        raise EdgespecError(
            f"no Dask scheduler answers at {address}; start `dask scheduler`, and check the address"
        ) from None
    with client:
        if not client.nthreads():
            logging.getLogger("edgespec").warning("waiting for a worker; start one with `dask worker %s`", address)
        yield client.get_executor(pure=False)
