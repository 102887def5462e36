"""The simulator's wireless links, against the formulas that they come from."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from edgespec.config.schema import Span
from edgespec.sim.radio.cell import EFFICIENCIES, Band, LinkAdaptation
from edgespec.sim.radio.channel import SLOT_S, RadioChannel, path_loss_db, sight_probability
from edgespec.sim.radio.mahimahi import TracePipe
from edgespec.sim.radio.wifi import WifiMedium, collision_probability
from edgespec.sim.scenario import AccessPointConfig, CellConfig
from edgespec.sim.traces import Series, read_bler
from edgespec.wire.link import Link
from tests.sim.runs import DATA, needs_data

# A cell of 10 MHz, in which a phone at 100 m loses exactly 100 dB.
STEADY_CELL = CellConfig(fading="none", rtt_s=0)
POWER_DBM = 10


def channel(cell, seed=0, speed_mps=0.0, distance_m=100):
    return RadioChannel(cell, distance_m, POWER_DBM, speed_mps, trace=None, seed=[seed])


def steady_route(adaptation=None, distance_m=100, end_s=100):
    """Returns the link of a phone that is alone in the steady cell."""
    band = Band(STEADY_CELL, adaptation, end_s)
    return band.route(channel(STEADY_CELL, distance_m=distance_m), POWER_DBM)


def fading_gains(cell, speed_mps):
    """Returns the power gain of the fading, with a row for each of 300 seeds and a column for each slot."""
    blocks = [channel(cell, seed, speed_mps).block(0) for seed in range(300)]
    return np.array([block.snr / block.mean_snr for block in blocks])


# The channel


@pytest.mark.parametrize(
    ("model", "distance_m", "in_sight", "expected_db"),
    # Worked out from the formulas of TR 38.901, at 3.5 GHz. The breakpoints are at 210 m and 560 m.
    [
        ("log-distance", 100, False, 100.0),
        ("umi", 100, True, 85.31),
        ("umi", 500, True, 107.11),
        ("umi", 100, False, 104.64),
        ("uma", 100, True, 83.14),
        ("uma", 1000, True, 109.41),
        ("uma", 100, False, 103.04),
    ],
)
def test_path_loss_follows_the_standard(model, distance_m, in_sight, expected_db):
    loss_db = path_loss_db(CellConfig(path_loss=model), np.array([distance_m]), in_sight)
    assert loss_db == pytest.approx(expected_db, abs=0.02)


def test_a_line_of_sight_is_certain_nearby_and_rare_far_away():
    probabilities = sight_probability(CellConfig(path_loss="umi"), np.array([10, 100]))
    assert probabilities == pytest.approx([1, 0.231], abs=1e-3)


def test_rayleigh_fading_has_exponential_power_and_clarkes_autocorrelation():
    gains = fading_gains(CellConfig(handover_s=0), speed_mps=2)
    assert stats.kstest(gains[:, ::200].ravel(), "expon").pvalue > 0.001

    doppler_hz = 2 * 3.5e9 / 3e8
    for lag in (2, 5, 8):
        correlation = np.corrcoef(gains[:, :-lag].ravel(), gains[:, lag:].ravel())[0, 1]
        expected = special.j0(2 * math.pi * doppler_hz * lag * SLOT_S) ** 2
        assert correlation == pytest.approx(expected, abs=0.05)


def test_rician_fading_has_the_variance_of_its_k_factor():
    gains = fading_gains(CellConfig(fading="rician", k_factor_db=6, handover_s=0), speed_mps=2)
    k = 10**0.6
    assert gains.mean() == pytest.approx(1, rel=0.05)
    assert gains.var() == pytest.approx((1 + 2 * k) / (1 + k) ** 2, rel=0.05)


def test_shadowing_has_its_standard_deviation_and_correlation_distance():
    # So far from the stations, path loss hardly changes. Slot 500 is one second, and so 20 m, after slot 0.
    cell = replace(STEADY_CELL, shadowing_db=8, shadowing_distance_m=20, station_spacing_m=20)
    blocks = (channel(cell, seed, speed_mps=20, distance_m=5000).block(0) for seed in range(1000))
    snrs_db = 10 * np.log10([block.mean_snr[[0, 500]] for block in blocks])
    assert snrs_db.std() == pytest.approx(8, rel=0.06)
    assert np.corrcoef(snrs_db.T)[0, 1] == pytest.approx(1 / math.e, abs=0.08)


def test_a_channel_is_the_same_in_whatever_order_it_is_read():
    cell = CellConfig(outage_rate_per_s=0.3, path_loss="uma")
    first = channel(cell, speed_mps=30)
    second = channel(cell, speed_mps=30)
    forwards = [first.block(index).snr for index in range(9)]
    backwards = [second.block(index).snr for index in reversed(range(9))]
    assert np.array_equal(forwards, backwards[::-1])


def disconnected_fraction(radio):
    return np.mean([radio.block(index).snr == 0 for index in range(500)])


def test_handovers_take_their_share_of_the_time():
    # There is a handover of 0.1 s every 10 s.
    cell = replace(STEADY_CELL, station_spacing_m=300, handover_s=0.1)
    assert disconnected_fraction(channel(cell, speed_mps=30)) == pytest.approx(0.01, rel=0.05)


def test_outages_take_their_share_of_the_time():
    # On average, 2 s of service are followed by an outage of 0.5 s.
    cell = replace(STEADY_CELL, outage_rate_per_s=0.5, outage_s=Span(0.5, 0.5))
    assert disconnected_fraction(channel(cell)) == pytest.approx(0.2, rel=0.15)


# The cell


def test_a_share_of_the_band_carries_messages_in_order_at_shannons_rate():
    route = steady_route()
    route.allot(0.1)
    # 10 dBm, less 100 dB, against noise of -174 dBm/Hz over 1 MHz, is an SNR of 24 dB.
    seconds = 8e5 / (1e6 * math.log2(1 + 10**2.4))
    assert route.up.arrival(100_000, now=1.0) == pytest.approx(1 + seconds)
    assert route.up.arrival(100_000, now=1.0) == pytest.approx(1 + 2 * seconds)


def test_shares_that_add_up_to_more_than_the_band_shrink():
    band = Band(STEADY_CELL, adaptation=None, end_s=100)
    routes = [band.route(channel(STEADY_CELL, seed), POWER_DBM) for seed in range(4)]
    for route in routes:
        route.allot(1.0)
    # Each gets 2.5 MHz, in which its SNR is four times the 14 dB that it has over the whole band.
    rate_bps = 2.5e6 * math.log2(1 + 4 * 10**1.4)
    assert routes[0].up.arrival(100_000, now=0) == pytest.approx(8e5 / rate_bps)


def test_lost_blocks_are_retransmitted():
    # MCS 10 carries 1.3281 bit/s/Hz. Here it loses a quarter of its blocks at any SNR.
    table = {10: Series(np.array([-50.0, 50.0]), np.array([0.25, 0.25]))}
    route = steady_route(LinkAdaptation(table))
    route.allot(1.0)
    rate_bps = 8 * 10**7 / route.up.arrival(10**7, now=0)
    assert rate_bps == pytest.approx(0.75 * 1.3281 * 10e6, rel=0.03)


def test_a_phones_report_predicts_the_rate_that_link_adaptation_gives():
    share = 0.1
    route = steady_route(LinkAdaptation(None), distance_m=20)
    route.allot(share)
    whole_band_bps, snr = route.channel(0)
    predicted_bps = whole_band_bps * share * math.log1p(snr / share) / math.log1p(snr)
    assert predicted_bps == pytest.approx(8e6 / route.up.arrival(10**6, now=0), rel=0.01)


def test_a_dead_channel_stops_trying_when_the_run_ends():
    route = steady_route(LinkAdaptation(None), distance_m=1e5, end_s=5)
    assert 5 < route.up.arrival(1000, now=0) < 6


def test_the_fastest_mcs_has_the_efficiency_in_the_standard():
    assert EFFICIENCIES[27] == pytest.approx(5.5547, abs=1e-4)


@needs_data
def test_sionnas_block_error_rates_agree_with_the_built_in_ones():
    table = read_bler(DATA / "phy/PUSCH_table1.json")
    assert list(table) == list(range(3, 28))
    for snr in 10 ** (np.arange(1, 20, 3) / 10):
        efficiency, error_rate = LinkAdaptation(table).send(snr, snr)
        built_in_efficiency, _ = LinkAdaptation(None).send(snr, snr)
        assert error_rate <= 0.1
        assert 0.6 * built_in_efficiency < efficiency < math.log2(1 + snr)


# Wi-Fi and Mahimahi


def test_wifi_frames_collide_as_bianchi_found():
    # This is the fixed point for a contention window of 16 with six doublings.
    assert collision_probability(stations=1) == pytest.approx(0, abs=0.01)
    assert collision_probability(stations=10) == pytest.approx(0.384, abs=0.01)


def test_other_stations_delay_a_wifi_frame():
    def mean_delay_s(other_stations):
        pipe = WifiMedium(AccessPointConfig(rtt_s=0, other_stations=other_stations)).route(seed=0).up
        return np.mean([pipe.arrival(100, now) - now for now in range(500)])

    overhead_s = 130e-6
    mean_backoff_s = 7.5 * 9e-6
    assert mean_delay_s(0) == pytest.approx(overhead_s + mean_backoff_s + 8 * 190 / 100e6, rel=0.05)
    full_frame_s = overhead_s + 8 * 1500 / 100e6
    assert mean_delay_s(10) > 10 * full_frame_s


def test_a_mahimahi_trace_delivers_1500_bytes_at_each_of_its_times_and_repeats():
    no_delay, _ = Link().pipes(0)
    pipe = TracePipe(np.array([0.1, 0.1, 0.5, 1.0]), start_s=0.0, next_hop=no_delay)
    messages = [(1000, 0), (1000, 0), (1500, 0), (10, 0.6), (4000, 1.05)]
    arrivals_s = [pipe.arrival(size_bytes, now) for size_bytes, now in messages]
    assert arrivals_s == pytest.approx([0.1, 0.1, 0.5, 1.0, 1.5])
