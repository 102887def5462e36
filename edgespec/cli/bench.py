"""Measure one user's tokens per second against llama-server's, with each server on one core."""

import argparse
from pathlib import Path

from edgespec.cli.options import DRAFTER_HELP, MODEL_HELP, PROMPTS_HELP, whole
from edgespec.core.errors import needs_extra
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer", metavar="PATH|URL", help="a llama-server program to start, or one that runs the same file already")
    add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"{MODEL_HELP} (default: %(default)s)")
    add("--drafter", default=f"{DEFAULT_DRAFTER}+ngram", help=DRAFTER_HELP)
    add("--link", action="append", help="may be repeated (default: rtt=20ms, rtt=50ms and rtt=150ms)")
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 1000), metavar="N", help="how many prompts (default: 12)")
    add("--max-tokens", type=whole(2, 2048), default=64, metavar="N", help="default: %(default)s")
    add("--quick", action="store_true", help="6 prompts, each at one temperature, and one drafter setting for the peer")
    add("--out", type=Path, default="edgespec-bench.jsonl", metavar="FILE", help="saves each run, and resumes")
    add("--profiles", type=Path, metavar="DIR", help="only measure both models' cost curves, and save them as profiles")


def run(arguments: argparse.Namespace) -> None:
    with needs_extra("server"):
        import grpc  # noqa: F401
        import llama_cpp  # noqa: F401
    from edgespec.bench.measure import measure
    from edgespec.bench.profiles import save_profiles
    from edgespec.bench.runs import table

    print(save_profiles(arguments) if arguments.profiles else table(measure(arguments)))
