"""Runs one of the comparisons that `edgespec bench` leaves out."""

import argparse
from pathlib import Path

from benchmarks.serving import devices, long, users
from edgespec.bench.machine import cpu_name
from edgespec.bench.peer import identify_all
from edgespec.bench.testbed import Testbed
from edgespec.sim.prompts import load_prompts

PARTS = {"users": users, "long": long, "devices": devices}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    part_help = " ".join(f"{name}: {module.__doc__.splitlines()[0]}" for name, module in PARTS.items())
    add("part", choices=PARTS, help=part_help)
    add("prompts", type=Path, help="Spec-Bench, as JSON lines")
    add("--peer", action="append", default=[], metavar="PATH", help="for users and long, as in `edgespec bench`")
    add("--one-core", action="store_true", help="pin each server to one core, and add devices that draft on another")
    arguments = parser.parse_args()

    prompts = load_prompts(arguments.prompts)
    peers = identify_all(arguments.peer)
    one_core = arguments.one_core or arguments.part == "devices"
    with Testbed(all_cores=not one_core) as testbed:
        if arguments.part == "devices":
            devices.run(testbed, prompts)
        else:
            PARTS[arguments.part].run(testbed, prompts, peers)
        print(f"\nMeasured on {cpu_name()}. Cores for each server: {len(testbed.server_cores)}.")


if __name__ == "__main__":
    main()
