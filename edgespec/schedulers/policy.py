"""The interface of a scheduling policy, and the observations that it plans from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Mode, Plan, Report

Array = NDArray[Any]

# A policy plans at the end of the first step that is this long after its last plan.
PLAN_PERIOD_S = 0.1
_PLAN_PERIOD_MARGIN = 1.1
# A device that has nothing to send keeps this part of its share.
RESTING_SHARE = 0.01


@dataclass(frozen=True, kw_only=True)
class Observation(Report):
    """What a policy knows of one reply: the device's last report, the server's counts, and the radio's measurements.

    An unknown `uplink_bps` is infinite here.
    """

    mode: Mode = "stream"
    # Whether the device sends over the shared channel, so that a plan's `uplink_share` applies to it.
    shared: bool = False
    context: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens_per_s: float = 0.0
    # The share of recent steps before which the server ran its own draft model for this reply.
    server_drafting: float = 0.0
    # The device's name, which lasts from reply to reply, and the group that it declares.
    device: str = ""
    group: str = ""
    # Whether the device is working on a lockstep draft, or will be once it has the commit that is about to be sent.
    has_turn: bool = False

    # The rest comes from a base station: a simulated cell's, or a radio controller beside the daemon.
    # An estimate of the signal-to-noise ratio with its fading, on the scale of `snr`, and how old it is.
    instant_snr: float = 0.0
    instant_age_s: float = 0.0
    # The power at which `snr` and `uplink_bps` hold. It is 0 if a plan cannot set the power.
    max_transmit_power_w: float = 0.0
    # While it radiates the power P, the device draws P / amplifier_efficiency + circuit_power_w more.
    amplifier_efficiency: float = 1.0
    circuit_power_w: float = 0.0

    def __post_init__(self) -> None:
        """The report has been checked already."""


@dataclass(frozen=True)
class Observations:
    """All replies that are not queued, by id. The last axis of every array here has one entry for each, in order.

    The papers give each device one reply, hence the name `devices`. A device with several replies is in it repeatedly.
    """

    now: float
    curve: CostCurve
    devices: Mapping[int, Observation]

    def column(self, name: str) -> Array:
        """Returns one field of every device's Observation."""
        return np.array([getattr(device, name) for device in self.devices.values()])

    def equal_shares(self) -> Array:
        """Divides the shared channel equally. A device with a link of its own gets 0."""
        shared = self.column("shared")
        return np.where(shared, 1 / max(1, shared.sum()), 0.0)

    def senders(self) -> Array:
        """Returns whether each device may upload before the next plan.

        If there is a new plan after every step, a lockstep device sends nothing while its draft is at the server.
        """
        plans_follow_steps = self.step_s(1, 1) > _PLAN_PERIOD_MARGIN * PLAN_PERIOD_S
        rests = plans_follow_steps & (self.column("mode") == "lockstep") & ~self.column("has_turn")
        return np.asarray(~rests)

    def rates_bps(self, shares: Array, powers_w: ArrayLike = np.inf, snrs: ArrayLike | None = None) -> Array:
        """Returns each device's uplink rate at the given shares and transmit powers, by default its highest.

        Let R be the rate with the whole channel. A share x of the band gives R x log(1 + s / x) / log(1 + snr),
        because the same power then meets less noise. Here s is the device's entry in `snrs`, or else its mean snr,
        scaled down with its power. Where the snr is unknown, x is a share of time and gives R x.
        """
        mean_snr = self.column("snr")
        max_powers_w = self.column("max_transmit_power_w")
        power_ratio = np.where(max_powers_w > 0, np.minimum(1, powers_w / np.maximum(max_powers_w, 1e-30)), 1.0)
        snr = power_ratio * (mean_snr if snrs is None else np.asarray(snrs))
        shares = np.maximum(shares, 1e-9)
        gain = np.where(mean_snr > 0, np.log1p(snr / shares) / np.log1p(np.maximum(mean_snr, 1e-300)), 1.0)
        return np.where(self.column("shared"), shares * gain, 1.0) * self.column("uplink_bps")

    def transmitting_w(self, powers_w: ArrayLike) -> Array:
        """Returns what each device draws while it is on the air at the given transmit power."""
        radiated_w = np.minimum(powers_w, self.column("max_transmit_power_w"))
        return np.asarray(radiated_w / self.column("amplifier_efficiency") + self.column("circuit_power_w"))

    def step_s(self, rows: ArrayLike, replies: ArrayLike | None = None) -> Array:
        """Returns the time to verify `rows` rows for `replies` replies, by default all. That may be several steps."""
        mean_context = sum(device.context for device in self.devices.values()) / len(self.devices)
        count = np.asarray(len(self.devices) if replies is None else replies)
        return self.curve.many_seconds(np.asarray(rows), count * mean_context, np.asarray(rows) * mean_context)


class Policy(Protocol):
    """Decides how much each device drafts.

    If the class is a dataclass, its fields are the parameters that users can set. It may have a `mode`, which is its
    default in the simulator, and a `barrier_s`, which is how long a lockstep round waits for late devices.
    """

    def plan(self, state: Any, observations: Observations) -> tuple[Any, Mapping[int, Plan]]:
        """Returns the policy's next state, and a plan for each device. `state` is the last one, or None at first."""


def expected_tokens(acceptance: ArrayLike, length: ArrayLike) -> Array:
    """Returns the mean tokens that a draft of length L commits at acceptance rate a: (1 - a^(L + 1)) / (1 - a)."""
    a = np.minimum(acceptance, 1 - 1e-9)
    return np.asarray((1 - a ** (np.asarray(length) + 1)) / (1 - a))
