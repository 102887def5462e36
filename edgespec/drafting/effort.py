"""Whether drafting is worth its battery. The drafter earns working time with accepted tokens, and rests without it."""

import math

# In units of the server's step.
_MAX_CREDIT = 64
_CREDIT_PER_TOKEN = 8
_CREDIT_TO_WAKE = 6
# The share of time that a resting drafter spends on probes.
_PROBE_SHARE = 0.04


class Effort:
    """Outlives a reply, so that a drafter which is of no use does not start each one afresh."""

    def __init__(self) -> None:
        # One pass over a few rows. It falls at once and rises slowly, since a hiccup only ever adds time.
        self.pass_s: float | None = None
        self.resting = False
        self._credit = float(_MAX_CREDIT)
        self._earned_at = math.inf

    def spend(self, busy_s: float, step_s: float, *, timed: bool, free: bool) -> None:
        """Charges a pass. `timed` ones measure the drafter's speed. `free` ones overlap the server's prompt reading."""
        if timed:
            self.pass_s = busy_s if self.pass_s is None else min(busy_s, 0.8 * self.pass_s + 0.2 * busy_s)
        # The server gains a token a step by itself, so a slower drafter never gets ahead of it.
        if self.pass_s is not None and self.pass_s > step_s:
            self._credit, free = min(self._credit, 0), False
        if not free:
            self._credit -= busy_s / step_s
        self.resting = self._credit <= 0

    def earn(self, accepted: int, step_s: float, now: float) -> None:
        waited = max(0.0, now - self._earned_at) / step_s
        self._credit = min(_MAX_CREDIT, self._credit + _CREDIT_PER_TOKEN * accepted + _PROBE_SHARE * waited)
        self._earned_at = now
        self.resting = self.resting and self._credit < _CREDIT_TO_WAKE
