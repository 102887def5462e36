"""Seeded fault runs: `python -m tests.faults 10000`, or `python -m tests.faults --seed 7` to replay one."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from edgespec.bench.machine import cores
from edgespec.cli.options import whole
from tests.faults.run import prepare


def attempt(seed):
    try:
        return prepare(seed).finish()
    except Exception as error:
        print(f"{error!r:.100}; replay it with `python -m tests.faults --seed {seed}`", flush=True)
        return Counter({"FAILED seeds": 1})


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("count", type=whole(1, 10**7), nargs="?", default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=whole(0, 10**12), default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="runs only this one, and shows where it fails")
    arguments = parser.parse_args()
    began_at = time.monotonic()
    if arguments.seed is None:
        seeds = range(arguments.first, arguments.first + arguments.count)
        with ProcessPoolExecutor(len(cores())) as pool:
            counts = sum(pool.map(attempt, seeds, chunksize=25), Counter())
    else:
        counts = prepare(arguments.seed).finish()
    for name, count in sorted(counts.items()):
        print(f"{count:9,} {name}")
    print(f"in {time.monotonic() - began_at:.0f} s")
    sys.exit("FAILED seeds" in counts)


if __name__ == "__main__":
    main()
