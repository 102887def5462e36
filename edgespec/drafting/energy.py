"""A device's energy, and the queue that holds what it has spent beyond its budget."""

import math

from edgespec.config.profile import RADIOS, Profile, Radio


class EnergyMeter:
    """The radio is active while a reply is open, and in its tail after. Without a profile, nothing costs energy.

    backlog <- max(0, backlog + energy - budget * elapsed time)
    """

    def __init__(self, profile: Profile | None = None, budget_w: float = 0.0) -> None:
        self.radio = RADIOS[profile.radio] if profile else Radio(0, 0, 0, 0, 0)
        self.drafting_w = profile.drafting_power_w if profile else 0.0
        self.budget_w = budget_w
        self.energy_j = self.backlog_j = 0.0
        # The battery's own reading, which replaces the profile for as long as it is set.
        self.measured_w: float | None = None
        self._idle_w = profile.idle_power_w if profile else 0.0
        self._replies = 0
        self._tail_until = -math.inf
        self._now: float | None = None

    @property
    def base_w(self) -> float:
        """The draw during a reply with no drafting. No policy can meet a budget below it."""
        return self._idle_w + self.radio.active_w

    @property
    def infeasible(self) -> bool:
        return 0 < self.budget_w < self.base_w

    def open(self, now: float) -> None:
        self.advance(now)
        self._replies += 1

    def close(self, now: float) -> None:
        self.advance(now)
        self._replies -= 1
        self._tail_until = now + self.radio.tail_s

    def drafted(self, busy_s: float, now: float) -> None:
        self.advance(now, busy_s * self.drafting_w)

    def carried(self, up_bytes: int, down_bytes: int, now: float) -> None:
        self.advance(now, 8 * (up_bytes * self.radio.up_j_per_bit + down_bytes * self.radio.down_j_per_bit))

    def advance(self, now: float, spent_j: float = 0.0) -> None:
        since, self._now = now if self._now is None else self._now, now
        if self.measured_w is not None:
            spent_j = self.measured_w * (now - since)
        elif self._replies:
            spent_j += self.base_w * (now - since)
        else:
            spent_j += self._idle_w * (now - since) + self.radio.tail_w * max(0.0, min(now, self._tail_until) - since)
        self.energy_j += spent_j
        if self.budget_w:
            self.backlog_j = max(0.0, self.backlog_j + spent_j - self.budget_w * (now - since))
