"""The cost curve, which predicts how long a forward pass takes from its rows and their context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The weight of the latest forward pass in the running mean of an overrun.
_OVERRUN_SMOOTHING = 0.1
# The same for a slowdown, which has to follow one prompt's prefill as its context grows.
_SLOWDOWN_SMOOTHING = 0.3
_MAX_SLOWDOWN = 3.0


class CostCurve:
    """seconds = base(rows) + per_reply_s * reply_context + per_row_s * row_context

    `base` joins the measured `seconds_by_rows` with straight lines, and need not rise steadily. Its last point is the
    largest step. The other two terms are attention. A reply's KV cache is read from memory once for all its rows, so
    `reply_context` sums the context length over replies. Each row then does its own arithmetic on that cache, so
    `row_context` sums it over rows.
    """

    def __init__(self, seconds_by_rows: Mapping[int, float], per_reply_s: float = 0.0, per_row_s: float = 0.0) -> None:
        self.seconds_by_rows = dict(sorted(seconds_by_rows.items()))
        self.max_rows: int = max(self.seconds_by_rows)
        self.per_reply_s = per_reply_s
        self.per_row_s = per_row_s
        self._measured_rows = list(self.seconds_by_rows)
        self._measured_s = list(self.seconds_by_rows.values())
        self._base_s: list[float] = self._interpolate(np.arange(self.max_rows + 1)).tolist()
        self._cheapest_row_s: dict[int, float] = {}

    def seconds(self, rows: int, reply_context: int = 0, row_context: int = 0) -> float:
        return self._base_s[rows] + self.per_reply_s * reply_context + self.per_row_s * row_context

    def cheapest_row_s(self, rows: int) -> float:
        """Returns the least time for each row that any number of further rows adds to a step of `rows` rows."""
        if rows not in self._cheapest_row_s:
            later_s = enumerate(self._base_s[rows + 1 :], 1)
            added_s = ((seconds - self._base_s[rows]) / added for added, seconds in later_s)
            self._cheapest_row_s[rows] = min(added_s, default=math.inf)
        return self._cheapest_row_s[rows]

    def many_seconds(self, rows: NDArray[Any], reply_context: NDArray[Any], row_context: NDArray[Any]) -> NDArray[Any]:
        """Like `seconds`, for arrays. More rows than `max_rows` cost as much as the full steps that they would fill."""
        base_s = self._interpolate(rows) * np.maximum(1, rows / self.max_rows)
        return np.asarray(base_s + self.per_reply_s * reply_context + self.per_row_s * row_context)

    def _interpolate(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.interp(rows, self._measured_rows, self._measured_s))


class Overrun:
    """The running mean of how much longer forward passes take than their cost curve says.

    The curve has only the model's own time. The server also plans, samples and sends, and is slower while something
    else loads the memory bus.
    """

    def __init__(self) -> None:
        self._mean_s = 0.0
        self._began_at = 0.0
        self._expected_s: float | None = None

    @property
    def seconds(self) -> float:
        return max(0.0, self._mean_s)

    def expect(self, seconds: float, began_at: float) -> None:
        """Says what the curve predicts for a pass, which the next `measure` then times."""
        self._began_at = began_at
        self._expected_s = seconds

    def measure(self, now: float) -> None:
        """Counts the expected pass, if there is one. A hiccup counts as no more than twice the expected time."""
        if self._expected_s is not None:
            overrun_s = min(now - self._began_at - self._expected_s, self._expected_s)
            self._mean_s += _OVERRUN_SMOOTHING * (overrun_s - self._mean_s)
            self._expected_s = None

    def discard(self) -> None:
        """Leaves the expected pass untimed."""
        self._expected_s = None


class Slowdown:
    """The running mean of forward passes' times, as a ratio to what their cost curve says.

    The curve is measured at a few hundred tokens of context, where attention's cost is hard to tell from noise. That
    term differs by a factor of two between starts, and it is a large part of a chunk of prefill far into a prompt.
    """

    def __init__(self) -> None:
        self.ratio = 1.0

    def measure(self, seconds: float, expected_s: float) -> None:
        ratio = min(max(seconds / expected_s, 1 / _MAX_SLOWDOWN), _MAX_SLOWDOWN)
        self.ratio += _SLOWDOWN_SMOOTHING * (ratio - self.ratio)
