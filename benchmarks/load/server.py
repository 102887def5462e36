"""Runs the daemon with the default settings of `edgespec serve`, and with the synthetic target."""

import argparse

from benchmarks.load.synthetic import CURVE, MODEL, PACES, SyntheticTarget
from edgespec.bench.processes import READY
from edgespec.chat.vocabulary import Vocabulary
from edgespec.cli import serve
from edgespec.runtime.logs import log_as_json
from edgespec.schedulers.registry import load_policy
from edgespec.server.assembly import ServedTarget, VerifierSettings, assemble_daemon
from edgespec.server.daemon import NetworkSettings
from edgespec.verifier.verifier import _refuse_grammar

CACHE_TOKENS = 65536
SEQUENCES = 96
ANY_FREE_PORT = ("127.0.0.1", 0)


def serve_defaults() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return parser.parse_args([])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load.server", description=__doc__)
    parser.add_argument("pace", choices=PACES, help="when the target ends a step")
    arguments = parser.parse_args()

    pieces = [b" %x" % token for token in range(MODEL.vocabulary_size)]
    served = ServedTarget(
        model=MODEL,
        target=SyntheticTarget(arguments.pace),
        vocabulary=Vocabulary(pieces, pieces, frozenset()),
        curve=CURVE,
        encode=lambda request: request,  # The devices send token ids.
        grammars=_refuse_grammar,
        cache_tokens=CACHE_TOKENS,
        sequences=SEQUENCES,
    )
    defaults = serve_defaults()
    settings = VerifierSettings(load_policy(defaults.policy, {}), defaults.policy, defaults.queue)
    network = NetworkSettings(ANY_FREE_PORT, metrics=ANY_FREE_PORT, drain_s=0, device_replies=defaults.device_replies)
    log_as_json(defaults.log_level)
    assemble_daemon(served, settings, network).serve(lambda address: print(READY + address, flush=True))


if __name__ == "__main__":
    main()
