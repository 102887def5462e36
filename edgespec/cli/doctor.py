"""Check this machine, the server and the drafter, test whether drafting is faster here, and say what to do next."""

import argparse
import logging

from edgespec.cli.options import MODEL_HELP, add_client_arguments, client_options
from edgespec.core.errors import EdgespecError
from edgespec.doctor.checklist import Checklist


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_arguments(parser)
    parser.add_argument("--target", metavar="MODEL", help=f"check this target model in place of a server: {MODEL_HELP}")


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from edgespec.doctor.device import check_device
    from edgespec.doctor.machine import check_machine

    options = client_options(arguments)
    checklist = Checklist()
    # Whatever a client would log as a warning is a failed check here.
    log = logging.getLogger("edgespec")
    log.addHandler(checklist)
    log.propagate = False
    try:
        check_machine(checklist)
        if arguments.target:
            from edgespec.doctor.target import check_target  # This needs llama.cpp.

            check_target(checklist, arguments.target)
        else:
            asyncio.run(check_device(checklist, arguments.server, options))
    finally:
        log.removeHandler(checklist)
        log.propagate = True
    if checklist.failures:
        raise EdgespecError(f"{checklist.failures} of the checks failed; each says what to do")
