"""Replays a Mahimahi trace, which lists the moments at which a recorded link could deliver one packet."""

import math

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.wire.link import SEGMENT_BYTES, Pipe

# What mm-link counts for each packet besides its payload: 32 bytes of TCP, 20 of IP and 4 of the TUN device.
_HEADER_BYTES = 56
# mm-link's PACKET_SIZE, 1,504 bytes. An opportunity is just enough for one full segment.
_OPPORTUNITY_BYTES = SEGMENT_BYTES + _HEADER_BYTES


class TracePipe:
    """One direction of a traced link. The run begins `start_s` into the trace, which repeats forever.

    Each of `times_s` is an opportunity to deliver some of the packets that are queued by then. As in mm-link, it is
    counted in bytes, headers included: small packets share one, a packet may span two, and what is not used is lost.
    A message that has been delivered then crosses `next_hop`, which adds the link's delay.
    """

    def __init__(self, times_s: Floats, start_s: float, next_hop: Pipe) -> None:
        self._times_s = times_s
        self._period_s = float(times_s[-1])
        self._start_s = start_s
        self._next_hop = next_hop
        # The capacity that has been used or missed since the start of the trace.
        self._spent_bytes = 0

    def arrival(self, size_bytes: int, now: float) -> float:
        # A message starts a packet of its own, and even an empty one takes a packet.
        packets = max(1, math.ceil(size_bytes / SEGMENT_BYTES))
        missed_bytes = self._opportunities_before(now + self._start_s) * _OPPORTUNITY_BYTES
        self._spent_bytes = max(self._spent_bytes, missed_bytes) + size_bytes + packets * _HEADER_BYTES
        last_opportunity = (self._spent_bytes - 1) // _OPPORTUNITY_BYTES
        repeats, index = divmod(last_opportunity, len(self._times_s))
        delivered_at = repeats * self._period_s + float(self._times_s[index]) - self._start_s
        return self._next_hop.arrival(size_bytes, delivered_at)

    def recent_bps(self, now: float) -> float:
        """Returns the payload that the link could carry in the last second, counted as at least one packet."""
        trace_time_s = now + self._start_s
        packets = self._opportunities_before(trace_time_s) - self._opportunities_before(trace_time_s - 1.0)
        return 8.0 * SEGMENT_BYTES * max(1, packets)

    def _opportunities_before(self, trace_time_s: float) -> int:
        repeats, within_s = divmod(trace_time_s, self._period_s)
        return int(repeats) * len(self._times_s) + int(np.searchsorted(self._times_s, within_s))
