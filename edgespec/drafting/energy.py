"""Estimates the energy that a device spends, and how far it has overspent its power budget."""

import math

from edgespec.config.profile import Profile, Radio


class EnergyMeter:
    """Adds up idle power, the draft model's passes and the radio. Without a profile, nothing costs energy.

    The radio is active while any reply is open, and then draws its tail power for a while. The backlog is the energy
    spent beyond the budget, as a queue that the server's policy keeps short:

        backlog <- max(0, backlog + energy - budget * elapsed time)
    """

    def __init__(self, profile: Profile | None = None, budget_w: float = 0.0) -> None:
        self.radio = profile.radio_model if profile else Radio()
        # A link that calls `transmitted` sets this to 0.
        self.up_bit_j = self.radio.up_bit_j
        self.drafting_w = profile.drafting_power_w if profile else 0.0
        self.budget_w = budget_w
        self.energy_j = 0.0
        self.backlog_j = 0.0
        # The battery's own reading, which replaces the profile's estimate for as long as it is set.
        self.measured_w: float | None = None
        self._idle_w = profile.idle_power_w if profile else 0.0
        self._open_replies = 0
        self._tail_until = -math.inf
        self._counted_until: float | None = None

    @property
    def base_w(self) -> float:
        """The power during a reply with no drafting. No policy can meet a budget below it."""
        return self._idle_w + self.radio.active_power_w

    @property
    def infeasible(self) -> bool:
        return 0 < self.budget_w < self.base_w

    def open(self, now: float) -> None:
        """Notes that a reply has begun to use the radio."""
        self.advance(now)
        self._open_replies += 1

    def close(self, now: float) -> None:
        """Notes that a reply has stopped using the radio."""
        self.advance(now)
        self._open_replies -= 1
        self._tail_until = now + self.radio.tail_s

    def drafted(self, busy_s: float, now: float) -> None:
        """Counts a pass of the draft model."""
        self.advance(now, busy_s * self.drafting_w)

    def carried(self, up_bytes: int, down_bytes: int, now: float) -> None:
        """Counts bytes that the radio has sent and received."""
        self.advance(now, 8 * (up_bytes * self.up_bit_j + down_bytes * self.radio.down_bit_j))

    def transmitted(self, radiated_w: float, airtime_s: float, now: float) -> None:
        """Counts time on the air, at a known transmit power."""
        self.advance(now, airtime_s * self.radio.transmitting_w(radiated_w))

    def advance(self, now: float, extra_j: float = 0.0) -> None:
        """Counts the steady power since the last call, and `extra_j` on top of it."""
        since = now if self._counted_until is None else self._counted_until
        self._counted_until = now
        spent_j = self._spent_j(since, now, extra_j)
        self.energy_j += spent_j
        if self.budget_w:
            self.backlog_j = max(0.0, self.backlog_j + spent_j - self.budget_w * (now - since))

    def _spent_j(self, since: float, now: float, extra_j: float) -> float:
        if self.measured_w is not None:
            # The battery's reading covers everything.
            return self.measured_w * (now - since)
        if self._open_replies:
            return extra_j + self.base_w * (now - since)
        tail_s = max(0.0, min(now, self._tail_until) - since)
        steady_j = self._idle_w * (now - since) + self.radio.tail_power_w * tail_s
        return extra_j + steady_j
