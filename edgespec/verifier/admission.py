"""Admission control: who may join the queue, when the others should retry, and what those who wait are told."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from edgespec.core.errors import Refusal
from edgespec.core.messages import Open, Queued

_UPDATE_PERIOD_S = 1.0
_MAX_RETRY_S = 60
# The time between the ends of two replies, as assumed until some have ended.
_DEFAULT_INTERVAL_S = 2.0


class Admission:
    def __init__(self, max_queued: int = 1024, max_per_device: int = 1024) -> None:
        self._max_queued = max_queued
        self._max_per_device = max_per_device
        self._end_times: deque[float] = deque(maxlen=32)
        # The place that each queued reply was last told, by reply id.
        self._sent_places: dict[int, int] = {}
        self._updated_at = -math.inf

    def check(self, request: Open, open_requests: Iterable[Open], waiting: int, now: float) -> None:
        """Raises a Refusal, with a time to retry, if the device or the queue is at its limit."""
        if request.device and sum(other.device == request.device for other in open_requests) >= self._max_per_device:
            raise self._busy(f"this device has {self._max_per_device} replies open, which is its limit", 1, now)
        # A reply that resumes in mid-text may fill the queue to twice its limit, because its user is already reading.
        has_begun = request.resume and request.resume.tokens
        limit = 2 * self._max_queued if has_begun else self._max_queued
        if waiting >= limit:
            raise self._busy(f"the server is full, and {waiting} replies wait", waiting / 2, now)

    def reply_ended(self, now: float) -> None:
        self._end_times.append(now)

    def queue_updates(self, queue: Sequence[int], now: float) -> list[tuple[int, Queued]]:
        """Tells a reply in `queue` its place at once. After that it hears of changes, at most once a second."""
        due = now >= self._updated_at + _UPDATE_PERIOD_S
        if not due and len(queue) == len(self._sent_places):
            return []
        if due:
            self._updated_at = now
        previous = self._sent_places
        self._sent_places = {}
        updates = []
        for place, reply_id in enumerate(queue, 1):
            if reply_id in previous and (not due or previous[reply_id] == place):
                self._sent_places[reply_id] = previous[reply_id]
            else:
                self._sent_places[reply_id] = place
                updates.append((reply_id, Queued(place, place * self._interval_s(now))))
        return updates

    def _busy(self, reason: str, replies_to_end: float, now: float) -> Refusal:
        wait_s = replies_to_end * self._interval_s(now)
        retry_s = min(_MAX_RETRY_S, max(1, math.ceil(wait_s)))
        return Refusal(f"{reason}; try again in {retry_s} s", "RESOURCE_EXHAUSTED", retry_s)

    def _interval_s(self, now: float) -> float:
        """Estimates the time between the ends of replies. Ends from before a lull say nothing about the present."""
        recent = [ended_at for ended_at in self._end_times if ended_at > now - _MAX_RETRY_S]
        return (now - recent[0]) / len(recent) if recent else _DEFAULT_INTERVAL_S
