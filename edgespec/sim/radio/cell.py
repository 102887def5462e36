"""An FDMA cell: each phone sends over its own share of the band, slot by slot."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping

import numpy as np

from edgespec.sim.phone import Route
from edgespec.sim.radio.channel import BLOCK_SLOTS, SLOT_S, Channel
from edgespec.sim.scenario import Cell
from edgespec.sim.traces import Series

# Bits per symbol, by MCS: modulation order times code rate, from 3GPP TS 38.214, table 6.1.4.1-1.
_CODES = {
    2: (120, 157, 193, 251, 308, 379, 449, 526, 602, 679),
    4: (340, 378, 434, 490, 553, 616, 658),
    6: (466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948),
}
EFFICIENCIES = [order * rate / 1024 for order, rates in _CODES.items() for rate in rates]
_TARGET_ERRORS = 0.1
_SHANNON_GAP_DB = 2.0
_LEAST_SHARE = 1e-4


class Schemes:
    """Link adaptation. Without a table, errors fall tenfold a dB, and pass 10% at 2 dB from Shannon's limit."""

    def __init__(self, table: Mapping[int, Series] | None) -> None:
        offsets_db = np.array([-1.0, 0, 1, 2, 3])
        curves = table or {
            mcs: Series(10 * math.log10(2**bits - 1) + _SHANNON_GAP_DB + offsets_db, np.array([1, 0.1, 0.01, 0.001, 0]))
            for mcs, bits in enumerate(EFFICIENCIES)
        }
        self._schemes = [(EFFICIENCIES[mcs], curve) for mcs, curve in curves.items()]
        needs_db = [np.interp(-_TARGET_ERRORS, -curve.values, curve.points, right=np.inf) for curve in curves.values()]
        self._needs_db: list[float] = np.maximum.accumulate(needs_db).tolist()

    def send(self, known_snr: float, snr: float) -> tuple[float, float]:
        """The bits per hertz of the fastest scheme that suits `known_snr`, and its chance of an error at `snr`."""
        bits, curve = self._schemes[max(0, bisect_right(self._needs_db, 10 * math.log10(known_snr + 1e-30)) - 1)]
        return bits, float(np.interp(10 * math.log10(snr + 1e-30), *curve, left=1))


class Band:
    """The shares that plans have given out. If they add up to more than the band, all shrink alike."""

    def __init__(self, cell: Cell, schemes: Schemes | None, end_s: float) -> None:
        self.cell, self.schemes, self.end_s = cell, schemes, end_s
        self._shares: dict[Channel, float] = {}
        self._total = 0.0

    def route(self, channel: Channel, power_dbm: float) -> Route:
        def allot(share: float | None) -> None:
            self._total -= self._shares.pop(channel, 0.0)
            if share := 1 / (len(self._shares) + 1) if share is None else share:
                self._shares[channel] = share
                self._total += share

        def report(now: float) -> tuple[float, float]:
            block, slot = divmod(int(now / SLOT_S), BLOCK_SLOTS)
            snr = min(1e12, max(1e-7, float(channel.block(block).mean_snr[slot])))
            efficiency = math.log2(1 + snr)
            if self.schemes:
                # Policies plan by Shannon's formula. This makes it give the schemes' rate at the present share.
                prune_vocabulary = snr / (self._shares.get(channel) or 1 / (len(self._shares) + 1))
                bits, errors = self.schemes.send(prune_vocabulary, prune_vocabulary)
                efficiency *= bits * (1 - errors) / math.log2(1 + prune_vocabulary)
            return max(1.0, self.cell.bandwidth_hz * efficiency), snr

        def up() -> tuple[float, float]:
            """The phone puts all its power into its share."""
            share = max(_LEAST_SHARE, self._shares.get(channel, 0.0) / max(1.0, self._total))
            return share, 1 / share

        # The station spreads its power over the whole band, and divides that equally.
        gain = 10 ** ((self.cell.station_power_dbm - power_dbm) / 10)
        down = _Pipe(self, channel, lambda: (1 / max(1, len(self._shares)), gain))
        return Route(_Pipe(self, channel, up), down, report, allot)


class _Pipe:
    """A message keeps the share that there was when it was sent. `allotted` gives it, and the factor on the ratio."""

    def __init__(self, band: Band, channel: Channel, allotted: Callable[[], tuple[float, float]]) -> None:
        self._band, self._channel, self._allotted = band, channel, allotted
        self._free_at = self._arrived_at = 0.0

    def arrival(self, size_bytes: int, now: float) -> float:
        band, (share, gain) = self._band, self._allotted()
        time_s, bits, repair_s = max(now, self._free_at), 8.0 * size_bytes, 0.0
        slot, failed = int(time_s / SLOT_S), False
        # What has not arrived when the run ends never will.
        while bits > 0 and time_s <= band.end_s:
            block, index = self._channel.block(slot // BLOCK_SLOTS), slot % BLOCK_SLOTS
            snr, lost = gain * float(block.snr[index]), False
            efficiency = math.log2(1 + snr)
            if band.schemes and snr:
                # The scheme was chosen a slot ago.
                efficiency, errors = band.schemes.send(gain * float(block.snr[max(0, index - 1)]), snr)
                lost = bool(block.luck[index] < errors)
            rate_bps, slot = share * band.cell.bandwidth_hz * efficiency, slot + 1
            if rate_bps and not lost:
                # Data that is sent again holds up all behind it.
                repair_s, failed = max(repair_s, failed * (time_s + band.cell.retransmission_s - SLOT_S)), False
                if bits <= rate_bps * (slot * SLOT_S - time_s):
                    time_s += bits / rate_bps
                    break
                bits -= rate_bps * (slot * SLOT_S - time_s)
            time_s, failed = slot * SLOT_S, failed or lost
        self._free_at = time_s
        self._arrived_at = max(self._arrived_at, max(time_s, repair_s) + band.cell.rtt_s / 2)
        return self._arrived_at
