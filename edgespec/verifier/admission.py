"""Who may join the queue, when the others should come back, and how those who wait hear of their progress."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from edgespec.core.errors import Refusal
from edgespec.core.messages import Open, Queued

_NEWS_PERIOD_S = 1.0
_MAX_RETRY_S = 60
# How often a reply is taken to end, until some have.
_FIRST_GUESS_S = 2.0


class Admission:
    def __init__(self, max_queued: int = 1024, max_per_device: int = 1024) -> None:
        self._max_queued = max_queued
        self._max_per_device = max_per_device
        self._ended_at: deque[float] = deque(maxlen=32)
        self._told: dict[int, int] = {}
        self._told_at = -math.inf

    def check(self, request: Open, others: Iterable[Open], waiting: int, now: float) -> None:
        """A reply that has begun may queue past the limit, by as much again: its user is in the middle of it."""
        if request.device and sum(each.device == request.device for each in others) >= self._max_per_device:
            reason, places = f"this device has {self._max_per_device} replies open, which is its limit", 1.0
        elif waiting >= self._max_queued * (2 if request.resume and request.resume.tokens else 1):
            reason, places = f"the server is full, and {waiting} replies wait", waiting / 2
        else:
            return
        retry_s = min(_MAX_RETRY_S, max(1, math.ceil(places * self._interval_s(now))))
        raise Refusal(f"{reason}; try again in {retry_s} s", "RESOURCE_EXHAUSTED", retry_s)

    def ended(self, now: float) -> None:
        self._ended_at.append(now)

    def news(self, queue: Sequence[int], now: float) -> list[tuple[int, Queued]]:
        """A reply hears of its place at once, and then of changes, at most once a second."""
        due = now >= self._told_at + _NEWS_PERIOD_S
        if not due and len(queue) == len(self._told):
            return []
        self._told_at, told = now if due else self._told_at, self._told
        self._told = {id_: place if due else told.get(id_, place) for place, id_ in enumerate(queue, 1)}
        changed = [(id_, place) for id_, place in self._told.items() if told.get(id_) != place]
        return [(id_, Queued(place, place * self._interval_s(now))) for id_, place in changed]

    def _interval_s(self, now: float) -> float:
        """Between the ends of replies. One from before a lull says nothing about the present."""
        recent = [each for each in self._ended_at if each > now - _MAX_RETRY_S]
        return (now - recent[0]) / len(recent) if recent else _FIRST_GUESS_S
