"""Runs one of the comparisons that `edgespec bench` leaves out. Each server has one core, and the devices the other."""

import argparse
from pathlib import Path

from benchmarks.serving import devices, long, users
from edgespec.bench.machine import cpu_name
from edgespec.bench.testbed import Testbed
from edgespec.sim.prompts import load_prompts

PARTS = {"users": users, "long": long, "devices": devices}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    part_help = " ".join(f"{name}: {module.__doc__.splitlines()[0]}" for name, module in PARTS.items())
    parser.add_argument("part", choices=PARTS, help=part_help)
    parser.add_argument("prompts", type=Path, help="Spec-Bench, as JSON lines")
    parser.add_argument("--peer", metavar="PATH", help="the llama-server program, which users and long need")
    arguments = parser.parse_args()
    if arguments.part != "devices" and not arguments.peer:
        parser.error(f"{arguments.part} needs --peer")

    prompts = load_prompts(arguments.prompts)
    with Testbed() as testbed:
        if arguments.part == "devices":
            devices.run(testbed, prompts)
        else:
            PARTS[arguments.part].run(testbed, prompts, arguments.peer)
    print(f"\nMeasured on {cpu_name()}.")


if __name__ == "__main__":
    main()
