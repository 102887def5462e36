"""Measures SmolVLM-500M on scikit-image's pictures. Install that package first."""

import argparse

from benchmarks.images import drafters, speed
from edgespec.bench.machine import cpu_name
from edgespec.bench.peer import identify_all


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("speed", help=speed.__doc__).add_argument("--peer", required=True, help="llama-server's path")
    parts.add_parser("acceptance", help=drafters.print_acceptance.__doc__)
    parts.add_parser("devices", help=drafters.print_speeds.__doc__)
    arguments = parser.parse_args()

    if arguments.part == "speed":
        speed.run(identify_all([arguments.peer])[0])
    elif arguments.part == "acceptance":
        drafters.print_acceptance()
    else:
        drafters.print_speeds()
    print(f"\nMeasured on {cpu_name()}.")


if __name__ == "__main__":
    main()
