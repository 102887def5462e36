"""A model of a TCP connection over a network link, and the parser of `--link`.

The model says when the bytes that are sent at a given time will arrive. The simulator applies it to virtual time, and
shaper.py to a real connection.
"""

import math
import random
from dataclasses import dataclass, replace

from edgespec.config.units import BITS_PER_SECOND, FRACTION, SECONDS, parse_quantity
from edgespec.core.errors import UsageError, suggest

# TCP's payload in a packet of 1,500 bytes.
SEGMENT_BYTES = 1448
# Linux's bounds on TCP's retransmission timeout.
_MIN_TIMEOUT_S = 0.2
_MAX_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Link:
    """A link's delay, loss and rates. The defaults give a perfect link.

    A round trip takes `rtt_s ± jitter_s`. `loss` is the chance that one segment is lost, in either direction.
    """

    rtt_s: float = 0.0
    jitter_s: float = 0.0
    loss: float = 0.0
    up_bps: float = math.inf
    down_bps: float = math.inf

    def pipes(self, seed: int) -> tuple["Pipe", "Pipe"]:
        """Returns the uplink and the downlink. Each has its own generator, so one's traffic never affects the other."""
        uplink = Pipe(self, self.up_bps, random.Random(f"up {seed}"))
        downlink = Pipe(self, self.down_bps, random.Random(f"down {seed}"))
        return uplink, downlink


class Pipe:
    """One direction of a link. As in TCP, bytes arrive in order, so a lost segment delays all that follow it."""

    def __init__(self, link: Link, rate_bps: float, rng: random.Random) -> None:
        self._link = link
        self._rate_bps = rate_bps
        self._rng = rng
        # When the last segment so far leaves the sender, and when it arrives.
        self._sent_at = -math.inf
        self._arrived_at = -math.inf

    def arrival(self, size_bytes: int, now: float) -> float:
        """Sends `size_bytes` at `now`, after all earlier bytes, and returns the time at which the last one arrives."""
        link = self._link
        flight_s = max(0.0, (link.rtt_s + self._rng.uniform(-link.jitter_s, link.jitter_s)) / 2)
        self._sent_at = max(self._sent_at, now)
        # An empty message, such as a close, still travels as one segment.
        for start in range(0, max(1, size_bytes), SEGMENT_BYTES):
            segment_bytes = min(SEGMENT_BYTES, size_bytes - start)
            self._sent_at += 8 * segment_bytes / self._rate_bps
            self._arrived_at = max(self._arrived_at, self._sent_at + flight_s + self._retransmission_s())
        return self._arrived_at

    def _retransmission_s(self) -> float:
        """Draws the delay that losses add to one segment.

        A lost segment is sent again one round trip later. Each further loss costs a timeout, which doubles every time.
        """
        if self._rng.random() >= self._link.loss:
            return 0.0
        delay_s = self._link.rtt_s
        timeout_s = self._link.rtt_s + _MIN_TIMEOUT_S
        while self._rng.random() < self._link.loss:
            delay_s += timeout_s
            timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_S)
        return delay_s


# These are round numbers for illustration, and not measurements.
PRESETS = {
    "wifi": Link(rtt_s=0.005, jitter_s=0.002, loss=0.001, up_bps=50e6, down_bps=100e6),
    "5g": Link(rtt_s=0.020, jitter_s=0.005, loss=0.001, up_bps=20e6, down_bps=150e6),
    "lte": Link(rtt_s=0.050, jitter_s=0.010, loss=0.005, up_bps=5e6, down_bps=20e6),
    "3g": Link(rtt_s=0.150, jitter_s=0.040, loss=0.01, up_bps=500e3, down_bps=2e6),
    "satellite": Link(rtt_s=0.600, jitter_s=0.030, loss=0.005, up_bps=2e6, down_bps=20e6),
}

# For each key of `--link`: the field of Link that it sets, its units, and its lowest and highest values.
_SETTINGS = {
    "rtt": ("rtt_s", SECONDS, "0ms", "10s"),
    "jitter": ("jitter_s", SECONDS, "0ms", "10s"),
    "loss": ("loss", FRACTION, "0%", "30%"),
    "up": ("up_bps", BITS_PER_SECOND, "1kbit", "100gbit"),
    "down": ("down_bps", BITS_PER_SECOND, "1kbit", "100gbit"),
}


def parse_link(text: str) -> Link:
    """Parses a preset, settings, or a preset and then settings: `lte`, `rtt=20ms,up=5mbit`, `lte,rtt=80ms`."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not parts:
        raise UsageError(f"the link is empty; give a preset ({', '.join(PRESETS)}) or settings such as rtt=20ms")
    link = Link()
    if parts[0].lower() in PRESETS:
        link = PRESETS[parts.pop(0).lower()]
    changes: dict[str, float] = {}
    for part in parts:
        key, value = _split_setting(part)
        field, units, lowest, highest = _SETTINGS[key]
        if field in changes:
            raise UsageError(f"the link sets {key} twice; keep one")
        changes[field] = parse_quantity(key, value, units, lowest, highest)
    return replace(link, **changes)


def _split_setting(part: str) -> tuple[str, str]:
    """Splits KEY=VALUE. Raises a UsageError if the key is not one of the settings."""
    key, equals_sign, value = part.partition("=")
    key = key.strip().lower()
    if key in _SETTINGS:
        return key, value
    if equals_sign:
        raise UsageError(f"unknown link setting {key!r}; {suggest(key, _SETTINGS)}")
    if key in PRESETS:
        raise UsageError(f"a link has one preset, before its settings; write it as in {key},rtt=80ms")
    raise UsageError(f"unknown link {part!r}; {suggest(key, PRESETS)}, or settings such as rtt=20ms")
