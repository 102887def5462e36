"""Multi-SPIN chooses the draft lengths and uplink shares with the most goodput, for lockstep rounds behind a barrier.

Device k has acceptance rate a_k and drafts L_k tokens. It takes t_k to draft each, and uploads q_k bits for each at the
rate r_k of its share. A round ends when the slowest device's draft has been verified, so:

goodput = sum_k (1 - a_k^(L_k + 1)) / (1 - a_k) / (max_k L_k (t_k + q_k / r_k) + round trip + verify time)
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from edgespec.core.messages import MAX_DRAFT_LENGTH, Plan
from edgespec.schedulers.bandwidth import BandwidthProblem
from edgespec.schedulers.policy import Array, Observations, expected_tokens

# The upload deadlines that one pass of the search tries, as fractions of its range.
_GRID = np.linspace(0, 1, 25)[1:]
# In a small cell one token matters, so a local search follows. These are the largest cells in which it changes the
# length of one device at a time, and of two.
_MAX_DEVICES_FOR_SINGLES = 32
_MAX_DEVICES_FOR_PAIRS = 8
# This fraction of a round is given up to spread the band more evenly, which guards against fades.
_MARGIN = 2e-4


class LengthProblem:
    """Searches for the best draft lengths. Each candidate is scored with its own best shares of the band."""

    def __init__(self, observations: Observations, max_length: int) -> None:
        self.band = BandwidthProblem(observations)
        count = len(observations.devices)
        self._count = count
        self._lengths = np.arange(max_length + 1)[:, None]
        self._tokens = expected_tokens(observations.column("acceptance"), self._lengths)  # [length, device]
        # The time from the last upload to the next round, by the total number of drafted tokens.
        rows = count + np.arange(count * max_length + 1)
        self.verify_s = observations.column("rtt_s").max() + observations.step_s(rows)

    def uniform(self) -> tuple[Array, float]:
        """Returns the best length for all devices alike, and its goodput. The best shares do not depend on it."""
        token_s, _ = self.band.solve(np.ones(self._count))
        lengths = self._lengths[:, 0]
        goodput = self._tokens.sum(1) / (lengths * token_s + self.verify_s[lengths * self._count])
        return np.full(self._count, goodput.argmax()), float(goodput.max())

    def individual(self) -> Array:
        """Returns a length for each device.

        It fills rounds of many durations greedily, does so again on a finer grid around the best, and then tries the
        neighbours of the result.
        """
        best, goodput = self.uniform()
        # No longer round could win, even with the longest drafts.
        longest_s = self._tokens[-1].sum() / goodput - self.verify_s.min()
        low_s = 0.0
        span_s = longest_s
        ready_s = 0.0
        for _ in range(2):
            drafted = int(best.sum())
            near = slice(max(0, drafted - self._count), drafted + self._count + 1)
            row_s = np.diff(self.verify_s[near]).mean()
            durations_s = low_s + span_s * _GRID
            found, found_goodput, found_s = self._best(self._fill(durations_s, goodput * row_s), durations_s[:, None])
            if found_goodput > goodput:
                best = found
                goodput = found_goodput
            ready_s = found_s
            low_s = max(0.0, found_s - span_s / 8)
            span_s /= 4
        while self._count <= _MAX_DEVICES_FOR_SINGLES:
            found, found_goodput, found_s = self._best(self._neighbours(best), ready_s)
            if found_goodput <= goodput * (1 + 1e-7):
                break
            best = found
            goodput = found_goodput
            ready_s = found_s
        return best

    def _fill(self, durations_s: Array, row_price: float) -> Array:
        """Returns the lengths that best fill each duration, as in a knapsack.

        Tokens are added in order of their gain, less the price of a row, for each share of the band that they need.
        """
        shares, _ = self.band.shares(self._lengths, durations_s[:, None, None])
        gains = np.diff(self._tokens, axis=0).ravel()
        costs = np.where(shares[:, 1:] > 1 + 1e-6, np.inf, np.diff(shares, axis=1)).reshape(len(durations_s), -1)
        worth = np.where(gains > row_price, (gains - row_price) / (costs + 1e-9), gains - row_price)
        order = np.argsort(np.where(costs == np.inf, np.inf, -worth))
        fits = np.take_along_axis(costs, order, 1).cumsum(1) <= 1
        goodput = fits * (self._count + gains[order].cumsum(1)) / (durations_s[:, None] + self.verify_s[1:])
        taken = np.zeros(order.shape, bool)
        np.put_along_axis(taken, order, np.arange(order.shape[1]) <= goodput.argmax(1)[:, None], 1)
        return np.asarray(taken.reshape(len(durations_s), -1, self._count).sum(1))

    def _neighbours(self, lengths: Array) -> Array:
        """Returns the lengths that differ by one token for one device, or in a small cell for two devices or all."""
        one = np.vstack([np.zeros(self._count, int), np.eye(self._count, dtype=int), -np.eye(self._count, dtype=int)])
        first, second = np.triu_indices(len(one), 1)
        steps = (
            np.vstack([one[first] + one[second], one + 1, one - 1]) if self._count <= _MAX_DEVICES_FOR_PAIRS else one
        )
        return np.asarray(np.clip(lengths + steps, 0, len(self._lengths) - 1))

    def _best(self, candidates: Array, guess_s: Array | float) -> tuple[Array, float, float]:
        """Returns the candidate lengths with the most goodput, that goodput, and when their last upload ends."""
        ready_s, _ = self.band.solve(candidates, guess_s)
        tokens = self._tokens[candidates, np.arange(self._count)].sum(1)
        goodput = tokens / (ready_s + self.verify_s[candidates.sum(1)])
        best = goodput.argmax()
        return candidates[best], float(goodput[best]), float(ready_s[best])


@dataclass(frozen=True)
class MultiSpin:
    """Gives each device a draft length of its own."""

    mode: ClassVar = "lockstep"
    max_length: Annotated[int, 1, MAX_DRAFT_LENGTH] = 16
    barrier_s: Annotated[float, "0s", "10s"] = 1.0
    solver: Literal["fast", "cvxpy"] = "fast"

    def lengths(self, problem: LengthProblem) -> Array:
        return problem.individual()

    def plan(self, state: None, observations: Observations) -> tuple[None, dict[int, Plan]]:
        problem = LengthProblem(observations, self.max_length)
        lengths = self.lengths(problem)
        band = problem.band
        if self.solver == "cvxpy":
            _, shares = band.solve_with_cvxpy(lengths)
        else:
            ready_s, _ = band.solve(lengths)
            shares, _ = band.shares(lengths, ready_s + _MARGIN * (ready_s + problem.verify_s[lengths.sum()]))
        # Spare bandwidth is spread evenly. A device that drafts nothing still needs a little, to send an empty draft.
        shares += observations.equal_shares() * (max(0, 1 - shares.sum()) + 0.002 * (lengths == 0))
        shares /= shares.sum() or 1
        plans = (
            Plan(length, uplink_share=share) for length, share in zip(lengths.tolist(), shares.tolist(), strict=True)
        )
        return None, dict(zip(observations.devices, plans, strict=True))


@dataclass(frozen=True)
class UniformMultiSpin(MultiSpin):
    """Gives all devices the same draft length."""

    def lengths(self, problem: LengthProblem) -> Array:
        return problem.uniform()[0]
