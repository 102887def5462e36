"""An FDMA cell, in which each phone sends over its own share of the band, one time slot after another.

Each slot is sent with the share and the power that hold when it begins. So a new plan also applies to a message that is
half sent, and the phones never use more than the whole band between them.

A signal-to-noise ratio (SNR) is linear here, unless its name ends in `_db`.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.config.units import dbm_to_watts
from edgespec.core.messages import MAX_SNR, MIN_SNR, Plan
from edgespec.drafting.energy import EnergyMeter
from edgespec.sim.radio.channel import BLOCK_SLOTS, SLOT_S, RadioChannel, slot_at
from edgespec.sim.radio.link_adaptation import LinkAdaptation
from edgespec.sim.route import Deliver, Route
from edgespec.sim.scenario import CellConfig
from edgespec.sim.virtual_time import Clock

_MIN_SHARE = 1e-4


class Band:
    """A cell's spectrum, and the share of it that the policy has allotted to each phone with an open call.

    Without `adaptation`, links run at Shannon's rate. `end_s` is the time at which the run ends.
    """

    def __init__(self, cell: CellConfig, adaptation: LinkAdaptation | None, end_s: float) -> None:
        self.cell = cell
        self.adaptation = adaptation
        self.end_s = end_s
        self._shares: dict[Route, float] = {}
        self._total_share = 0.0

    def allot(self, phone: Route, share: float | None) -> None:
        """Sets a phone's share. None asks for an equal share, and 0 releases it."""
        self._total_share -= self._shares.pop(phone, 0.0)
        if share is None:
            share = self._newcomers_share()
        if share:
            self._shares[phone] = share
            self._total_share += share

    def uplink_share(self, phone: Route) -> float:
        """If the shares add up to more than the band, all shrink alike."""
        if phone not in self._shares:
            # It is sending what was left in its queue when its call ended.
            return self._newcomers_share()
        return max(_MIN_SHARE, self._shares[phone] / max(1.0, self._total_share))

    def downlink_share(self) -> float:
        return 1 / max(1, len(self._shares))

    def _newcomers_share(self) -> float:
        return 1 / (len(self._shares) + 1)


class CellRoute(Route):
    """The link of a phone that can transmit at up to `power_dbm`. It uses the band of the server that it calls."""

    def __init__(
        self, clock: Clock, bands: Sequence[Band], channel: RadioChannel, power_dbm: float, meter: EnergyMeter
    ) -> None:
        self._clock = clock
        self._bands = bands
        self._band = bands[0]
        self._channel = channel
        self._meter = meter
        self._max_power_w = dbm_to_watts(power_dbm)
        self._power_w = self._max_power_w
        cell = self._band.cell
        downlink_gain_db = cell.station_power_dbm - power_dbm + cell.noise_figure_db - cell.phone_noise_figure_db
        self._downlink_gain = 10 ** (downlink_gain_db / 10)
        self._up = _SlotQueue(clock, self._band, channel, self._uplink_allocation, self._charge_airtime)
        self._down = _SlotQueue(clock, self._band, channel, self._downlink_allocation, lambda seconds: None)
        # Energy here follows power and time on the air, in place of the radio's figure for each bit.
        meter.up_bit_j = 0.0

    def send_up(self, size_bytes: int, deliver: Deliver) -> None:
        self._up.send(size_bytes, deliver)

    def send_down(self, size_bytes: int, deliver: Deliver) -> None:
        self._down.send(size_bytes, deliver)

    def attach(self, server: int) -> None:
        self.release()
        self._band = self._bands[server]
        self._band.allot(self, None)

    def follow(self, plan: Plan) -> None:
        self._band.allot(self, plan.uplink_share)
        self._power_w = min(plan.transmit_power_w or math.inf, self._max_power_w)

    def release(self) -> None:
        self._band.allot(self, 0.0)
        self._power_w = self._max_power_w

    def station(self, now: float) -> int:
        return self._channel.station(now)

    def next_handover_at(self, now: float) -> float:
        return self._channel.next_handover_at(now)

    def channel(self, now: float) -> tuple[float, float]:
        """The rate and the mean SNR are both for the whole band, at full power."""
        block, slot = divmod(slot_at(now), BLOCK_SLOTS)
        snr = _reportable(self._channel.block(block).mean_snr[slot])
        efficiency = math.log2(1 + snr)
        if adaptation := self._band.adaptation:
            # Policies scale this rate to a share by Shannon's formula. Correct it so that, at the present share, they
            # arrive at the rate that link adaptation really gives.
            snr_in_share = snr / self._band.uplink_share(self)
            mcs_efficiency, error_rate = adaptation.send(snr_in_share, snr_in_share)
            efficiency *= mcs_efficiency * (1 - error_rate) / math.log2(1 + snr_in_share)
        return max(1.0, self._band.cell.bandwidth_hz * efficiency), snr

    def measure(self, now: float) -> dict[str, float]:
        delay_s = self._band.cell.csi_delay_s
        block, slot = divmod(slot_at(max(0.0, now - delay_s)), BLOCK_SLOTS)
        whole_band_bps, snr = self.channel(now)
        share = self._band.uplink_share(self)
        rate_bps = whole_band_bps * share * math.log1p(snr / share) / math.log1p(snr)
        radio = self._meter.radio
        return {
            "uplink_bps": whole_band_bps,
            "snr": snr,
            "instant_snr": _reportable(self._channel.block(block).estimated_snr[slot]),
            "instant_age_s": delay_s,
            "max_transmit_power_w": self._max_power_w,
            "amplifier_efficiency": radio.amplifier_efficiency,
            "circuit_power_w": radio.circuit_power_w,
            "bit_j": radio.transmitting_w(self._max_power_w) / rate_bps,
        }

    def _uplink_allocation(self) -> tuple[float, float]:
        """A phone puts all of its planned power into its share."""
        share = self._band.uplink_share(self)
        return share, self._power_w / self._max_power_w / share

    def _downlink_allocation(self) -> tuple[float, float]:
        """The base station spreads its power over the whole band, and divides the band equally."""
        return self._band.downlink_share(), self._downlink_gain

    def _charge_airtime(self, seconds: float) -> None:
        self._meter.transmitted(self._power_w, seconds, self._clock.now)


def _reportable(snr: float) -> float:
    return min(MAX_SNR, max(MIN_SNR, float(snr)))


@dataclass
class _Message:
    bits_left: float
    deliver: Deliver


class _SlotQueue:
    """One direction of a phone's connection.

    `allocation` returns the share of the band, and the factor by which to multiply the channel's SNR. `on_air` is told
    how long the sender has transmitted.
    """

    def __init__(
        self,
        clock: Clock,
        band: Band,
        channel: RadioChannel,
        allocation: Callable[[], tuple[float, float]],
        on_air: Callable[[float], None],
    ) -> None:
        self._clock = clock
        self._cell = band.cell
        self._adaptation = band.adaptation
        self._end_s = band.end_s
        self._channel = channel
        self._allocation = allocation
        self._on_air = on_air
        self._messages: deque[_Message] = deque()
        self._free_at = 0.0
        self._must_retransmit = False
        # Nothing is delivered before this time, because earlier data is still on its way.
        self._held_until = 0.0

    def send(self, size_bytes: int, deliver: Deliver) -> None:
        self._messages.append(_Message(8.0 * size_bytes, deliver))
        if len(self._messages) == 1:
            self._send_slot()

    def _send_slot(self) -> None:
        """Sends what fits in the rest of the current slot, and comes back at the next if anything is left."""
        start_s = max(self._clock.now, self._free_at)
        slot = slot_at(start_s)
        self._free_at = (slot + 1) * SLOT_S
        share, gain = self._allocation()
        efficiency, lost = self._slot_outcome(slot, gain)
        # During a handover or an outage there is no rate, and the transmitter is off.
        if efficiency:
            if lost:
                self._must_retransmit = True
            else:
                self._free_at = self._drain(share * self._cell.bandwidth_hz * efficiency, start_s, self._free_at)
            self._on_air(self._free_at - start_s)
        # The limit on time keeps a dead channel from running forever.
        if self._messages and self._free_at <= self._end_s:
            self._clock.at(self._free_at, self._send_slot)

    def _drain(self, rate_bps: float, time_s: float, until_s: float) -> float:
        """Sends the queued messages from `time_s` on, and returns the time at which it stops."""
        if self._must_retransmit:
            # A retransmission comes late, and the data behind it cannot be delivered before it.
            self._held_until = max(self._held_until, time_s + self._cell.retransmission_s - SLOT_S)
            self._must_retransmit = False
        while self._messages:
            message = self._messages[0]
            capacity_bits = rate_bps * (until_s - time_s)
            if message.bits_left > capacity_bits:
                message.bits_left -= capacity_bits
                return until_s
            time_s += message.bits_left / rate_bps
            self._messages.popleft()
            self._clock.at(max(time_s, self._held_until) + self._cell.rtt_s / 2, message.deliver)
        return time_s

    def _slot_outcome(self, slot: int, gain: float) -> tuple[float, bool]:
        """Returns the slot's spectral efficiency, and whether the data that is sent in it is lost."""
        block = self._channel.block(slot // BLOCK_SLOTS)
        index = slot % BLOCK_SLOTS
        snr = gain * float(block.snr[index])
        if not (self._adaptation and snr):
            return math.log2(1 + snr), False
        # The MCS was picked from the previous slot's SNR.
        known_snr = gain * float(block.snr[max(0, index - 1)])
        efficiency, error_rate = self._adaptation.send(known_snr, snr)
        return efficiency, bool(block.error_draws[index] < error_rate)
