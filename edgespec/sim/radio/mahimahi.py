"""Replays a Mahimahi trace, which lists the moments at which a recorded link could deliver one packet."""

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.sim.phone import Carrier

_PACKET_BYTES = 1500


class TracePipe:
    """One direction of a traced link. The run begins `start_s` into the trace, which repeats forever.

    Each of `times_s` is an opportunity to deliver 1,500 of the bytes that are queued by then. A message that has been
    delivered then crosses `next_hop`, which adds the link's delay.
    """

    def __init__(self, times_s: Floats, start_s: float, next_hop: Carrier) -> None:
        self._times_s = times_s
        self._period_s = float(times_s[-1])
        self._start_s = start_s
        self._next_hop = next_hop
        # The capacity that has been used or missed since the start of the trace.
        self._spent_bytes = 0

    def arrival(self, size_bytes: int, now: float) -> float:
        missed_bytes = self._opportunities_before(now + self._start_s) * _PACKET_BYTES
        self._spent_bytes = max(self._spent_bytes, missed_bytes) + size_bytes
        last_opportunity = (self._spent_bytes - 1) // _PACKET_BYTES
        repeats, index = divmod(last_opportunity, len(self._times_s))
        delivered_at = repeats * self._period_s + float(self._times_s[index]) - self._start_s
        return self._next_hop.arrival(size_bytes, delivered_at)

    def recent_bps(self, now: float) -> float:
        """Returns the link's capacity over the last second, which counts as at least one packet."""
        trace_time_s = now + self._start_s
        packets = self._opportunities_before(trace_time_s) - self._opportunities_before(trace_time_s - 1.0)
        return 8.0 * _PACKET_BYTES * max(1, packets)

    def _opportunities_before(self, trace_time_s: float) -> int:
        repeats, within_s = divmod(trace_time_s, self._period_s)
        return int(repeats) * len(self._times_s) + int(np.searchsorted(self._times_s, within_s))
