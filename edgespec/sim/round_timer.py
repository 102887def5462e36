"""Splits the time between a reply's commits, as its phone sees them, into drafting, links, waiting and verifying.

In lockstep mode those happen one after another, and each gets its own time. In stream mode they overlap, and a moment
counts only once: as verifying if it can, and else as drafting, upload, waiting or download, in that order.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from edgespec.core.messages import Draft, Open, States, Up

# The messages that a server must wait for. It never waits for a hint.
TURN_MESSAGES = (Open, Draft, States)


@dataclass(slots=True)
class ServerTurn:
    """What a server did for one reply, from when it could go on until it sent a commit or asked for hidden states."""

    began_at: float
    ended_at: float = 0.0
    # The steps in which the reply had rows, and the passes of the server's draft model before them.
    verify_s: float = 0.0
    draft_s: float = 0.0
    drafted: int = 0


# The turns of one call whose last message is still on its way to the phone.
Turns = deque[ServerTurn]


class RoundParts(NamedTuple):
    """The parts are whole microseconds, so that they add up exactly."""

    draft_us: int
    upload_us: int
    wait_us: int
    verify_us: int
    download_us: int


class RoundTimer:
    """Times the rounds of one reply, which its user asked for at `asked_at`."""

    def __init__(self, asked_at: float) -> None:
        # When the phone last gave the server its turn, unless the server has answered since.
        self._sent_at: float | None = None
        self._start(asked_at)

    def sent(self, message: Up, now: float) -> None:
        if isinstance(message, Draft):
            self.drafted_until(now)
        if isinstance(message, TURN_MESSAGES):
            self._sent_at = now

    def received(self, turn: ServerTurn, now: float) -> None:
        """Takes the turn that ended with the message which has just come."""
        if self._sent_at is not None:
            self._upload_s += max(0.0, turn.began_at - self._sent_at)
        self._wait_s += max(0.0, turn.ended_at - turn.began_at - turn.verify_s - turn.draft_s)
        self._verify_s += turn.verify_s
        self._draft_s += turn.draft_s
        self._download_s += now - turn.ended_at
        self.drafted += turn.drafted
        self.begin_drafting(now)

    def begin_drafting(self, now: float) -> None:
        self._drafting_since = now
        self._sent_at = None

    def drafted_until(self, now: float) -> None:
        self._draft_s += now - self._drafting_since

    def end_round(self, now: float) -> RoundParts:
        """Returns the parts of the round that a commit has just ended, and starts the next."""
        left_us = round(1e6 * now) - round(1e6 * self._began_at)
        parts_us = []
        for seconds in (self._verify_s, self._draft_s, self._upload_s, self._wait_s, self._download_s):
            part_us = min(left_us, round(1e6 * seconds))
            parts_us.append(part_us)
            left_us -= part_us
        verify_us, draft_us, upload_us, wait_us, download_us = parts_us
        self._start(now)
        # What is left was spent behind the device's earlier replies, or on calls that broke.
        return RoundParts(draft_us, upload_us, wait_us + left_us, verify_us, download_us)

    def _start(self, now: float) -> None:
        # How many drafted tokens the server has verified in this round.
        self.drafted = 0
        self._began_at = now
        self._draft_s = self._upload_s = self._wait_s = self._verify_s = self._download_s = 0.0
        self.begin_drafting(now)
