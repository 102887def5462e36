"""Decides what a device does when a call ends before its reply does: a state machine with no I/O or clock.

The real client, the simulator and the fault runs all use it. The rules are:

    How the call ended                    What comes next
    The link broke, or the server went    Resume on the same server, if this is the first such break or a commit has
    away                                  come since the last one. Otherwise move on to the next server.
    A lockstep draft came too late        The same, but with no wait before the first try, since the server is there.
    The server is full                    Move on. After as many tries as there are servers, a reply that has begun
                                          waits as long as it was asked to, and any other fails with BusyError.
    The server has another target         Count it as a broken link if there is another server, and otherwise give up.
    Any other refusal                     Give up, with the server's words and error code.

The wait between tries doubles, with jitter. The device gives up when it has tried for `retry_s` with no commit. If it
may work offline and the reply has not begun, it goes offline once it has made more tries than there are servers.

This module only decides. `Proposer.open` builds the message that resumes the reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from edgespec.core.errors import BusyError, EdgespecError, Refusal, error_for_status
from edgespec.core.messages import Open

DEFAULT_RETRY_S = 60.0
_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 3.0
# One try counts for at most this long, so that a phone which has slept does not wake with its `retry_s` used up.
# It also caps the wait that a full server can ask for.
_MAX_TRY_S = 15.0

# The server has stopped waiting for a lockstep draft, because the device was asleep or out of reach.
_LATE_DRAFT_STATUS = "DEADLINE_EXCEEDED"
# The others come from a server that is stopping, or from a proxy that has lost its server.
_RESUMABLE_STATUSES = (_LATE_DRAFT_STATUS, "UNAVAILABLE", "CANCELLED", "UNKNOWN")
_WRONG_TARGET_STATUS = "FAILED_PRECONDITION"


@dataclass(frozen=True)
class BrokenCall:
    """How a call ended early."""

    reason: str
    # The name of the call's gRPC status, or None if the connection broke before one came.
    status: str | None = None
    # Only a server that is full says when to come back.
    retry_after_s: float | None = None
    # The error code that came with a refusal, as in core/errors.py.
    code: str | None = None
    # The length of a prompt that was too long for the context, if the server counted it.
    prompt_tokens: int = 0

    @classmethod
    def from_refusal(cls, refusal: Refusal) -> "BrokenCall":
        """Returns what a device would read from the status and trailers that carry `refusal`."""
        return cls(str(refusal), refusal.status, refusal.retry_after_s or None, refusal.code, refusal.prompt_tokens)


# In each decision, `move_on` says to switch to the next server first. That matters even if the reply ends here, because
# the device's next reply starts on the server where this one left off.


@dataclass(frozen=True)
class TryAgain:
    """Wait, and then open a new call."""

    wait_s: float
    move_on: bool


@dataclass(frozen=True)
class GoOffline:
    """Let the draft model write the reply by itself."""

    move_on: bool


@dataclass(frozen=True)
class GiveUp:
    """End the reply with `error`."""

    error: EdgespecError
    move_on: bool


Decision = TryAgain | GoOffline | GiveUp


class Retry:
    """The retries of one reply, whose first call begins at `now`. `rng` gives the jitter."""

    def __init__(self, request: Open, retry_s: float, offline: bool, rng: Random, now: float) -> None:
        self._retry_s = retry_s
        self._may_go_offline = offline and not request.needs_target
        self._rng = rng
        # Whether any commit has arrived.
        self._begun = False
        # Whether the current server gets another try if the link breaks.
        self._trusts_server = True
        self._tries = 0
        self._last_try_ended_at = now
        # The time spent on tries that brought no commit.
        self._fruitless_s = 0.0
        self._backoff_s = 0.0

    def on_commit(self) -> None:
        self._begun = True
        self._trusts_server = True

    def decide(self, broken: BrokenCall, servers: Sequence[str], now: float) -> Decision:
        """Returns what to do about a broken call.

        `servers` has the addresses in the order in which they would be tried, starting with that of the broken call.
        """
        if _is_final(broken, len(servers)):
            error = error_for_status(broken.reason, broken.status, broken.code, broken.prompt_tokens)
            return GiveUp(error, move_on=False)

        server_is_full = broken.retry_after_s is not None
        move_on = server_is_full or not self._trusts_server
        self._count_try(move_on, now)

        if broken.retry_after_s is not None and self._tries >= len(servers):
            # Until a reply has begun, its user would rather know that every server is full than wait.
            if not self._begun:
                return GiveUp(BusyError(broken.reason, broken.retry_after_s), move_on)
            self._backoff_s = min(max(self._backoff_s, broken.retry_after_s), _MAX_TRY_S)
        if self._may_go_offline and not self._begun and self._tries > len(servers):
            return GoOffline(move_on)
        if self._fruitless_s >= self._retry_s:
            address = servers[1 % len(servers)] if move_on else servers[0]
            return GiveUp(self._timeout_error(address, broken), move_on)
        if broken.status == _LATE_DRAFT_STATUS and not move_on:
            return TryAgain(0.0, move_on)
        return TryAgain(self._next_wait_s(), move_on)

    def _count_try(self, move_on: bool, now: float) -> None:
        if move_on:
            self._fruitless_s += min(now - self._last_try_ended_at, _MAX_TRY_S)
        else:
            # A new outage begins.
            self._trusts_server = False
            self._fruitless_s = 0.0
            self._backoff_s = _FIRST_BACKOFF_S
        self._last_try_ended_at = now
        self._tries += 1

    def _next_wait_s(self) -> float:
        # The jitter keeps the devices that lost one server from all coming back at once.
        wait_s = self._backoff_s * self._rng.uniform(0.5, 1)
        self._backoff_s = min(max(2 * self._backoff_s, _FIRST_BACKOFF_S), _MAX_BACKOFF_S)
        return wait_s

    def _timeout_error(self, address: str, broken: BrokenCall) -> EdgespecError:
        return EdgespecError(
            f"the server at {address} has not answered for {self._fruitless_s:.0f} s ({broken.reason}); "
            "check that it runs, and the link"
        )


def _is_final(broken: BrokenCall, server_count: int) -> bool:
    """Returns whether trying again cannot help."""
    if broken.status is None or broken.retry_after_s is not None:
        return False
    if broken.status == _WRONG_TARGET_STATUS:
        # Another server may have the target that the reply began on.
        return server_count == 1
    return broken.status not in _RESUMABLE_STATUSES
