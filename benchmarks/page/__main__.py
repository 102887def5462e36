"""Measures the chat page in Chromium, with the browser on one core and the daemon on another."""

import argparse
from pathlib import Path

from benchmarks.page import draft_model, speed, typing_ahead
from benchmarks.page.chromium import running_chromium
from edgespec.bench.machine import cpu_name
from edgespec.bench.testbed import Testbed
from edgespec.sim.prompts import load_prompts

PARTS = {"model": draft_model, "speed": speed, "typing": typing_ahead}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    part_help = " ".join(f"{name}: {module.__doc__.splitlines()[0]}" for name, module in PARTS.items())
    parser.add_argument("part", choices=PARTS, help=part_help)
    parser.add_argument("prompts", type=Path, help="Spec-Bench, as JSON lines")
    arguments = parser.parse_args()

    with Testbed() as testbed, running_chromium() as browser:
        PARTS[arguments.part].run(testbed, browser, load_prompts(arguments.prompts))
        print(f"\nMeasured on {cpu_name()}, in Chromium {browser.version}.")


if __name__ == "__main__":
    main()
