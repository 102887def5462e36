"""Speed on the editing and quoting prompts, live: a daemon on one core and a device on another, over a shaped link."""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import edgespec
from benchmarks.learning.tasks import MAX_TOKENS, prompts
from edgespec.bench.processes import daemon, pin
from edgespec.cli.options import cores
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

# (drafter, whether the server looks up)
SETUPS = {
    "no drafter": ("none", False),
    "the server's lookup": ("none", True),
    "model+ngram": (f"{DEFAULT_DRAFTER}+ngram", True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with spec_bench.jsonl and humaneval.jsonl")
    parser.add_argument("--link", default="rtt=20ms")
    options = parser.parse_args()

    server_core = cores()[:1]
    pin(cores()[-1:])
    with ExitStack() as stack:
        address, _ = stack.enter_context(daemon(DEFAULT_TARGET, server_core, "--cache-tokens=4096"))
        clients = {
            drafter: stack.enter_context(edgespec.connect(address, drafter=drafter, link=options.link))
            for drafter in {drafter for drafter, _ in SETUPS.values()}
        }
        for task in ("edit", "quote"):
            speeds: dict[str, list[float]] = {name: [] for name in SETUPS}
            for seed, text in enumerate(prompts(options.data, 1)[task]):
                for name, (drafter, lookup) in SETUPS.items():
                    reply = clients[drafter].generate(text, seed=seed, max_tokens=MAX_TOKENS, server_lookup=lookup)
                    list(reply)
                    speeds[name].append(reply.totals.tokens_per_s)
            for name, each in speeds.items():
                ratios = [ours / alone for ours, alone in zip(each, speeds["no drafter"], strict=True)]
                spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {task} | {name} | {statistics.median(each):.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
