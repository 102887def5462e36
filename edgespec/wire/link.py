"""A network link: how people describe one, and when bytes that are sent over it arrive."""

import math
import random
from dataclasses import dataclass, replace

from edgespec.config.units import BITS_PER_SECOND, FRACTION, SECONDS, parse_quantity
from edgespec.core.errors import UsageError, suggest

# TCP's payload in a 1,500-byte packet, and Linux's bounds on its retransmission timeout.
SEGMENT_BYTES = 1448
_MIN_TIMEOUT_S = 0.2
_MAX_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Link:
    """The defaults are a perfect link. A round trip takes `rtt_s ± jitter_s`; `loss` is per segment, each way."""

    rtt_s: float = 0.0
    jitter_s: float = 0.0
    loss: float = 0.0
    up_bps: float = math.inf
    down_bps: float = math.inf

    def pipes(self, seed: int) -> tuple["Pipe", "Pipe"]:
        """The uplink and the downlink. Each has its own randomness, so traffic on one never changes the other."""
        up, down = random.Random(f"up {seed}"), random.Random(f"down {seed}")
        return Pipe(self, self.up_bps, up), Pipe(self, self.down_bps, down)


class Pipe:
    """One direction of an ordered, reliable stream."""

    def __init__(self, link: Link, rate_bps: float, rng: random.Random) -> None:
        self._link = link
        self._rate_bps = rate_bps
        self._rng = rng
        self._sent_at = -math.inf
        self._arrived_at = -math.inf

    def arrival(self, size_bytes: int, now: float) -> float:
        """Sends `size_bytes` at `now`, behind all that was sent before, and returns when the last of them arrives."""
        link = self._link
        flight_s = max(0.0, (link.rtt_s + self._rng.uniform(-link.jitter_s, link.jitter_s)) / 2)
        self._sent_at = max(self._sent_at, now)
        for start in range(0, max(1, size_bytes), SEGMENT_BYTES):
            self._sent_at += 8 * min(SEGMENT_BYTES, size_bytes - start) / self._rate_bps
            self._arrived_at = max(self._arrived_at, self._sent_at + flight_s + self._repair_s())
        return self._arrived_at

    def _repair_s(self) -> float:
        """A lost segment is sent again a round trip later; if it is lost again, after a timeout that doubles."""
        if self._rng.random() >= self._link.loss:
            return 0.0
        repair_s, timeout_s = self._link.rtt_s, self._link.rtt_s + _MIN_TIMEOUT_S
        while self._rng.random() < self._link.loss:
            repair_s += timeout_s
            timeout_s = min(2 * timeout_s, _MAX_TIMEOUT_S)
        return repair_s


# Illustrative round numbers, not measurements.
PRESETS = {
    "wifi": Link(rtt_s=0.005, jitter_s=0.002, loss=0.001, up_bps=50e6, down_bps=100e6),
    "5g": Link(rtt_s=0.020, jitter_s=0.005, loss=0.001, up_bps=20e6, down_bps=150e6),
    "lte": Link(rtt_s=0.050, jitter_s=0.010, loss=0.005, up_bps=5e6, down_bps=20e6),
    "3g": Link(rtt_s=0.150, jitter_s=0.040, loss=0.01, up_bps=500e3, down_bps=2e6),
    "satellite": Link(rtt_s=0.600, jitter_s=0.030, loss=0.005, up_bps=2e6, down_bps=20e6),
}

# For each key: its field, its units and its limits.
_SETTINGS = {
    "rtt": ("rtt_s", SECONDS, "0ms", "10s"),
    "jitter": ("jitter_s", SECONDS, "0ms", "10s"),
    "loss": ("loss", FRACTION, "0%", "30%"),
    "up": ("up_bps", BITS_PER_SECOND, "1kbit", "100gbit"),
    "down": ("down_bps", BITS_PER_SECOND, "1kbit", "100gbit"),
}


def parse_link(text: str) -> Link:
    """Reads a preset, settings, or a preset and then settings: `lte`, `rtt=20ms,up=5mbit`, `lte,rtt=80ms`."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not parts:
        raise UsageError(f"the link is empty; give a preset ({', '.join(PRESETS)}) or settings such as rtt=20ms")
    link = PRESETS[parts.pop(0).lower()] if parts[0].lower() in PRESETS else Link()
    changes: dict[str, float] = {}
    for part in parts:
        key, equals, value = part.partition("=")
        key = key.strip().lower()
        if key in PRESETS and not equals:
            raise UsageError(f"a link has one preset, before its settings; write it as in {key},rtt=80ms")
        if key not in _SETTINGS:
            if equals:
                raise UsageError(f"unknown link setting {key!r}; {suggest(key, _SETTINGS)}")
            raise UsageError(f"unknown link {part!r}; {suggest(key, PRESETS)}, or settings such as rtt=20ms")
        field, units, lowest, highest = _SETTINGS[key]
        if field in changes:
            raise UsageError(f"the link sets {key} twice; keep one")
        changes[field] = parse_quantity(key, value, units, lowest, highest)
    return replace(link, **changes)
