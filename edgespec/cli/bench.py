"""Benchmark one user's decoding speed against llama-server's and ik_llama.cpp's, with all cores and with one."""

import argparse
from pathlib import Path

from edgespec.cli.options import (
    DRAFTER_HELP,
    PROMPTS_HELP,
    SHOW_DEFAULT,
    add_target_argument,
    check_server_extra,
    whole,
)
from edgespec.hub import DEFAULT_DRAFTER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--peer",
        action="append",
        metavar="PATH|URL",
        help="the llama-server of llama.cpp or of ik_llama.cpp, or the URL of one with the same model; may be repeated",
    )
    add(
        "--cores",
        choices=("all", "one", "both"),
        default="both",
        help=f"give each server all cores, or one so that a device has another, or measure both {SHOW_DEFAULT}",
    )
    add_target_argument(parser)
    add("--drafter", default=f"{DEFAULT_DRAFTER}+ngram", help=f"{DRAFTER_HELP} {SHOW_DEFAULT}")
    add("--link", action="append", help="a link to emulate; may be repeated (default: rtt=20ms, rtt=50ms, rtt=150ms)")
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 1000), metavar="N", help="the number of prompts (default: 12)")
    add("--max-tokens", type=whole(2, 2048), default=64, metavar="N", help=f"the longest reply {SHOW_DEFAULT}")
    add("--quick", action="store_true", help="run 6 prompts at one temperature each, and one setting of each peer")
    add(
        "--out",
        type=Path,
        default="edgespec-bench.jsonl",
        metavar="FILE",
        help=f"save each run here, and resume from the runs that it holds {SHOW_DEFAULT}",
    )
    add("--profiles", type=Path, metavar="DIR", help="only measure both models' cost curves, and save them as profiles")


def run(arguments: argparse.Namespace) -> None:
    check_server_extra()
    if arguments.profiles:
        _save_profiles(arguments)
    else:
        _compare(arguments)


def _save_profiles(arguments: argparse.Namespace) -> None:
    from edgespec.bench.profiles import save_profiles

    for path in save_profiles(arguments.target, arguments.drafter, arguments.profiles):
        print(path)


def _compare(arguments: argparse.Namespace) -> None:
    from edgespec.bench.measure import BenchSettings, measure
    from edgespec.bench.summary import table

    settings = BenchSettings(
        target=arguments.target,
        drafter=arguments.drafter,
        peers=arguments.peer or (),
        cores=arguments.cores,
        links=arguments.link or (),
        prompts=arguments.prompts,
        count=arguments.count,
        max_tokens=arguments.max_tokens,
        quick=arguments.quick,
        out=arguments.out,
    )
    print(table(measure(settings)))
