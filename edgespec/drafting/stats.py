"""What a device knows about itself, carries from reply to reply, and reports to the server."""

from collections.abc import Callable
from dataclasses import dataclass, field

from edgespec.core.messages import Report
from edgespec.drafting.calibration import Calibration
from edgespec.drafting.effort import Effort
from edgespec.drafting.energy import EnergyMeter

# With each token the counts fade, and the prior comes back. It is hopeful, or a drafter that a policy has rested would
# never get another chance.
_FADE = 0.995
_PRIOR_TRIALS = 3
_PRIOR_ACCEPTANCE = 0.9


@dataclass
class DeviceStats:
    meter: EnergyMeter = field(default_factory=EnergyMeter)
    weight: float = 1.0
    # At a time: the uplink's rate with the whole channel, and its signal-to-noise ratio then. Each is 0 if unknown.
    channel: Callable[[float], tuple[float, float]] = lambda now: (0.0, 0.0)
    calibration: Calibration = field(default_factory=Calibration)
    effort: Effort = field(default_factory=Effort)
    entropy: float = 0.0
    _hits: float = 0.0
    _trials: float = 0.0

    def count(self, tokens: int, trials: int, hits: int) -> None:
        """Of `tokens` committed ones, `trials` had a first guess, and `hits` of those were right."""
        fade = _FADE**tokens
        self._trials, self._hits = fade * self._trials + trials, fade * self._hits + hits

    def report(self, now: float, rtt_s: float, token_bits: float, *, has_model: bool) -> Report:
        meter, (uplink_bps, snr) = self.meter, self.channel(now)
        meter.advance(now)
        return Report(
            rtt_s=rtt_s,
            uplink_bps=uplink_bps,
            snr=snr,
            has_model=has_model,
            pass_s=(self.effort.pass_s or 0.0) * has_model,
            acceptance=(self._hits + _PRIOR_TRIALS * _PRIOR_ACCEPTANCE) / (self._trials + _PRIOR_TRIALS),
            entropy=self.entropy,
            token_bits=token_bits,
            energy_j=meter.energy_j,
            budget_w=meter.budget_w,
            backlog_j=meter.backlog_j,
            base_w=meter.base_w,
            drafting_w=meter.drafting_w,
            bit_j=meter.radio.up_j_per_bit,
            weight=self.weight,
        )
