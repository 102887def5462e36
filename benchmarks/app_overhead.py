"""Measures what `edgespec app` adds to the time of a reply, and the app's memory. It needs Linux and two cores.

The same replies are streamed from one daemon, in turn through the Python API and through the app's HTTP API. A shared
machine's speed drifts by more than the app costs, so the cost is also measured in two ways that drift hardly affects:

- Waiting: how much longer the HTTP client waited than the app's own client did, within the same reply.
- Work: the app's extra CPU time, as if all of it delayed the reply.
"""

import argparse
import time
from statistics import fmean, quantiles
from typing import NamedTuple

import psutil

from edgespec.bench.chat_api import post_chat, read_events
from edgespec.bench.machine import peak_memory_bytes, process_cpu_s
from edgespec.bench.processes import EDGESPEC, ServerProcess, listening
from edgespec.bench.runs import Case
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE, time_reply
from edgespec.device.sync import Client
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.sim.prompts import load_prompts

MAX_TOKENS = 64


class Overhead(NamedTuple):
    """What the app added to one reply. `waiting` and `work` are fractions of the reply's time."""

    time_ratio: float
    waiting: float
    work: float


def time_over_http(url: str, case: Case) -> tuple[float, float]:
    """Returns the seconds that the reply took for the HTTP client, and for the app's own client."""
    began_at = time.monotonic()
    with post_chat(url, case, stream=True, edgespec=True) as response:
        progress = [event["edgespec"] for event in read_events(response) if "edgespec" in event]
    outer_s = time.monotonic() - began_at
    totals = progress[-1]
    later_tokens = totals["tokens"] - next(each["tokens"] for each in progress if each["tokens"])
    inner_s = totals["ttft_s"] + later_tokens / totals["tokens_per_s"]
    return outer_s, inner_s


def measure_overhead(client: Client, app: ServerProcess, case: Case) -> Overhead:
    began_at = time.monotonic()
    cpu_before_s = time.process_time()
    time_reply(client, case)
    direct_s = time.monotonic() - began_at
    direct_cpu_s = time.process_time() - cpu_before_s

    cpu_before_s = process_cpu_s(app.pid)
    outer_s, inner_s = time_over_http(app.address, case)
    app_cpu_s = process_cpu_s(app.pid) - cpu_before_s
    return Overhead(outer_s / direct_s, outer_s / inner_s - 1, (app_cpu_s - direct_cpu_s) / direct_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafter", default=f"{DEFAULT_DRAFTER}+ngram", help="default: %(default)s")
    parser.add_argument("--count", type=int, default=10, help="the number of built-in prompts (default: %(default)s)")
    arguments = parser.parse_args()

    prompts = load_prompts(None)[: arguments.count]
    cases = [Case(prompt.text, seed, DEFAULT_TEMPERATURE, MAX_TOKENS) for seed, prompt in enumerate(prompts)]
    with Testbed() as testbed:
        server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off")
        flags = [f"--server={server.address}", "--listen=127.0.0.1:0", f"--drafter={arguments.drafter}"]
        app = testbed.enter_context(listening([*EDGESPEC, "app", *flags], testbed.device_cores))
        client = testbed.connect(server, arguments.drafter, link=None)
        overheads = [measure_overhead(client, app, case) for case in cases]
        pids = [app.pid, *(child.pid for child in psutil.Process(app.pid).children())]
        peaks_mb = [peak_memory_bytes(pid) / 1e6 for pid in pids]

    low, median, high = quantiles(overhead.time_ratio for overhead in overheads)
    waiting = fmean(overhead.waiting for overhead in overheads)
    work = fmean(overhead.work for overhead in overheads)
    parts = " + ".join(f"{peak:.0f}" for peak in peaks_mb)
    print(f"time through the app, as a ratio to the Python API: {median:.3f} (quartiles {low:.3f} to {high:.3f})")
    print(f"within a reply, the app adds {waiting:.2%} of waiting and {work:.2%} of work")
    print(f"peak memory of the app and its draft model's process: {parts} = {sum(peaks_mb):.0f} MB")


if __name__ == "__main__":
    main()
