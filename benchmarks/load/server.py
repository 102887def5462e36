"""The daemon as `edgespec serve` makes it by default, but for the synthetic target."""

import argparse
import gc
import sys

from benchmarks.load.synthetic import CURVE, MODEL, Target
from edgespec.chat.vocabulary import Vocabulary
from edgespec.cli import serve
from edgespec.schedulers.registry import load_policy
from edgespec.server.daemon import Daemon, NetworkSettings
from edgespec.server.logs import log_as_json
from edgespec.verifier.admission import Admission
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier

CELLS, SEQUENCES = 65536, 96


def main():
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    defaults = parser.parse_args([])
    pieces = [b" %x" % token for token in range(MODEL.vocabulary_size)]
    verifier = Verifier(
        MODEL,
        Vocabulary(pieces, pieces, frozenset()),
        CURVE,
        Planner(load_policy(defaults.policy, {})),
        cache_tokens=CELLS,
        sequences=SEQUENCES,
        admission=Admission(defaults.queue, defaults.device_replies),
    )
    network = NetworkSettings(
        ("127.0.0.1", 0), metrics=("127.0.0.1", 0), drain_s=0, device_replies=defaults.device_replies
    )
    log_as_json(defaults.log_level)
    gc.freeze()
    daemon = Daemon(verifier, Target(sys.argv[1]), lambda request: request, network)
    daemon.serve(lambda address: print(address, flush=True))


if __name__ == "__main__":
    main()
