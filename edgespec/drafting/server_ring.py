"""Which server a device uses, and which it tries next: logic with no I/O or clock, for the client and the simulator.

A device ranks the announced servers once, and keeps them in a ring. retry.py decides when it moves on to the next.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from operator import itemgetter
from random import Random
from typing import Generic, TypeVar

CONNECT_TIMEOUT_S = 5.0
# During a call, a ping goes out this often. The call is broken if nothing at all comes back within the ping timeout.
PING_PERIOD_S = 2.0
_PING_TIMEOUT_S = 3.0
_MAX_PING_TIMEOUT_S = 24.0

Server = TypeVar("Server")


def least_loaded_first(announced: Iterable[tuple[Server, float, float]], rng: Random) -> list[Server]:
    """Ranks servers, each of which comes with its running and its waiting replies."""
    # The random part keeps devices that start together from all choosing the same server.
    loads = [(running + 2 * waiting + rng.random(), server) for server, running, waiting in announced]
    return [server for _, server in sorted(loads, key=itemgetter(0))]


class ServerRing(Generic[Server]):
    def __init__(self, servers: Iterable[Server]) -> None:
        # The current server comes first, and the others follow in the order in which they will be tried.
        self.servers = deque(servers)
        self.ping_timeout_s = _PING_TIMEOUT_S

    def refresh(self, available: Sequence[Server]) -> None:
        """Puts newly discovered servers next in line, and drops those that have gone. The current server stays."""
        current, *others = self.servers
        new = [server for server in available if server not in self.servers]
        remaining = [server for server in others if server in available]
        self.servers = deque([current, *new, *remaining])

    def move_on(self) -> None:
        """Switches to the next server. It also doubles the ping timeout, in case the link is slow and not dead."""
        self.servers.rotate(-1)
        self.ping_timeout_s = min(2 * self.ping_timeout_s, _MAX_PING_TIMEOUT_S)

    def reset_ping_timeout(self) -> None:
        self.ping_timeout_s = _PING_TIMEOUT_S
