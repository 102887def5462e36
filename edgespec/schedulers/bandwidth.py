"""Multi-SPIN's bandwidth allocation: for given draft lengths, the shares that get the last draft uploaded soonest.

Device k drafts L_k tokens. It takes t_k to draft each, and u_k to upload each with the whole channel. To be ready at
time T it needs the fraction c_k = L_k u_k / (T - L_k t_k) of its whole-channel rate. The optimum is the least T at
which the shares of the band that give those rates add up to 1.
"""

from importlib import import_module

import numpy as np

from edgespec.core.errors import EdgespecError, needs_extra
from edgespec.schedulers.policy import Array, Observations

_TOLERANCE = 1e-6


class BandwidthProblem:
    """The last axis of each array has one entry for each device. Any other axes hold independent problems."""

    def __init__(self, observations: Observations) -> None:
        self.draft_s = observations.column("pass_s")
        self.upload_s = observations.column("token_bits") / observations.column("uplink_bps")
        self._shared = observations.column("shared")
        snr = observations.column("snr")
        self._fdma = self._shared & (snr > 0)
        self._snr = np.where(self._fdma, snr, 1.0)
        self._capacity = np.log1p(self._snr)

    def shares(self, lengths: Array, ready_s: Array) -> tuple[Array, Array]:
        """Returns the share that each device needs to be ready at `ready_s`, and how fast that falls as time is added.

        The share is over 1 for a device that even the whole channel could not make ready.
        """
        slack_s = np.maximum(ready_s - lengths * self.draft_s, 1e-12)
        need = lengths * self.upload_s / slack_s
        # At snr s, the share x must solve x log(1 + s/x) = c log(1 + s), where c is `need`.
        # With z = log(1 + s/x) and w = c log(1 + s) / s, that becomes z = log(1 + z/w).
        # The solution is Lambert's W on its lower branch. Newton's method descends to it from this upper bound.
        w = np.minimum(need + 1e-30, 1) * (self._capacity / self._snr * (1 - 1e-12))
        z = -2 * np.log(w)
        for _ in range(3):
            z -= (z - np.log1p(z / w)) * (w + z) / (w + z - 1)
        share = np.where(self._fdma, self._snr * w / z, need * self._shared)
        slope = np.where(self._fdma, self._capacity * (w + z) / (z * (w + z - 1)), self._shared) * need / slack_s
        late = lengths * (self.draft_s + self.upload_s) > ready_s * (1 + 1e-9)
        return np.where(late, 2.0, share), slope

    def solve(self, lengths: Array, guess_s: Array | float = 0.0) -> tuple[Array, Array]:
        """Returns the earliest time at which all drafts can be ready, and the shares for it.

        It uses Newton's method on 1 / (the sum of the shares), which is nearly linear in that time.
        """
        least_s = (lengths * (self.draft_s + self.upload_s)).max(-1, keepdims=True)
        ready_s = np.maximum(least_s, guess_s)
        for _ in range(60):
            shares, slopes = self.shares(lengths, ready_s)
            total = shares.sum(-1, keepdims=True)
            if ((abs(total - 1) < _TOLERANCE) | ((total < 1) & (ready_s <= least_s))).all():
                break
            step_s = (total - 1) * np.maximum(total, 0.5) / (slopes.sum(-1, keepdims=True) + 1e-300)
            ready_s = np.maximum(least_s, ready_s + step_s)
        return ready_s[..., 0], shares

    def solve_with_cvxpy(self, lengths: Array) -> tuple[float, Array]:
        """Solves the same problem as a convex program. It works in milliseconds, because solvers fail on SI units."""
        with needs_extra("cvxpy"):
            cp = import_module("cvxpy")
        shares = cp.Variable(len(lengths), nonneg=True)
        ready_ms = cp.Variable()
        in_band = -cp.rel_entr(shares, shares + self._snr)
        rates = cp.multiply(self._fdma / self._capacity, in_band) + cp.multiply(self._shared & ~self._fdma, shares)
        draft_ms = 1e3 * lengths * self.draft_s
        upload_ms = 1e3 * lengths * self.upload_s
        constraints = [cp.sum(shares) <= 1, (draft_ms + upload_ms).max() <= ready_ms]
        sending = np.flatnonzero(self._shared & (upload_ms > 0))
        if len(sending):
            uploads_ms = cp.multiply(upload_ms[sending], cp.inv_pos(rates[sending]))
            constraints.append(draft_ms[sending] + uploads_ms <= ready_ms)
        cp.Problem(cp.Minimize(ready_ms), constraints).solve(solver=cp.CLARABEL)
        if shares.value is None or ready_ms.value is None:
            raise EdgespecError("cvxpy found no shares for this cell; use solver=fast")
        return float(ready_ms.value) / 1e3, np.maximum(shares.value, 0) * (self._shared & (upload_ms > 0))
