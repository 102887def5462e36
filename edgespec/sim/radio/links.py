"""Links beside the cell: a Wi-Fi channel that stations contend for, and Mahimahi's recorded packet times."""

import math
import random
from collections import deque

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.sim.phone import Carrier, Route
from edgespec.sim.scenario import AccessPoint

PACKET_BYTES = 1500
# 802.11 at 5 GHz: a backoff slot, and the gaps, preamble and acknowledgement around a frame.
_SLOT_S = 9e-6
_FRAME_S = 130e-6
_WINDOWS = (16, 32, 64, 128, 256, 512, 1024)
# TCP, IP and the frame's own header.
_HEADER_BYTES = 90
_TCP_TIMEOUT_S = 0.2


def collision_probability(stations: int) -> float:
    """Bianchi's fixed point, p = 1 - (1 - tau(p))^(stations - 1), where tau is a station's chance to send in a slot."""
    p = 0.0
    for _ in range(200):
        tau = 2 / (1 + _WINDOWS[0] + p * _WINDOWS[0] * sum((2 * p) ** stage for stage in range(len(_WINDOWS) - 1)))
        p += 0.2 * (1 - (1 - tau) ** (stations - 1) - p)
    return p


class Medium:
    """Frames take the air in the order in which they come. `other_stations` always have a full packet to send."""

    def __init__(self, access_point: AccessPoint) -> None:
        self._settings = access_point
        self._waiting: deque[tuple[float, object]] = deque()  # (when its frame is through, station)
        self._frames: dict[object, int] = {}  # by station
        self._collisions: dict[int, float] = {}

    def route(self, seed: int) -> Route:
        up, down = (random.Random(f"{direction} {seed}") for direction in ("up", "down"))
        return Route(_WifiPipe(self, up, up), _WifiPipe(self, self, down), lambda now: (self._settings.rate_bps, 0.0))

    def carry(self, station: object, size_bytes: int, now: float, rng: random.Random) -> float:
        while self._waiting and self._waiting[0][0] <= now:
            _, done = self._waiting.popleft()
            self._frames[done] -= 1
            if not self._frames[done]:
                del self._frames[done]
        self._frames[station] = self._frames.get(station, 0) + 1
        others = self._settings.other_stations
        if (stations := len(self._frames) + others) not in self._collisions:
            self._collisions[stations] = collision_probability(stations)
        collisions = self._collisions[stations]
        # The other stations get as many turns each as those that wait here.
        turns = others / len(self._frames) * rng.expovariate(1) / (1 - collisions / 2)
        time_s = (self._waiting[-1][0] if self._waiting else now) + turns * self._air_s(PACKET_BYTES)
        for window in _WINDOWS:
            time_s += rng.randrange(window) * _SLOT_S / stations + self._air_s(size_bytes)
            if delivered := rng.random() >= collisions:
                break
        self._waiting.append((time_s, station))
        return time_s + self._settings.rtt_s / 2 + (0 if delivered else _TCP_TIMEOUT_S)

    def _air_s(self, size_bytes: int) -> float:
        return (
            _FRAME_S + 8 * (size_bytes + _HEADER_BYTES * math.ceil(size_bytes / PACKET_BYTES)) / self._settings.rate_bps
        )


class _WifiPipe:
    def __init__(self, medium: Medium, station: object, rng: random.Random) -> None:
        self._medium, self._station, self._rng = medium, station, rng
        self._arrived_at = 0.0

    def arrival(self, size_bytes: int, now: float) -> float:
        self._arrived_at = max(self._arrived_at, self._medium.carry(self._station, size_bytes, now, self._rng))
        return self._arrived_at


class TracePipe:
    """Each of `times_s` carries 1,500 bytes that are waiting by then. The trace loops, and `then` follows it."""

    def __init__(self, times_s: Floats, start_s: float, then: Carrier) -> None:
        self._times_s, self._start_s, self._then = times_s, start_s, then
        self._used_bytes = 0

    def arrival(self, size_bytes: int, now: float) -> float:
        times_s, period_s = self._times_s, float(self._times_s[-1])
        loops, within_s = divmod(now + self._start_s, period_s)
        first = int(loops) * len(times_s) + int(np.searchsorted(times_s, within_s))
        self._used_bytes = max(self._used_bytes, first * PACKET_BYTES) + size_bytes
        loops, last = divmod((self._used_bytes - 1) // PACKET_BYTES, len(times_s))
        return self._then.arrival(size_bytes, loops * period_s + float(times_s[last]) - self._start_s)

    def recent_bps(self, now: float) -> float:
        """Over the last second."""
        loops, within_s = np.divmod(now + self._start_s - np.array([1.0, 0.0]), self._times_s[-1])
        before, until = loops * len(self._times_s) + np.searchsorted(self._times_s, within_s)
        return 8 * PACKET_BYTES * max(1.0, float(until - before))
