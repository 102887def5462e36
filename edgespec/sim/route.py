"""A simulated phone's link to the servers, as the phone uses it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from edgespec.core.messages import Plan
from edgespec.sim.virtual_time import Clock

# Called at the moment when a message has arrived.
Deliver = Callable[[], None]


class Route(ABC):
    """Carries messages in order, and loses none. Only a cell's radio (radio/cell.py) overrides more than sending."""

    @abstractmethod
    def send_up(self, size_bytes: int, deliver: Deliver) -> None: ...

    @abstractmethod
    def send_down(self, size_bytes: int, deliver: Deliver) -> None: ...

    @abstractmethod
    def channel(self, now: float) -> tuple[float, float]:
        """Returns what the phone reports: its uplink's rate and its signal-to-noise ratio, as in DeviceStats."""

    def measure(self, now: float) -> dict[str, float]:
        """Returns what a base station measures of the phone, as fields of the policy's Observation."""
        return {}

    def attach(self, server: int) -> None:
        """Says that a call to this server begins, which has no plan yet."""
        return

    def follow(self, plan: Plan) -> None:
        """Takes the share of the band and the transmit power from a plan."""
        return

    def release(self) -> None:
        """Says that the phone has no call any more."""
        return

    def station(self, now: float) -> int | None:
        """Returns the nearest base station's number, which counts up as the phone moves, or None outside a cell."""
        return None

    def next_handover_at(self, now: float) -> float:
        """Returns when `station` next changes."""
        return math.inf


class Carrier(Protocol):
    """One direction of a link on which a message's delay is known as soon as it is sent."""

    def arrival(self, size_bytes: int, now: float) -> float:
        """Sends a message, and returns the time at which it will have arrived."""


class PipeRoute(Route):
    """A link that no policy controls. `rate_bps` gives the uplink's rate at a time, or 0 if that is unknown."""

    def __init__(
        self, clock: Clock, up: Carrier, down: Carrier, rate_bps: Callable[[float], float] = lambda now: 0
    ) -> None:
        self._clock = clock
        self._up = up
        self._down = down
        self._rate_bps = rate_bps

    def send_up(self, size_bytes: int, deliver: Deliver) -> None:
        self._clock.at(self._up.arrival(size_bytes, self._clock.now), deliver)

    def send_down(self, size_bytes: int, deliver: Deliver) -> None:
        self._clock.at(self._down.arrival(size_bytes, self._clock.now), deliver)

    def channel(self, now: float) -> tuple[float, float]:
        return self._rate_bps(now), 0.0
