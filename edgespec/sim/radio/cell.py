"""An FDMA cell, in which each phone sends over its own share of the band, one time slot after another.

A signal-to-noise ratio (SNR) is linear here, unless its name ends in `_db`.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from edgespec.sim.phone import Route
from edgespec.sim.radio.channel import BLOCK_SLOTS, SLOT_S, RadioChannel
from edgespec.sim.scenario import CellConfig
from edgespec.sim.traces import Series

# The code rates, in 1024ths, for each modulation order. They are from 3GPP TS 38.214, table 6.1.4.1-1.
_CODE_RATES = {
    2: (120, 157, 193, 251, 308, 379, 449, 526, 602, 679),
    4: (340, 378, 434, 490, 553, 616, 658),
    6: (466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948),
}
# The spectral efficiency of each modulation and coding scheme (MCS), in bit/s/Hz.
EFFICIENCIES = [order * rate / 1024 for order, rates in _CODE_RATES.items() for rate in rates]
_TARGET_ERROR_RATE = 0.1
_SHANNON_GAP_DB = 2.0
_MIN_SHARE = 1e-4


class LinkAdaptation:
    """Picks the fastest MCS whose block error rate is at most 10%. `table` gives that rate by SNR for each MCS."""

    def __init__(self, table: Mapping[int, Series] | None) -> None:
        curves = table or {mcs: _default_error_curve(efficiency) for mcs, efficiency in enumerate(EFFICIENCIES)}
        self._schemes = [(EFFICIENCIES[mcs], curve) for mcs, curve in curves.items()]
        # Error rates fall as the SNR rises, and np.interp needs ascending points, so they are negated.
        thresholds_db = [
            np.interp(-_TARGET_ERROR_RATE, -curve.values, curve.points, right=np.inf) for curve in curves.values()
        ]
        self._thresholds_db: list[float] = np.maximum.accumulate(thresholds_db).tolist()

    def send(self, known_snr: float, snr: float) -> tuple[float, float]:
        """Picks an MCS for `known_snr`. Returns its spectral efficiency, and its block error rate at the true `snr`."""
        usable_schemes = bisect_right(self._thresholds_db, _to_db(known_snr))
        efficiency, curve = self._schemes[max(0, usable_schemes - 1)]
        return efficiency, float(np.interp(_to_db(snr), *curve, left=1))


def _default_error_curve(efficiency: float) -> Series:
    """The error rate is 10% at 2 dB above Shannon's limit, and falls tenfold with each further dB."""
    threshold_db = 10 * math.log10(2**efficiency - 1) + _SHANNON_GAP_DB
    return Series(threshold_db + np.array([-1.0, 0, 1, 2, 3]), np.array([1, 0.1, 0.01, 0.001, 0]))


def _to_db(snr: float) -> float:
    return 10 * math.log10(snr + 1e-30)


class Band:
    """The cell's spectrum, and the share of it that the policy has allotted to each phone with an open reply.

    Without `adaptation`, links run at Shannon's rate. `end_s` is the time at which the run ends.
    """

    def __init__(self, cell: CellConfig, adaptation: LinkAdaptation | None, end_s: float) -> None:
        self.cell = cell
        self.adaptation = adaptation
        self.end_s = end_s
        self._shares: dict[RadioChannel, float] = {}
        self._total_share = 0.0

    def route(self, channel: RadioChannel, power_dbm: float) -> Route:
        """Links one more phone, which transmits at `power_dbm`."""
        station_gain = 10 ** ((self.cell.station_power_dbm - power_dbm) / 10)
        return Route(
            up=_CellPipe(self, channel, partial(self._uplink_allocation, channel)),
            down=_CellPipe(self, channel, partial(self._downlink_allocation, station_gain)),
            channel=partial(self._report, channel),
            allot=partial(self._allot, channel),
        )

    def _allot(self, channel: RadioChannel, share: float | None) -> None:
        """Sets a phone's share. None asks for an equal share, and 0 releases it."""
        self._total_share -= self._shares.pop(channel, 0.0)
        if share is None:
            share = self._newcomers_share()
        if share:
            self._shares[channel] = share
            self._total_share += share

    def _newcomers_share(self) -> float:
        return 1 / (len(self._shares) + 1)

    def _uplink_allocation(self, channel: RadioChannel) -> tuple[float, float]:
        """If the shares add up to more than the band, all shrink alike. A phone puts all its power into its share."""
        share = max(_MIN_SHARE, self._shares.get(channel, 0.0) / max(1.0, self._total_share))
        return share, 1 / share

    def _downlink_allocation(self, station_gain: float) -> tuple[float, float]:
        """The base station spreads its power over the whole band, and divides the band equally."""
        return 1 / max(1, len(self._shares)), station_gain

    def _report(self, channel: RadioChannel, now: float) -> tuple[float, float]:
        """Returns what the phone tells the server: its uplink's rate and its mean SNR, both over the whole band."""
        block, slot = divmod(int(now / SLOT_S), BLOCK_SLOTS)
        snr = min(1e12, max(1e-7, float(channel.block(block).mean_snr[slot])))
        efficiency = math.log2(1 + snr)
        if self.adaptation:
            # Policies scale this rate to a share by Shannon's formula. Correct it so that, at the present share, they
            # arrive at the rate that link adaptation really gives.
            snr_in_share = snr / (self._shares.get(channel) or self._newcomers_share())
            mcs_efficiency, error_rate = self.adaptation.send(snr_in_share, snr_in_share)
            efficiency *= mcs_efficiency * (1 - error_rate) / math.log2(1 + snr_in_share)
        return max(1.0, self.cell.bandwidth_hz * efficiency), snr


class _CellPipe:
    """One direction of a phone's connection.

    `allocation` returns the share of the band, and the factor by which to multiply the channel's SNR. A message keeps
    the allocation that held when it was sent.
    """

    def __init__(self, band: Band, channel: RadioChannel, allocation: Callable[[], tuple[float, float]]) -> None:
        self._band = band
        self._channel = channel
        self._allocation = allocation
        self._free_at = 0.0
        self._last_arrival_at = 0.0

    def arrival(self, size_bytes: int, now: float) -> float:
        cell = self._band.cell
        share, gain = self._allocation()
        bits_left = 8.0 * size_bytes
        time_s = max(now, self._free_at)
        slot = int(time_s / SLOT_S)
        must_retransmit = False
        retransmitted_at = 0.0

        # The limit on time keeps a dead channel from looping forever.
        while bits_left > 0 and time_s <= self._band.end_s:
            efficiency, lost = self._slot_outcome(slot, gain)
            rate_bps = share * cell.bandwidth_hz * efficiency
            slot += 1
            slot_ends_at = slot * SLOT_S
            if lost:
                must_retransmit = True
            elif rate_bps:
                if must_retransmit:
                    # A retransmission comes late, and the data behind it cannot be delivered before it.
                    retransmitted_at = max(retransmitted_at, time_s + cell.retransmission_s - SLOT_S)
                    must_retransmit = False
                capacity_bits = rate_bps * (slot_ends_at - time_s)
                if bits_left <= capacity_bits:
                    time_s += bits_left / rate_bps
                    break
                bits_left -= capacity_bits
            time_s = slot_ends_at

        self._free_at = time_s
        arrives_at = max(time_s, retransmitted_at) + cell.rtt_s / 2
        self._last_arrival_at = max(self._last_arrival_at, arrives_at)
        return self._last_arrival_at

    def _slot_outcome(self, slot: int, gain: float) -> tuple[float, bool]:
        """Returns the slot's spectral efficiency, and whether the data that is sent in it is lost."""
        block = self._channel.block(slot // BLOCK_SLOTS)
        index = slot % BLOCK_SLOTS
        snr = gain * float(block.snr[index])
        if not (self._band.adaptation and snr):
            return math.log2(1 + snr), False
        # The MCS was picked from the previous slot's SNR.
        known_snr = gain * float(block.snr[max(0, index - 1)])
        efficiency, error_rate = self._band.adaptation.send(known_snr, snr)
        return efficiency, bool(block.error_draws[index] < error_rate)
