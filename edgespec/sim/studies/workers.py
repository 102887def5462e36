"""Simulates many experiments: in this process, on a pool of local processes, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.connection import wait
from threading import Thread
from typing import Any

from edgespec.core.errors import EdgespecError, needs_extra
from edgespec.sim.experiment import Experiment
from edgespec.sim.results import Result
from edgespec.sim.simulation import simulate


def simulate_all(experiments: Mapping[str, Experiment], jobs: int, dask: str | None) -> Iterator[tuple[str, Result]]:
    """Yields each experiment's key and result as its run ends. `dask` is the address of a scheduler."""
    if not experiments:
        return
    processes = min(jobs, len(experiments))
    if processes == 1 and not dask:
        for key, experiment in experiments.items():
            yield key, simulate(experiment)
        return
    with _dask_cluster(dask) if dask else _process_pool(processes) as executor:
        keys = {executor.submit(simulate, experiment): key for key, experiment in experiments.items()}
        try:
            for future in as_completed(keys):
                yield keys[future], future.result()
        except BrokenExecutor:
            raise EdgespecError("a worker died, perhaps for lack of memory; run the sweep again to resume it") from None


@contextmanager
def _process_pool(processes: int) -> Iterator[Executor]:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), initializer=_start_worker) as executor:
        try:
            yield executor
        except BaseException:
            # Otherwise the pool would finish the runs in progress before the error or the interrupt got out.
            for process in list(executor._processes.values()):
                process.terminate()
            raise


def _start_worker() -> None:
    """Leaves Ctrl-C to the parent, and makes sure that this worker does not outlive a parent that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_when_parent_dies, daemon=True).start()


def _exit_when_parent_dies() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


@contextmanager
def _dask_cluster(address: str) -> Iterator[Executor]:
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
