"""Loads the daemon with replayed devices. The exit status is 1 if a token is wrong or a call ends unexpectedly."""

import argparse
import asyncio
import sys

from benchmarks.load.experiments import ceiling, churn, overload
from benchmarks.load.rig import running_daemon
from benchmarks.load.synthetic import HINTS_PER_MESSAGE
from edgespec.cli.options import SHOW_DEFAULT, add_subcommand


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.set_defaults(pace="curve")
    commands = parser.add_subparsers(required=True)

    add = add_subcommand(commands, "overload", overload).add_argument
    add("--seconds", type=float, default=10.0, help=f"how long to measure each load {SHOW_DEFAULT}")

    add = add_subcommand(commands, "churn", churn).add_argument
    add("--minutes", type=float, default=20.0, help=f"how long to run {SHOW_DEFAULT}")

    add = add_subcommand(commands, "ceiling", ceiling).add_argument
    add("--seconds", type=float, default=10.0, help=f"how long to measure {SHOW_DEFAULT}")
    add("--devices", type=int, default=32, help=f"the number of devices {SHOW_DEFAULT}")
    add("--per-message", type=int, default=HINTS_PER_MESSAGE, help=f"the hints in each message {SHOW_DEFAULT}")
    add(
        "--pace",
        choices=("idle", "instant"),
        default="idle",
        help=f"end each step once the daemon has read all hints, or at once {SHOW_DEFAULT}",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with running_daemon(arguments.pace) as rig:
        expected_outcomes = asyncio.run(arguments.action(rig, arguments))
    counts = rig.tally.counts
    outcomes = rig.tally.outcomes
    print(f"{counts['tokens']} tokens checked, {counts['wrong']} commits wrong; calls ended {dict(outcomes)}")
    if counts["wrong"] or not counts["tokens"] or outcomes.keys() - expected_outcomes:
        sys.exit(1)


if __name__ == "__main__":
    main()
