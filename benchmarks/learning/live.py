"""Measures the live speed on the editing and quoting prompts."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.learning.tasks import DATA_HELP, MAX_TOKENS, REPORTED_SAMPLE, make_prompts
from edgespec.bench.runs import BenchRun, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE, describe_ratios, take_turns, time_http_reply, time_reply
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

TASKS = ("edit", "quote")
BASELINE = "no drafter"


def measure_tasks(contenders: Mapping[str, Callable[[Case], BenchRun]], data: Path) -> Iterator[list[str]]:
    """Yields the rows of the table."""
    prompts = make_prompts(data, REPORTED_SAMPLE)
    for task in TASKS:
        cases = [Case(text, seed, DEFAULT_TEMPERATURE, MAX_TOKENS) for seed, text in enumerate(prompts[task])]
        results = take_turns(contenders, cases)
        for name, runs in results.items():
            speed = median(run.tokens_per_s for run in runs)
            yield [task, name, f"{speed:.1f}", describe_ratios(runs, results[BASELINE])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.live", description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--one-core", action="store_true", help="pin the daemon to one core, and add a device")
    parser.add_argument("--link", default="rtt=20ms", help="the device's link (default: %(default)s)")
    arguments = parser.parse_args()

    with Testbed(all_cores=not arguments.one_core) as testbed:
        server = testbed.serve(DEFAULT_TARGET)
        lookup_server = testbed.serve(DEFAULT_TARGET, "--server-drafting=off")
        contenders = {
            BASELINE: partial(time_reply, testbed.connect(lookup_server, "none", None), server_lookup=False),
            "the server's lookup": partial(time_http_reply, lookup_server.http_url),
            "its lookup and draft model": partial(time_http_reply, server.http_url),
        }
        if arguments.one_core:
            device = testbed.connect(server, f"{DEFAULT_DRAFTER}+ngram", arguments.link)
            contenders["those and a device"] = partial(time_reply, device)
        columns = ("task", "drafter", "tokens/s", "against no drafter (range)")
        print_table(columns, measure_tasks(contenders, arguments.data))


if __name__ == "__main__":
    main()
