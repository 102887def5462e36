"""Both servers behind one form. A user is a function from a case to its chunks, each as a count of tokens."""

import json
from contextlib import contextmanager
from functools import partial

import edgespec
from edgespec.bench import peer
from edgespec.bench.processes import daemon, pin
from edgespec.cli.options import cores
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import TARGET_QUANT, pull

DRAFTER, LINK, TOKENS = f"{DEFAULT_DRAFTER}+ngram", "rtt=20ms", 64
TEMPERATURES = (0.0, 0.7)


class Rig:
    def __init__(self, stack, program):
        self._stack, self._program, self._core = stack, program, cores()[:1]
        self.target = pull(DEFAULT_TARGET, TARGET_QUANT)
        pin(cores()[-1:])

    def serve(self, *flags, cache=4096):
        return self._stack.enter_context(daemon(DEFAULT_TARGET, self._core, f"--cache-tokens={cache}", *flags))[0]

    def client(self, address, drafter, link=LINK):
        """Each has a prompt cache of its own."""
        return self._stack.enter_context(edgespec.connect(address, drafter=drafter, link=link))

    @contextmanager
    def peer(self, setting, slots, context):
        """Yields a user for each slot."""
        with peer.started(self._program, self.target, None, self._core, slots * context, setting, slots) as (url, _):
            yield [partial(_peer_chunks, url, slot) for slot in range(slots)]


def generate(client, case, **settings):
    return client.generate(
        case.text, seed=case.seed, temperature=case.temperature, max_tokens=case.max_tokens, **settings
    )


def user(client, **settings):
    return lambda case: (len(chunk.tokens) for chunk in generate(client, case, **settings) if chunk.tokens)


def _peer_chunks(url, slot, case):
    count = 0
    with peer.ask(url, case, id_slot=slot, stream=True, timings_per_token=True) as response:
        for line in response:
            if (
                line.startswith(b"data: {")
                and (total := json.loads(line[5:]).get("timings", {}).get("predicted_n", 0)) > count
            ):
                yield total - count
                count = total


def print_table(head, rows):
    print(f"\n| {' | '.join(map(str, head))} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
