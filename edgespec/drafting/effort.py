"""Decides whether the draft model is worth its battery.

The draft model has a credit of working time. Its passes spend the credit, and accepted tokens earn it back. With none
left, the model rests. Credit also trickles in with time, so a resting model tries again now and then.
"""

import math

# Credit is measured in steps of the server.
_MAX_CREDIT = 64
_CREDIT_PER_TOKEN = 8
_CREDIT_TO_WAKE = 6
# The credit that trickles in with each step. It is the share of its time that a useless draft model still works.
_PROBE_SHARE = 0.04


class Effort:
    """The credit lasts from reply to reply, so that a useless draft model does not start each one with full credit."""

    def __init__(self) -> None:
        # The time of one pass over a few rows. It falls at once and rises slowly, since a hiccup only ever adds time.
        self.pass_s: float | None = None
        self.resting = False
        self._credit = float(_MAX_CREDIT)
        self._earned_at = math.inf

    def spend(self, busy_s: float, step_s: float, *, timed: bool, charged: bool) -> None:
        """Charges for a pass that took `busy_s`.

        A `timed` pass updates the estimate of the draft model's speed. Only a `charged` pass costs credit, unless the
        draft model is too slow to be of any use.
        """
        if timed:
            self._update_pass_time(busy_s)
        # The server gains a token each step by itself, so a draft model that is slower never gets ahead of it.
        too_slow = self.pass_s is not None and self.pass_s > step_s
        if too_slow:
            self._credit = min(self._credit, 0)
        if too_slow or charged:
            self._credit -= busy_s / step_s
        self.resting = self._credit <= 0

    def earn(self, accepted: int, step_s: float, now: float) -> None:
        """Adds the credit for a commit with `accepted` drafted tokens, and for the time since the last commit."""
        steps_waited = max(0.0, now - self._earned_at) / step_s
        self._credit = min(_MAX_CREDIT, self._credit + _CREDIT_PER_TOKEN * accepted + _PROBE_SHARE * steps_waited)
        self._earned_at = now
        if self._credit >= _CREDIT_TO_WAKE:
            self.resting = False

    def _update_pass_time(self, busy_s: float) -> None:
        if self.pass_s is None:
            self.pass_s = busy_s
        else:
            self.pass_s = min(busy_s, 0.8 * self.pass_s + 0.2 * busy_s)
