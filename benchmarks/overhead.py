"""Measures what a live daemon adds to llama.cpp's forward passes, for one user.

The daemon runs in this process. The time *outside* the passes is that between the end of one and the start of the next.
A pass can also be slowed by what runs beside it, so the time of a plain reply's token is compared with the best of the
same passes when they run back to back in a bare loop.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest.mock import patch

from edgespec import cli
from edgespec.bench.machine import cores, pinned
from edgespec.bench.processes import EDGESPEC
from edgespec.bench.testbed import serve_arguments
from edgespec.bench.timing import TEMPERATURES
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.server.daemon import Daemon
from edgespec.sim.prompts import load_prompts

PROMPTS = 6
MAX_TOKENS = 96
# At most this many passes at the start of a reply prefill its prompt. They are left out.
PREFILL_PASSES = 4
# The bare passes are timed at about the mean context of the live ones.
BARE_POSITIONS = range(90, 110)
PLAIN = "no drafting"
CLIENTS = {PLAIN: ["--drafter=none", "--no-server-lookup"], "the server drafts": ["--drafter=none"]}
DEVICE = {"a device drafts too": [f"--drafter={DEFAULT_DRAFTER}+ngram", "--link=rtt=20ms"]}


class ForwardPass(NamedTuple):
    began_at: float
    ended_at: float


class PassTimer:
    """Wraps the call to llama.cpp, and records each pass, whether it is for the target or for the draft model."""

    def __init__(self) -> None:
        self.passes: list[ForwardPass] = []

    def patched(self) -> AbstractContextManager[object]:
        forward = Llama._forward

        def timed(llama: Llama, context: Any, batch: Any) -> None:
            began_at = time.perf_counter()
            forward(llama, context, batch)
            self.passes.append(ForwardPass(began_at, time.perf_counter()))

        return patch.object(Llama, "_forward", timed)


def best_bare_pass_s(timer: PassTimer, server_cores: list[int]) -> float:
    """Times passes of one row while the daemon is idle."""
    with pinned(server_cores):
        path = pull(DEFAULT_TARGET, TARGET_QUANT)
        llama = Llama(path, cache_tokens=256, sequences=1, batch_rows=128, threads=len(server_cores))
        with closing(llama):
            context = BARE_POSITIONS.start
            llama.decode([100] * context, range(context), [[0]] * context, [False] * context)
            timer.passes.clear()
            for position in BARE_POSITIONS:
                llama.decode([100], [position], [[0]], [True])
    return min(each.ended_at - each.began_at for each in timer.passes)


def time_reply(timer: PassTimer, address: str, seed: int, flags: list[str]) -> list[ForwardPass]:
    settings = [f"--max-tokens={MAX_TOKENS}", f"--seed={seed}", f"--temperature={TEMPERATURES[seed % 2]}"]
    command = [*EDGESPEC, "generate", load_prompts(None)[seed].text, f"--server={address}", *settings, *flags]
    timer.passes.clear()
    subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return timer.passes[PREFILL_PASSES:]


def measure(timer: PassTimer, address: str, clients: dict[str, list[str]], bare_pass_s: Callable[[], float]) -> None:
    ratios = []
    for name, flags in clients.items():
        outside_s = 0.0
        total_s = 0.0
        for seed in range(PROMPTS):
            passes = time_reply(timer, address, seed, flags)
            outside_s += sum(later.began_at - earlier.ended_at for earlier, later in pairwise(passes))
            total_s += passes[-1].began_at - passes[0].began_at
            if name == PLAIN:
                token_s = fmean(later.began_at - earlier.began_at for earlier, later in pairwise(passes))
                ratios.append(token_s / bare_pass_s())
        print(f"{name}: {outside_s / total_s:.1%} of the time is outside the forward passes")
    print(f"with {PLAIN}, a token takes {median(ratios):.2f}x the best bare pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-core", action="store_true", help="pin the daemon to one core, and add a device")
    one_core = parser.parse_args().one_core
    server_cores = cores()[:1] if one_core else cores()
    client_cores = cores()[-1:] if one_core else cores()
    timer = PassTimer()
    serve = Daemon.serve

    def run_clients(address: str) -> None:
        try:
            with pinned(client_cores):
                clients = CLIENTS | DEVICE if one_core else CLIENTS
                measure(timer, address, clients, lambda: best_bare_pass_s(timer, server_cores))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def start_clients(address: str) -> None:
        threading.Thread(target=run_clients, args=(address,)).start()

    with (
        pinned(server_cores),
        timer.patched(),
        patch.object(Daemon, "serve", lambda daemon, _on_ready: serve(daemon, start_clients)),
        patch.object(sys, "argv", ["edgespec", *serve_arguments(DEFAULT_TARGET)]),
    ):
        cli.main()


if __name__ == "__main__":
    main()
