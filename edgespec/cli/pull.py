"""Download a model into the cache, converting it if need be, and print its path."""

import argparse
from pkgutil import resolve_name

from edgespec.cli.options import MODEL_HELP
from edgespec.draft_models.kinds import KINDS, kind_of
from edgespec.hub import DEFAULT_DRAFTER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    other_forms = ", or ".join(kind.usage for kind in KINDS if kind.fetch)
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; or {other_forms}")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.hub.links import short_name
    from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull

    name = arguments.model
    kind = kind_of(name)
    if kind.fetch:
        fetch = resolve_name(kind.fetch)
        print(fetch(kind.model_name(name)))
    else:
        default_quant = DRAFTER_QUANT if short_name(name) == DEFAULT_DRAFTER else TARGET_QUANT
        print(pull(name, default_quant))
