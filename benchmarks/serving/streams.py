"""Gives edgespec's users and llama-server's the same form, so that one measurement serves for both."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from edgespec import Client
from edgespec.bench import peer
from edgespec.bench.runs import Case
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import stream_token_counts
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import TARGET_QUANT, pull

DRAFTER = f"{DEFAULT_DRAFTER}+ngram"
LINK = "rtt=20ms"
MAX_TOKENS = 64

# Streams the reply to a case, as the number of tokens in each chunk. Closing the generator cancels the reply.
User = Callable[[Case], Generator[int, None, None]]


def edgespec_user(client: Client, **settings: Any) -> User:
    return partial(stream_token_counts, client, **settings)


@contextmanager
def peer_users(testbed: Testbed, program: str, setting: str, slots: int, context: int) -> Iterator[list[User]]:
    """Runs llama-server with the flags in `setting`, and yields a user for each of its slots."""
    target = pull(DEFAULT_TARGET, TARGET_QUANT)
    with peer.serving(
        program, target, setting, cores=testbed.server_core, cache_tokens=slots * context, slots=slots
    ) as server:
        yield [partial(peer.stream_token_counts, server.address, slot) for slot in range(slots)]
