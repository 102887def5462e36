"""The `edgespec` command. This package parses arguments and prints, and the packages below it do the work.

Each command is a module whose docstring is its help text, with the functions `add_arguments` and `run`. A command
imports numpy, gRPC and the like only once it runs, so that `--help` is quick and works without the optional extras.
"""

import argparse
import io
import logging
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from edgespec.cli import app, bench, demo, doctor, generate, memory, pair, profile, pull, sample, serve, sim, top, wisv
from edgespec.core.errors import EdgespecError, UsageError

_DESCRIPTION = "Speculative decoding across a network: phones draft tokens, and an edge server verifies them."
_COMMANDS = {
    "demo": demo,
    "pull": pull,
    "serve": serve,
    "pair": pair,
    "sample": sample,
    "top": top,
    "generate": generate,
    "app": app,
    "memory": memory,
    "doctor": doctor,
    "profile": profile,
    "bench": bench,
    "sim": sim,
    "wisv": wisv,
}
# What a shell reports for a program that these signals killed.
_SIGINT_STATUS = 130
_SIGPIPE_STATUS = 141


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, where argparse would print the whole usage."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="edgespec", description=_DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("edgespec"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
    return parser


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    logging.basicConfig(format="edgespec: %(message)s")
    try:
        arguments = make_parser().parse_args()
        _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_SIGPIPE_STATUS)
    except (EdgespecError, OSError) as error:
        print("edgespec:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        # A download or a model load on another thread cannot be interrupted, and is safe to abandon.
        os._exit(_SIGINT_STATUS)
