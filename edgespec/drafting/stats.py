"""What a device has learnt about itself. It lasts from reply to reply, and goes to the server's policy in reports."""

from collections.abc import Callable
from dataclasses import dataclass, field

from edgespec.core.calibration import Calibration, HitRate
from edgespec.core.messages import Report
from edgespec.drafting.effort import Effort
from edgespec.drafting.energy import EnergyMeter

# The prior is optimistic, because otherwise a drafter that a policy has switched off would never get another chance.
_PRIOR_GUESSES = 3
_PRIOR_ACCEPTANCE = 0.9


@dataclass
class DeviceStats:
    meter: EnergyMeter = field(default_factory=EnergyMeter)
    # How much this device's tokens count with the server's policy, against those of other devices.
    weight: float = 1.0
    # Given a time, returns the uplink's rate if it had the whole channel, and its signal-to-noise ratio. 0 is unknown.
    channel: Callable[[float], tuple[float, float]] = lambda now: (0.0, 0.0)
    calibration: Calibration = field(default_factory=Calibration)
    effort: Effort = field(default_factory=Effort)
    # The entropy of the latest drafted distributions.
    entropy: float = 0.0
    hit_rate: HitRate = field(default_factory=HitRate)

    @property
    def acceptance(self) -> float:
        """How often the device's best guess at a token has lately been right."""
        return self.hit_rate.estimate(_PRIOR_ACCEPTANCE, _PRIOR_GUESSES)

    def report(self, now: float, rtt_s: float, token_bits: float, *, has_model: bool) -> Report:
        uplink_bps, snr = self.channel(now)
        pass_s = self.effort.pass_s if has_model else None
        meter = self.meter
        meter.advance(now)
        return Report(
            rtt_s=rtt_s,
            uplink_bps=uplink_bps,
            snr=snr,
            has_model=has_model,
            pass_s=pass_s or 0.0,
            acceptance=self.acceptance,
            entropy=self.entropy,
            token_bits=token_bits,
            energy_j=meter.energy_j,
            budget_w=meter.budget_w,
            backlog_j=meter.backlog_j,
            base_w=meter.base_w,
            drafting_w=meter.drafting_w,
            bit_j=meter.up_bit_j,
            weight=self.weight,
        )
