"""Forecasts each device's signal-to-noise ratio for its next upload, from a base station's late and noisy estimates.

A device's *fade* is the logarithm of its estimated ratio over its mean ratio. The forecast is a linear regression of
the fade on an earlier fade, which each device learns from its own history:

    next fade = mean fade + correlation * (latest fade - mean fade)

So an estimate that is too old or too noisy to say anything is ignored, with no setting to tune.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from edgespec.schedulers.policy import Array, Observation, Observations

# An upload is under way about this long after the plan for it.
_HORIZON_S = 0.08
# The regression remembers about this many plans.
_MEMORY = 200
# A device that has not been seen for this long is forgotten.
_FORGET_AFTER_S = 60.0
# A deeper fade is an outage, which would swamp the regression.
_DEEPEST_FADE = math.log(1e-2)


@dataclass
class _Fades:
    """One device's recent fades, each with its time, and the running moments of the regression."""

    recent: deque[tuple[float, float]] = field(default_factory=deque)
    count: int = 0
    mean: float = 0.0
    # This prior makes the correlation start at 0.
    variance: float = 1.0
    covariance: float = 0.0

    def forecast(self, fade: float, lag_s: float, now: float) -> float:
        """Learns from the latest fade, and returns the one to expect `lag_s` after it."""
        self.recent.append((now, fade))
        while len(self.recent) > 1 and self.recent[1][0] <= now - lag_s:
            self.recent.popleft()
        earlier_at, earlier = self.recent[0]
        if earlier_at <= now - lag_s:
            self.count += 1
            rate = 1 / min(self.count + 4, _MEMORY)
            self.mean += rate * (fade - self.mean)
            self.variance += rate * ((earlier - self.mean) ** 2 - self.variance)
            self.covariance += rate * ((earlier - self.mean) * (fade - self.mean) - self.covariance)
        correlation = min(1.0, max(0.0, self.covariance / (self.variance + 1e-9)))
        return self.mean + correlation * (fade - self.mean)


class FadingForecast:
    def __init__(self) -> None:
        self._by_device: dict[str, _Fades] = {}

    def snrs(self, observations: Observations) -> Array:
        """Takes the latest estimates, and returns the ratio to plan with for each device."""
        now = observations.now
        self._by_device = {
            name: fades for name, fades in self._by_device.items() if fades.recent[-1][0] > now - _FORGET_AFTER_S
        }
        return np.array([self._snr(device, now) for device in observations.devices.values()])

    def _snr(self, device: Observation, now: float) -> float:
        if not (device.snr and device.instant_snr):
            return device.snr
        fade = max(_DEEPEST_FADE, math.log(device.instant_snr / device.snr))
        fades = self._by_device.setdefault(device.device, _Fades())
        return device.snr * math.exp(fades.forecast(fade, device.instant_age_s + _HORIZON_S, now))
