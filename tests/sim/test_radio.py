"""The simulator's wireless links, against the formulas that they come from."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from edgespec.config.profile import Profile, Radio
from edgespec.config.schema import Span
from edgespec.core.messages import Plan
from edgespec.drafting.energy import EnergyMeter
from edgespec.sim.radio.cell import Band, CellRoute
from edgespec.sim.radio.channel import SLOT_S, RadioChannel, building_loss_db, path_loss_db, sight_probability
from edgespec.sim.radio.link_adaptation import EFFICIENCIES, LinkAdaptation
from edgespec.sim.radio.wifi import WifiMedium, collision_probability
from edgespec.sim.scenario import AccessPointConfig, CellConfig
from edgespec.sim.traces import Series, read_bler
from edgespec.sim.virtual_time import Clock
from tests.sim.runs import DATA, needs_data

# A cell of 10 MHz, in which a phone at 100 m loses exactly 100 dB.
STEADY_CELL = CellConfig(fading="none", rtt_s=0)
POWER_DBM = 10


def channel(cell, seed=0, speed_mps=0.0, distance_m=100):
    return RadioChannel(cell, distance_m, POWER_DBM, speed_mps, trace=None, seed=[seed])


class Phone:
    """A phone in the steady cell, or in `band`, whose radio costs nothing but its time on the air."""

    def __init__(self, adaptation=None, distance_m=100, end_s=100, *, band=None, clock=None, power_dbm=POWER_DBM):
        self.clock = clock or Clock()
        band = band or Band(STEADY_CELL, adaptation, end_s)
        radio = Radio(up_bit_j=1e-3, amplifier_efficiency=0.25, circuit_power_w=0.1)
        self.meter = EnergyMeter(Profile({"1": 0.01, "8": 0.01}, radio=radio))
        radio_channel = RadioChannel(band.cell, distance_m, power_dbm, 0.0, trace=None, seed=[0])
        self.route = CellRoute(self.clock, [band], radio_channel, power_dbm, self.meter)
        self.arrivals_s = []

    def follow(self, share, power_w=None):
        self.route.follow(Plan(0, uplink_share=share, transmit_power_w=power_w))
        return self

    def send(self, size_bytes):
        self.meter.carried(size_bytes, 0, self.clock.now)
        self.route.send_up(size_bytes, lambda: self.arrivals_s.append(self.clock.now))

    def upload_s(self, size_bytes):
        self.send(size_bytes)
        self.clock.run()
        return self.arrivals_s[-1]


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


@pytest.mark.parametrize(
    ("building", "wall_db", "deviation_db"),
    # Worked out from TR 38.901, table 7.4.3-2, at 3.5 GHz.
    [("low-loss", 12.7, 4.4), ("high-loss", 26.85, 6.5)],
)
def test_a_building_adds_the_standards_loss(building, wall_db, deviation_db):
    rng = np.random.default_rng(0)
    losses_db = [building_loss_db(CellConfig(building=building), rng) for _ in range(4000)]
    # The lesser of two depths from 0 to 25 m has the mean 25 / 3 and the variance 625 / 18. A metre costs 0.5 dB.
    assert np.mean(losses_db) == pytest.approx(wall_db + 25 / 6, abs=0.3)
    assert np.var(losses_db) == pytest.approx(deviation_db**2 + 625 / 72, rel=0.07)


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
    phone = Phone().follow(0.1)
    phone.send(100_000)
    phone.upload_s(100_000)
    # 10 dBm, less 100 dB, against noise of -174 dBm/Hz over 1 MHz and a noise figure of 5 dB, is an SNR of 19 dB.
    seconds = 8e5 / (1e6 * math.log2(1 + 10**1.9))
    assert phone.arrivals_s == pytest.approx([seconds, 2 * seconds])


def test_shares_that_add_up_to_more_than_the_band_shrink():
    band = Band(STEADY_CELL, adaptation=None, end_s=100)
    phones = [Phone(band=band).follow(1.0) for _ in range(4)]
    # Each gets 2.5 MHz, in which its SNR is four times the 9 dB that it has over the whole band.
    rate_bps = 2.5e6 * math.log2(1 + 4 * 10**0.9)
    assert phones[0].upload_s(100_000) == pytest.approx(8e5 / rate_bps)


def test_a_new_share_applies_to_a_message_that_is_half_sent():
    phone = Phone().follow(1.0)
    whole_band_bps = 1e7 * math.log2(1 + 10**0.9)
    phone.clock.at(0.0999, lambda: phone.follow(0.1))
    bits = 0.1 * whole_band_bps + 1e6 * math.log2(1 + 10**1.9)
    assert phone.upload_s(bits / 8) == pytest.approx(1.1)


@pytest.mark.parametrize(
    ("highest_dbm", "planned_w", "radiated_w", "snr_db"),
    [(10, None, 0.01, 9), (50, None, 100, 49), (20, 0.001, 0.001, -1), (10, 5, 0.01, 9)],
)
def test_energy_follows_transmit_power_and_time_on_the_air(highest_dbm, planned_w, radiated_w, snr_db):
    phone = Phone(power_dbm=highest_dbm).follow(1.0, planned_w)
    seconds = 8e6 / (1e7 * math.log2(1 + 10 ** (snr_db / 10)))
    assert phone.upload_s(10**6) == pytest.approx(seconds)
    assert phone.meter.energy_j == pytest.approx(seconds * (radiated_w / 0.25 + 0.1))


def test_a_policy_is_told_what_a_bit_really_costs():
    phone = Phone().follow(0.1)
    bit_j = phone.route.measure(0)["bit_j"]
    phone.upload_s(10**5)
    assert phone.meter.energy_j == pytest.approx(8e5 * bit_j)


def test_lost_blocks_are_retransmitted_and_cost_energy():
    # MCS 10 carries 1.3281 bit/s/Hz. Here it loses a quarter of its blocks at any SNR.
    table = {10: Series(np.array([-50.0, 50.0]), np.array([0.25, 0.25]))}
    phone = Phone(LinkAdaptation(table)).follow(1.0)
    seconds = phone.upload_s(10**7)
    assert 8e7 / seconds == pytest.approx(0.75 * 1.3281 * 10e6, rel=0.03)
    assert phone.meter.energy_j == pytest.approx(0.14 * seconds, rel=0.01)


def test_a_phones_report_predicts_the_rate_that_link_adaptation_gives():
    share = 0.1
    phone = Phone(LinkAdaptation(None), distance_m=20).follow(share)
    whole_band_bps, snr = phone.route.channel(0)
    predicted_bps = whole_band_bps * share * math.log1p(snr / share) / math.log1p(snr)
    assert predicted_bps == pytest.approx(8e6 / phone.upload_s(10**6), rel=0.01)


def test_a_dead_channel_stops_trying_when_the_run_ends():
    phone = Phone(LinkAdaptation(None), distance_m=1e5, end_s=5)
    phone.send(1000)
    phone.clock.run()
    assert (phone.arrivals_s, phone.clock.now) == ([], pytest.approx(5, abs=0.01))


def test_the_channel_state_that_a_policy_sees_is_the_true_one_of_a_delay_ago():
    cell = CellConfig(csi_delay_s=0.1)
    route = Phone(band=Band(cell, None, 100)).route
    true_snrs = channel(cell).block(0).snr
    assert [route.measure(now)["instant_snr"] for now in (0.5, 1.1)] == pytest.approx(true_snrs[[200, 500]])


def test_an_estimate_with_an_error_keeps_its_mean_and_loses_that_much_correlation():
    # For jointly Gaussian amplitudes, the correlation of the powers is the square of theirs, which is 1 - error.
    blocks = [channel(CellConfig(csi_error=0.3, handover_s=0), seed, speed_mps=10).block(0) for seed in range(40)]
    gains = np.ravel([block.snr / block.mean_snr for block in blocks])
    estimates = np.ravel([block.estimated_snr / block.mean_snr for block in blocks])
    assert estimates.mean() == pytest.approx(1, abs=0.03)
    assert np.corrcoef(gains, estimates)[0, 1] == pytest.approx(0.7, abs=0.03)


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


# Wi-Fi


def test_wifi_frames_collide_as_bianchi_found():
    # This is the fixed point for a contention window of 16 with six doublings.
    assert collision_probability(stations=1) == pytest.approx(0, abs=0.01)
    assert collision_probability(stations=10) == pytest.approx(0.384, abs=0.01)


def test_other_stations_delay_a_wifi_frame():
    def mean_delay_s(other_stations):
        pipe, _ = WifiMedium(AccessPointConfig(rtt_s=0, other_stations=other_stations)).pipes(seed=0)
        return np.mean([pipe.arrival(100, now) - now for now in range(500)])

    overhead_s = 130e-6
    mean_backoff_s = 7.5 * 9e-6
    assert mean_delay_s(0) == pytest.approx(overhead_s + mean_backoff_s + 8 * 190 / 100e6, rel=0.05)
    full_frame_s = overhead_s + 8 * 1500 / 100e6
    assert mean_delay_s(10) > 10 * full_frame_s
