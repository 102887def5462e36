"""Measures the part of a daemon's step that is outside llama.cpp's forward pass, for one user.

That part is the time between the starts of two passes, less the CPU time of the first. So it includes the messages that
are handled during a pass. The daemon runs in this process, on one core, and the device runs on another.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

from llama_cpp import llama_cpp

from edgespec import cli
from edgespec.bench.machine import cores, pinned
from edgespec.bench.processes import EDGESPEC
from edgespec.bench.testbed import serve_arguments
from edgespec.bench.timing import TEMPERATURES
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.server.daemon import Daemon
from edgespec.sim.prompts import load_prompts

PROMPTS = 6
MAX_TOKENS = 96
# At most this many passes at the start of a reply prefill its prompt. They are left out.
PREFILL_PASSES = 4


class ForwardPass(NamedTuple):
    began_at: float
    cpu_s: float


class PassTimer:
    """Stands in for `llama_decode`, and records each call."""

    def __init__(self) -> None:
        self.passes: list[ForwardPass] = []
        self._decode = llama_cpp.llama_decode

    def __call__(self, context: Any, batch: Any) -> int:
        began_at = time.perf_counter()
        cpu_before_s = time.thread_time()
        status = self._decode(context, batch)
        self.passes.append(ForwardPass(began_at, time.thread_time() - cpu_before_s))
        return status


def print_overhead(timer: PassTimer, address: str, drafter: str) -> None:
    steps_s = []
    passes_s = []
    for seed, prompt in enumerate(load_prompts(None)[:PROMPTS]):
        flags = [f"--server={address}", f"--drafter={drafter}", "--link=rtt=20ms", f"--max-tokens={MAX_TOKENS}"]
        flags += [f"--seed={seed}", f"--temperature={TEMPERATURES[seed % 2]}"]
        timer.passes.clear()
        subprocess.run([*EDGESPEC, "generate", prompt.text, *flags], check=True, capture_output=True)
        for earlier, later in pairwise(timer.passes[PREFILL_PASSES:]):
            steps_s.append(later.began_at - earlier.began_at)
            passes_s.append(earlier.cpu_s)
    step_s = fmean(steps_s)
    outside_s = step_s - fmean(passes_s)
    print(f"{drafter}: {1e3 * outside_s:.2f} of {1e3 * step_s:.1f} ms, {outside_s / step_s:.1%}")


def run_device(timer: PassTimer, address: str, device_core: list[int]) -> None:
    """Generates the replies, and then stops the daemon."""
    try:
        with pinned(device_core):
            for drafter in ("none", f"{DEFAULT_DRAFTER}+ngram"):
                print_overhead(timer, address, drafter)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    timer = PassTimer()
    server_core = cores()[:1]
    device_core = cores()[-1:]
    serve = Daemon.serve

    def start_device(address: str) -> None:
        threading.Thread(target=run_device, args=(timer, address, device_core)).start()

    with (
        pinned(server_core),
        patch.object(llama_cpp, "llama_decode", timer),
        patch.object(Daemon, "serve", lambda daemon, _on_ready: serve(daemon, start_device)),
        patch.object(sys, "argv", ["edgespec", *serve_arguments(DEFAULT_TARGET)]),
    ):
        cli.main()


if __name__ == "__main__":
    main()
