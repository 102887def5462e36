"""Prints what the app backend adds to a reply's time, and the agent's memory. Needs Linux and two cores.

The same replies are streamed in turn through `edgespec app` and through the Python API, from one daemon. A host's speed
drifts by more than the backend costs, so the cost is also taken within each reply: the time that its HTTP client waited
beyond what the backend's own client did, and the further processor time, as if all of it were taken from the reply.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

import edgespec
from edgespec.bench.processes import child, daemon, pin
from edgespec.cli.options import cores
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.sim.prompts import load_prompts

TOKENS = 64


def over_http(url, text, seed):
    """The seconds that the reply took, and those that the backend's own client saw."""
    body = {"messages": [{"role": "user", "content": text}], "seed": seed, "max_tokens": TOKENS}
    data, began = json.dumps(body | {"stream": True, "edgespec": True}).encode(), time.monotonic()
    with build_opener(ProxyHandler({})).open(f"{url}/v1/chat/completions", data) as answer:
        chunks = [json.loads(line[6:]) for line in answer if line.startswith(b"data: {")]
    seconds, last = time.monotonic() - began, [each["edgespec"] for each in chunks if "edgespec" in each][-1]
    return seconds, last["ttft_s"] + (last["tokens"] - 1) / last["tokens_per_s"]


def processor_s(process):
    return sum(process.cpu_times()[:2])


def peak_mb(process):
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafter", default=f"{DEFAULT_DRAFTER}+ngram")
    parser.add_argument("--count", type=int, default=10, help="of the built-in prompts")
    options = parser.parse_args()
    server_core = cores()[:1]
    pin(cores()[-1:])
    with daemon(DEFAULT_TARGET, server_core, "--cache-tokens=4096") as (address, _):
        command = [sys.executable, "-m", "edgespec", "app", "--server", address, "--listen=127.0.0.1:0"]
        with (
            child([*command, "--drafter", options.drafter], cores(), subprocess.PIPE, None) as process,
            edgespec.connect(address, drafter=options.drafter) as client,
        ):
            url, app, own = process.stdout.readline().split()[-1], psutil.Process(process.pid), psutil.Process()
            ratios, waits, shares = [], [], []
            for seed, prompt in enumerate(load_prompts(None)[: options.count]):
                began, spent = time.monotonic(), processor_s(own)
                list(client.generate(prompt.text, seed=seed, max_tokens=TOKENS))
                direct_s, direct_spent, spent = time.monotonic() - began, processor_s(own) - spent, processor_s(app)
                outer_s, inner_s = over_http(url, prompt.text, seed)
                ratios.append(outer_s / direct_s)
                waits.append(outer_s / inner_s - 1)
                shares.append((processor_s(app) - spent - direct_spent) / direct_s)
            peaks = [peak_mb(each) for each in (app, *app.children())]
    low, median, high = statistics.quantiles(ratios)
    print(f"time through the backend, over that through the API: {median:.3f} (quartiles {low:.3f} to {high:.3f})")
    print(
        f"within a reply, it adds {statistics.fmean(waits):.2%} of waiting and {statistics.fmean(shares):.2%} of work"
    )
    print(f"peak memory: {' + '.join(f'{each:.0f}' for each in peaks)} = {sum(peaks):.0f} MB, for backend and drafter")


if __name__ == "__main__":
    main()
