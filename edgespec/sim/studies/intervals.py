"""Means over seeds, with their confidence intervals."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from edgespec.core.errors import needs_extra


class Estimate(NamedTuple):
    """The mean of `n` values, and the half-width of its 95% interval. A mean needs one value, and an interval two."""

    n: int
    mean: float | None = None
    half_width: float | None = None

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        if self.mean is None or self.half_width is None:
            return None, None
        return self.mean - self.half_width, self.mean + self.half_width


def estimate(values: Iterable[float | None]) -> Estimate:
    """Averages the values that are not None. The interval is from Student's t distribution.

    Booleans give the share that are true, with no interval, since that distribution does not describe them.
    """
    known = [value for value in values if value is not None]
    if not known:
        return Estimate(0)
    if len(known) == 1 or all(isinstance(value, bool) for value in known):
        return Estimate(len(known), float(np.mean(known)))
    with needs_extra("sim"):
        from scipy.special import stdtrit
    t_quantile = stdtrit(len(known) - 1, 0.975)
    half_width = t_quantile * np.std(known, ddof=1) / math.sqrt(len(known))
    return Estimate(len(known), float(np.mean(known)), float(half_width))


def paired_ratio(values: Mapping[int, float | None], divisors: Mapping[int, float | None]) -> Estimate:
    """Both are keyed by seed. Divides on each seed that has a value and a divisor other than 0, and averages."""
    return estimate(
        value / divisor for seed, divisor in divisors.items() if divisor and (value := values.get(seed)) is not None
    )
