"""Turns a signal-to-noise ratio (SNR) into a bit rate and an error rate, as a 5G base station does."""

import math
from bisect import bisect_right
from collections.abc import Mapping

import numpy as np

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
