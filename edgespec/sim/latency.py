"""Percentiles of how long replies took, which also count the replies that the end of the run cut short.

Leaving those out would keep only the quick replies of a slow policy. So an unfinished reply is *censored*: it counts as
taking longer than it had waited, and Kaplan and Meier's estimator gives the distribution.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgespec.core.sampling import Floats

# A percentile is given only if, with at least this probability, some sample lies beyond its true value.
_CONFIDENCE = 0.95


def survival_curve(replies: Sequence[Mapping[str, Any]], metric: str) -> tuple[Floats, Floats]:
    """Returns rising times, and the share of replies whose `metric` ("ttft_s" or "latency_s") is at most each.

    The share stops short of 1 if the longest wait had not ended.
    """
    observed_s = [reply[metric] for reply in replies if reply[metric] is not None]
    censored_s = [_censoring_time_s(reply) for reply in replies if reply[metric] is None]
    times_s, ended = np.unique(np.array(observed_s, float), return_counts=True)
    still_waiting = len(replies) - np.searchsorted(np.sort(observed_s + censored_s), times_s)
    return times_s, 1 - np.cumprod(1 - ended / still_waiting)


def percentile(replies: Sequence[Mapping[str, Any]], metric: str, percent: float) -> float | None:
    """Returns the time at which the curve reaches `percent`, or None if it never does or has too few samples."""
    if sample_count(replies, metric) < samples_needed(percent):
        return None
    times_s, shares = survival_curve(replies, metric)
    # The margin is for the rounding of the curve's product.
    index = int(np.searchsorted(shares, percent / 100 - 1e-9))
    return float(times_s[index]) if index < len(times_s) else None


def sample_count(replies: Sequence[Mapping[str, Any]], metric: str) -> int:
    """Counts the waits that ended."""
    return sum(reply[metric] is not None for reply in replies)


def samples_needed(percent: float) -> int:
    """Returns 5 for the median, 59 for the 95th percentile and 299 for the 99th. `percent` lies between 0 and 100."""
    share = max(percent, 100 - percent) / 100
    return math.ceil(math.log(1 - _CONFIDENCE) / math.log(share))


def _censoring_time_s(reply: Mapping[str, Any]) -> float:
    # A reply that its device gave up on never ends. A run stored by release 1 has neither of these columns.
    return math.inf if reply.get("failed") else float(reply.get("waited_s", 0.0))
