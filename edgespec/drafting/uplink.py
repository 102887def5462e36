"""Congestion control for hints: it measures the round trip, and says how many hints may be sent now."""

import math
from collections import deque

from edgespec.core.messages import HINT_BYTES, Commit

# The approximate encoded size of a message with no hints in it, framing included.
_MESSAGE_BYTES = 30
_MIN_WINDOW_BYTES = 100
_MAX_WINDOW_BYTES = 4000
# If this many round trips in a row are long although the window is at its smallest, the queue is not this device's.
_ROUND_TRIPS_TO_ADOPT = 4


class Uplink:
    """Limits the bytes that are sent and not yet acknowledged to a window. Commits carry the acknowledgements.

    The window shrinks when the round trip rises above its usual level. That means that messages are queueing on the
    link, and a hint that waits in a queue arrives too late to be used.
    """

    def __init__(self, rtt_s: float) -> None:
        self._recent_rtts_s = deque([rtt_s], maxlen=3)
        # The round trip when nothing is queued.
        self._base_rtt_s = rtt_s
        self._window_bytes = 1000.0
        self._long_round_trips_at_min_window = 0
        # When each unacknowledged message was sent, and its size in bytes.
        self._unacknowledged: deque[tuple[float, int]] = deque()
        self._acknowledged_messages = 0
        self._paced_until = -math.inf

    @property
    def rtt_s(self) -> float:
        """The shortest of the last few round trips, so that one stall is soon forgotten."""
        return min(self._recent_rtts_s)

    def room_for_hints(self, now: float) -> int:
        """Returns how many hints a message may hold now."""
        if now < self._paced_until:
            return 0
        free_bytes = self._window_bytes - sum(size for _, size in self._unacknowledged) - _MESSAGE_BYTES
        return max(0, int(free_bytes // HINT_BYTES))

    def record_message(self, hints: int, rate_bps: float, now: float) -> None:
        """Counts a message as sent. Call it for every message after Open, since the server acknowledges by count.

        Unless `rate_bps` is 0, further hints wait until this message would have been uploaded at that rate.
        """
        size = _MESSAGE_BYTES + HINT_BYTES * hints
        self._unacknowledged.append((now, size))
        if rate_bps:
            self._paced_until = max(now, self._paced_until) + 8 * size / rate_bps
        else:
            self._paced_until = now

    def acknowledge(self, commit: Commit, now: float) -> None:
        """Drops the messages that `commit` acknowledges, and measures the round trip on the latest of them."""
        count = min(commit.received - self._acknowledged_messages, len(self._unacknowledged))
        if count <= 0:
            return
        self._acknowledged_messages += count
        for _ in range(count):
            sent_at, _ = self._unacknowledged.popleft()
        rtt_s = max(0.0, now - sent_at - commit.received_ago_s)
        self._recent_rtts_s.append(rtt_s)
        # The base falls at once. It also creeps up, since the route itself may have become longer.
        self._base_rtt_s = min(rtt_s, self._base_rtt_s + 0.01 * (rtt_s - self._base_rtt_s))
        self._resize_window(commit.step_s)

    def _resize_window(self, step_s: float) -> None:
        is_queueing = self.rtt_s > self._base_rtt_s + max(0.005, step_s / 2)
        cannot_shrink = is_queueing and self._window_bytes == _MIN_WINDOW_BYTES
        self._long_round_trips_at_min_window = self._long_round_trips_at_min_window + 1 if cannot_shrink else 0
        if self._long_round_trips_at_min_window == _ROUND_TRIPS_TO_ADOPT:
            # The route has become longer, as it does after a handover.
            self._base_rtt_s = self.rtt_s
        self._window_bytes *= 0.7 if is_queueing else 1.15
        self._window_bytes = min(_MAX_WINDOW_BYTES, max(_MIN_WINDOW_BYTES, self._window_bytes))
