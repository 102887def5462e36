"""A Wi-Fi channel for which the phones, the access point and other stations contend (802.11 DCF)."""

import math
import random
from collections import Counter, deque
from functools import cache

from edgespec.sim.route import Carrier
from edgespec.sim.scenario import AccessPointConfig

_PACKET_BYTES = 1500
# The headers of TCP, IP and 802.11, which each packet carries.
_HEADER_BYTES = 90
# The timings of 802.11 at 5 GHz. A frame's overhead is its preamble, its acknowledgement and the gaps around them.
_BACKOFF_SLOT_S = 9e-6
_FRAME_OVERHEAD_S = 130e-6
# The contention window of each attempt, in slots. If the last attempt collides too, TCP sends the data again.
_CONTENTION_WINDOWS = (16, 32, 64, 128, 256, 512, 1024)
_TCP_TIMEOUT_S = 0.2


@cache
def collision_probability(stations: int) -> float:
    """Solves Bianchi's fixed point, p = 1 - (1 - tau(p))^(stations - 1), by damped iteration.

    Here p is the probability that a frame collides, and tau the probability that a station sends in a given slot.
    """
    window = _CONTENTION_WINDOWS[0]
    doublings = len(_CONTENTION_WINDOWS) - 1
    p = 0.0
    for _ in range(200):
        tau = 2 / (1 + window + p * window * sum((2 * p) ** stage for stage in range(doublings)))
        p += 0.2 * (1 - (1 - tau) ** (stations - 1) - p)
    return p


class WifiMedium:
    """Sends frames one at a time, first come first served. The `other_stations` always have a full packet to send."""

    def __init__(self, config: AccessPointConfig) -> None:
        self._config = config
        # The frames that are queued or on the air: when each will have been sent, and by which station.
        self._frames: deque[tuple[float, object]] = deque()
        self._frames_by_station: Counter[object] = Counter()

    def pipes(self, seed: int) -> tuple[Carrier, Carrier]:
        """Links one more phone. Each phone is a station, and the access point is one station for all downlinks."""
        up = _WifiPipe(self, station=object(), rng=random.Random(f"up {seed}"))
        down = _WifiPipe(self, station=self, rng=random.Random(f"down {seed}"))
        return up, down

    def send(self, station: object, size_bytes: int, now: float, rng: random.Random) -> float:
        """Queues a frame, and returns the time at which it arrives."""
        self._forget_sent_frames(now)
        self._frames_by_station[station] += 1
        our_stations = len(self._frames_by_station)
        other_stations = self._config.other_stations
        stations = our_stations + other_stations
        collision_chance = collision_probability(stations)

        # On average, each of the other stations gets as many turns as each of ours.
        others_turns = other_stations / our_stations * rng.expovariate(1) / (1 - collision_chance / 2)
        free_at = self._frames[-1][0] if self._frames else now
        sent_at = free_at + others_turns * self._airtime_s(_PACKET_BYTES)
        recovery_s = _TCP_TIMEOUT_S
        for window in _CONTENTION_WINDOWS:
            backoff_s = rng.randrange(window) * _BACKOFF_SLOT_S / stations
            sent_at += backoff_s + self._airtime_s(size_bytes)
            if rng.random() >= collision_chance:
                recovery_s = 0.0
                break
        self._frames.append((sent_at, station))
        return sent_at + self._config.rtt_s / 2 + recovery_s

    def _forget_sent_frames(self, now: float) -> None:
        while self._frames and self._frames[0][0] <= now:
            _, station = self._frames.popleft()
            self._frames_by_station[station] -= 1
            if self._frames_by_station[station] == 0:
                del self._frames_by_station[station]

    def _airtime_s(self, size_bytes: int) -> float:
        packets = math.ceil(size_bytes / _PACKET_BYTES)
        return _FRAME_OVERHEAD_S + 8 * (size_bytes + _HEADER_BYTES * packets) / self._config.rate_bps


class _WifiPipe:
    """One direction of a phone's connection. As in TCP, a message never overtakes an earlier one."""

    def __init__(self, medium: WifiMedium, station: object, rng: random.Random) -> None:
        self._medium = medium
        self._station = station
        self._rng = rng
        self._last_arrival_at = 0.0

    def arrival(self, size_bytes: int, now: float) -> float:
        arrives_at = self._medium.send(self._station, size_bytes, now, self._rng)
        self._last_arrival_at = max(self._last_arrival_at, arrives_at)
        return self._last_arrival_at
