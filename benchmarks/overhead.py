"""Prints the part of a daemon's step that is outside llama.cpp's forward pass, for one user who drafts.

That is the time between the starts of two passes, less the processor time of the first. So it has the messages that are
handled during a pass. The daemon runs in this process, on one core, and the device on another.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from itertools import pairwise
from statistics import fmean

import llama_cpp.llama_cpp as lib

from edgespec.bench.processes import pin
from edgespec.cli import main
from edgespec.cli.options import cores
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.server.daemon import Daemon
from edgespec.sim.prompts import load_prompts

decode, serve, passes = lib.llama_decode, Daemon.serve, []
server_core, device_core = cores()[:1], cores()[-1:]


def timed(context, batch):
    began_at, used_s = time.perf_counter(), time.thread_time()
    status = decode(context, batch)
    passes.append((began_at, time.thread_time() - used_s))
    return status


def ask(address):
    pin(device_core)
    try:
        for drafter in ("none", f"{DEFAULT_DRAFTER}+ngram"):
            steps = []
            for seed, prompt in enumerate(load_prompts(None)[:6]):
                flags = f"--server={address} --drafter={drafter} --link=rtt=20ms --max-tokens=96 --seed={seed}"
                command = [sys.executable, "-m", "edgespec", "generate", prompt.text, *flags.split()]
                passes.clear()
                subprocess.run([*command, f"--temperature={seed % 2 * 0.7}"], check=True, capture_output=True)
                # The first passes read the prompt.
                steps += [(end - start, inside_s) for (start, inside_s), (end, _) in pairwise(passes[4:])]
            step_s, inside_s = map(fmean, zip(*steps, strict=True))
            print(f"{drafter}: {1e3 * (step_s - inside_s):.2f} of {1e3 * step_s:.1f} ms, {1 - inside_s / step_s:.1%}")
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


lib.llama_decode = timed
Daemon.serve = lambda daemon, _: serve(daemon, lambda address: threading.Thread(target=ask, args=[address]).start())
pin(server_core)
sys.argv[1:] = f"serve --target={DEFAULT_TARGET} --listen=127.0.0.1:0 --log-level=warning --cache-tokens=4096".split()
main()
