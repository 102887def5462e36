"""Measures the live speed on the editing and quoting prompts, with a daemon on one core and a device on another."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.learning.tasks import DATA_HELP, MAX_TOKENS, REPORTED_SAMPLE, make_prompts
from edgespec.bench.runs import BenchRun, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE, speed_ratios, take_turns, time_reply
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
            ratios = speed_ratios(runs, results[BASELINE])
            yield [task, name, f"{speed:.1f}", f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning.live", description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--link", default="rtt=20ms", help="the link to emulate (default: %(default)s)")
    arguments = parser.parse_args()

    with Testbed() as testbed:
        server = testbed.serve(DEFAULT_TARGET)
        plain_client = testbed.connect(server, "none", arguments.link)
        drafting_client = testbed.connect(server, f"{DEFAULT_DRAFTER}+ngram", arguments.link)
        contenders = {
            BASELINE: partial(time_reply, plain_client, server_lookup=False),
            "the server's lookup": partial(time_reply, plain_client),
            "model+ngram": partial(time_reply, drafting_client),
        }
        columns = ("task", "drafter", "tokens/s", "against no drafter (range)")
        print_table(columns, measure_tasks(contenders, arguments.data))


if __name__ == "__main__":
    main()
