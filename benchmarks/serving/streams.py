"""Gives edgespec's users and its peers' the same form, so that one measurement serves for all."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from edgespec import Client
from edgespec.bench import peer
from edgespec.bench.peer import Peer, PeerModels
from edgespec.bench.peer_settings import Setting
from edgespec.bench.processes import ServerProcess
from edgespec.bench.runs import Case
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import stream_http_token_counts, stream_token_counts
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import TARGET_QUANT, pull

DRAFTER = f"{DEFAULT_DRAFTER}+ngram"
LINK = "rtt=20ms"
MAX_TOKENS = 64
# The rows for plain HTTP clients of a daemon that does not run its draft model, and of one that does.
DRAFTING_OFF = "edgespec, server drafting off"
PLAIN_CLIENTS = "edgespec"

# Streams the reply to a case, as the number of tokens in each chunk. Closing the generator cancels the reply.
User = Callable[[Case], Generator[int, None, None]]


def device_user(client: Client, **settings: Any) -> User:
    return partial(stream_token_counts, client, **settings)


def http_user(server: ServerProcess) -> User:
    return partial(stream_http_token_counts, server.http_url)


@contextmanager
def peer_users(testbed: Testbed, rival: Peer, setting: Setting, slots: int, context: int) -> Iterator[list[User]]:
    """Runs a peer with `setting`, and yields a user for each of its slots."""
    models = PeerModels(pull(DEFAULT_TARGET, TARGET_QUANT), DEFAULT_DRAFTER)
    cache_tokens = slots * context
    with peer.serving(rival, models, setting, cores=testbed.server_cores, cache_tokens=cache_tokens, slots=slots) as up:
        yield [partial(peer.stream_token_counts, up.address, slot) for slot in range(slots)]
