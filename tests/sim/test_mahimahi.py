"""A traced link against mm-link's rules: 1,504 bytes an opportunity, and 56 bytes of headers on each TCP segment."""

import numpy as np
import pytest

from edgespec.sim.radio.mahimahi import TracePipe
from edgespec.wire.link import Link


def pipe(times_s, start_s=0.0, rtt_s=0.0):
    next_hop, _ = Link(rtt_s).pipes(0)
    return TracePipe(np.array(times_s), start_s, next_hop)


@pytest.mark.parametrize(("size_bytes", "opportunity"), [(0, 1), (1448, 1), (1449, 2), (1500, 2), (2896, 2), (2897, 3)])
def test_an_opportunity_carries_one_segment_of_1448_bytes(size_bytes, opportunity):
    assert pipe([1.0, 2.0, 3.0]).arrival(size_bytes, 0.0) == opportunity


def test_small_messages_share_an_opportunity_and_each_pays_for_its_headers():
    link = pipe([1.0, 2.0])
    # Each packet has 100 bytes, so the sixteenth spans two opportunities.
    assert [link.arrival(44, 0.0) for _ in range(16)] == [1.0] * 15 + [2.0]


def test_unused_capacity_is_lost_and_the_trace_repeats():
    link = pipe([0.1, 0.1, 0.5, 1.0])
    messages = [(1000, 0), (1000, 0), (1448, 0), (10, 0.6), (4000, 1.05)]
    assert [link.arrival(size_bytes, now) for size_bytes, now in messages] == pytest.approx([0.1, 0.1, 0.5, 1.0, 1.5])


def test_a_run_starts_part_way_into_the_trace_and_the_links_delay_comes_on_top():
    assert pipe([0.1, 0.5, 1.0], start_s=0.2, rtt_s=0.04).arrival(100, 0.0) == pytest.approx(0.32)


def test_a_12_mbit_trace_reports_the_rate_of_payload_that_it_delivers():
    link = pipe([0.001], start_s=0.0005)
    assert link.recent_bps(5.0) == 11_584_000
    assert link.arrival(11_584_000 // 8, 5.0) == pytest.approx(6.0, abs=0.001)
