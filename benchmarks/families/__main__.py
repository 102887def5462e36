"""Measures draft models of another family than their target's: how often they are right, and what they gain live."""

import argparse
import sys
from pathlib import Path

from benchmarks.families import acceptance, speed
from edgespec.bench.cases import load_short_texts
from edgespec.bench.machine import cpu_name
from edgespec.cli.options import PROMPTS_HELP, SHOW_DEFAULT, whole
from edgespec.core.errors import EdgespecError
from edgespec.hub import DEFAULT_TARGET

STUDIES = {"acceptance": acceptance.report, "device": speed.report_device, "server": speed.report_server}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("study", choices=STUDIES, help="first guesses, or the speed with the draft model on a device or on the server")
    add("drafters", nargs="+", metavar="DRAFTER", help="a draft model, with any vocabulary")
    add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"the target model {SHOW_DEFAULT}")
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 10_000), default=12, help=f"the most prompts to use {SHOW_DEFAULT}")
    add("--tokens", type=whole(2, 512), default=64, help=f"the longest reply {SHOW_DEFAULT}")
    arguments = parser.parse_args()

    texts = load_short_texts(arguments.prompts, arguments.count)
    print(f"{arguments.target} on {cpu_name()}\n")
    STUDIES[arguments.study](arguments.target, arguments.drafters, texts, arguments.tokens)


if __name__ == "__main__":
    try:
        main()
    except EdgespecError as error:
        sys.exit(str(error))
