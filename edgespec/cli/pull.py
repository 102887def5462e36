"""Fetch a model into the cache, converting it if need be, and print its path."""

import argparse

from edgespec.cli.options import MODEL_HELP
from edgespec.hub import DEFAULT_DRAFTER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"{MODEL_HELP}; or onnx:MODEL[:int8|int4], or qnn:MODEL[:int8|int4]"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.model.startswith(("onnx:", "qnn:")):
        from edgespec.draft_models.onnx.find import find_graph, find_static

        kind, _, model = arguments.model.partition(":")
        print(find_graph(model) if kind == "onnx" else find_static(model))
    else:
        from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull

        print(pull(arguments.model, DRAFTER_QUANT if arguments.model == DEFAULT_DRAFTER else TARGET_QUANT))
