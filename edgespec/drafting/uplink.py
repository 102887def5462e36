"""The device's view of its link: the round trip, and how many hints may be sent now."""

import math
from collections import deque

from edgespec.core.messages import HINT_BYTES, Commit

# Near enough to the encoded size, framing included.
_MESSAGE_BYTES = 30
_MIN_WINDOW_BYTES = 100
_MAX_WINDOW_BYTES = 4000


class Uplink:
    """Keeps a window of unacknowledged bytes, which shrinks when they start to queue: a queued hint comes too late."""

    def __init__(self, rtt_s: float) -> None:
        self._rtts_s = deque([rtt_s], maxlen=3)
        self._base_rtt_s = rtt_s
        self._window_bytes = 1000.0
        self._unacknowledged: deque[tuple[float, int]] = deque()  # (sent at, bytes)
        self._acknowledged = 0
        self._paced_until = -math.inf

    @property
    def rtt_s(self) -> float:
        """The least of the last few, so that one stall is soon forgotten."""
        return min(self._rtts_s)

    def room(self, now: float) -> int:
        """How many hints fit in a message now."""
        free_bytes = self._window_bytes - sum(size for _, size in self._unacknowledged) - _MESSAGE_BYTES
        return max(0, int(free_bytes // HINT_BYTES)) if now >= self._paced_until else 0

    def sent(self, hints: int, rate_bps: float, now: float) -> None:
        """Records any message after Open."""
        size = _MESSAGE_BYTES + HINT_BYTES * hints
        self._unacknowledged.append((now, size))
        self._paced_until = max(now, self._paced_until) + 8 * size / rate_bps if rate_bps else now

    def acknowledge(self, commit: Commit, now: float) -> None:
        count = min(commit.received - self._acknowledged, len(self._unacknowledged))
        if count <= 0:
            return
        self._acknowledged += count
        for _ in range(count):
            sent_at, _ = self._unacknowledged.popleft()
        rtt_s = max(0.0, now - sent_at - commit.received_ago_s)
        self._rtts_s.append(rtt_s)
        # The base creeps up, since the route itself may have become longer.
        self._base_rtt_s = min(rtt_s, self._base_rtt_s + 0.01 * (rtt_s - self._base_rtt_s))
        queued = self.rtt_s > self._base_rtt_s + max(0.005, commit.step_s / 2)
        self._window_bytes *= 0.7 if queued else 1.15
        self._window_bytes = min(_MAX_WINDOW_BYTES, max(_MIN_WINDOW_BYTES, self._window_bytes))
