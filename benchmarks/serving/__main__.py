"""The comparisons that `edgespec bench` leaves out. Each server has one core, and the devices the other."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.serving import devices, long, users
from benchmarks.serving.rig import Rig
from edgespec.bench.measure import cpu_name
from edgespec.sim.prompts import load_prompts

PARTS = {"users": users, "long": long, "devices": devices}

parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
parser.add_argument("part", choices=PARTS, help="; ".join(f"{name}: {each.__doc__}" for name, each in PARTS.items()))
parser.add_argument("prompts", type=Path, help="Spec-Bench, as JSON lines")
parser.add_argument("--peer", metavar="PATH", help="llama-server, for users and long")
options = parser.parse_args()
if options.part != "devices" and not options.peer:
    parser.error(f"{options.part} needs --peer")
prompts = load_prompts(options.prompts)
with ExitStack() as stack:
    PARTS[options.part].run(Rig(stack, options.peer), prompts)
print(f"\nMeasured on {cpu_name()}.")
