import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

from edgespec.config.schema import Span
from edgespec.core.errors import UsageError
from edgespec.sim import traces
from edgespec.sim.radio.cell import EFFICIENCIES, Band, Schemes
from edgespec.sim.radio.channel import SLOT_S, Channel, path_loss_db, sight_probability
from edgespec.sim.radio.links import Medium, TracePipe, collision_probability
from edgespec.sim.scenario import AccessPoint, Cell
from edgespec.wire.link import Link

DATA = Path(__file__).parents[3] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the public data is not beside the checkout")
STEADY = Cell(fading="none", rtt_s=0)


def channel(cell, seed=0, speed_mps=0.0, distance_m=100):
    return Channel(cell, distance_m, 10, speed_mps, None, [seed])


def gains(cell, **options):
    return np.array([(block := channel(cell, seed, **options).block(0)).snr / block.mean_snr for seed in range(300)])


@pytest.mark.parametrize(
    ("model", "distance_m", "in_sight", "expected"),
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
def test_path_loss(model, distance_m, in_sight, expected):
    assert path_loss_db(Cell(path_loss=model), np.array([distance_m]), in_sight) == pytest.approx(expected, abs=0.02)


def test_sight_is_sure_nearby_and_rare_far_off():
    assert sight_probability(Cell(path_loss="umi"), np.array([10, 100])) == pytest.approx([1, 0.231], abs=1e-3)


def test_rayleigh_fading_is_exponential_with_clarkes_correlation():
    power = gains(Cell(handover_s=0), speed_mps=2)
    assert stats.kstest(power[:, ::200].ravel(), "expon").pvalue > 0.001
    doppler_hz = 2 * 3.5e9 / 3e8
    for lag in (2, 5, 8):
        correlation = np.corrcoef(power[:, :-lag].ravel(), power[:, lag:].ravel())[0, 1]
        assert correlation == pytest.approx(special.j0(2 * math.pi * doppler_hz * lag * SLOT_S) ** 2, abs=0.05)


def test_rician_fading_has_its_k_factor():
    power, k = gains(Cell(fading="rician", k_factor_db=6, handover_s=0), speed_mps=2), 10**0.6
    assert (power.mean(), power.var()) == pytest.approx((1, (1 + 2 * k) / (1 + k) ** 2), rel=0.05)


def test_shadowing_has_its_spread_and_fades_over_distance():
    cell = replace(STEADY, shadowing_db=8, shadowing_distance_m=20, station_spacing_m=20)
    mean_db = 10 * np.log10([channel(cell, seed, 20, 5000).block(0).mean_snr[[0, 500]] for seed in range(1000)])
    assert mean_db.std() == pytest.approx(8, rel=0.06)
    assert np.corrcoef(mean_db.T)[0, 1] == pytest.approx(1 / math.e, abs=0.08)


def test_a_channel_is_the_same_in_whatever_order_it_is_read():
    cell = Cell(outage_rate_per_s=0.3, path_loss="uma")
    forwards, backwards = channel(cell, speed_mps=30), channel(cell, speed_mps=30)
    late = [backwards.block(index).snr for index in reversed(range(9))]
    assert np.array_equal([forwards.block(index).snr for index in range(9)], late[::-1])


def test_handovers_and_outages_take_their_share_of_time():
    def down(cell, speed_mps):
        each = channel(cell, speed_mps=speed_mps)
        return np.mean([each.block(index).snr == 0 for index in range(500)])

    assert down(replace(STEADY, station_spacing_m=300, handover_s=0.1), 30) == pytest.approx(0.01, rel=0.05)
    assert down(replace(STEADY, outage_rate_per_s=0.5, outage_s=Span(0.5, 0.5)), 0) == pytest.approx(0.2, rel=0.15)


def test_a_share_of_the_band_carries_shannons_rate_in_order():
    route = Band(STEADY, None, 100).route(channel(STEADY), 10)
    route.allot(0.1)
    # 10 dBm, less 100 dB, against -174 dBm/Hz over 1 MHz, is 24 dB.
    seconds = 8e5 / (1e6 * math.log2(1 + 10**2.4))
    assert [route.up.arrival(100_000, 1.0) for _ in range(2)] == pytest.approx([1 + seconds, 1 + 2 * seconds])


def test_shares_that_exceed_the_band_shrink():
    band = Band(STEADY, None, 100)
    routes = [band.route(channel(STEADY, seed), 10) for seed in range(4)]
    for route in routes:
        route.allot(1.0)
    assert routes[0].up.arrival(100_000, 0) == pytest.approx(8e5 / (2.5e6 * math.log2(1 + 10**1.4 * 4)))


def test_blocks_that_fail_are_sent_again():
    table = {10: traces.Series(np.array([-50.0, 50.0]), np.array([0.25, 0.25]))}
    route = Band(STEADY, Schemes(table), 100).route(channel(STEADY), 10)
    route.allot(1.0)
    assert 8 * 10**7 / route.up.arrival(10**7, 0) == pytest.approx(0.75 * 1.3281 * 10e6, rel=0.03)


def test_a_phone_reports_the_rate_that_its_schemes_give():
    route = Band(STEADY, Schemes(None), 100).route(channel(STEADY, distance_m=20), 10)
    route.allot(0.1)
    rate_bps, snr = route.channel(0)
    planned_bps = rate_bps * 0.1 * math.log1p(snr / 0.1) / math.log1p(snr)
    assert planned_bps == pytest.approx(8e6 / route.up.arrival(10**6, 0), rel=0.01)


def test_a_dead_channel_ends_with_the_run():
    route = Band(STEADY, Schemes(None), 5).route(channel(STEADY, distance_m=1e5), 10)
    assert 5 < route.up.arrival(1000, 0) < 6


def test_wifi_collides_as_bianchi_found_and_slows_with_company():
    # The fixed point at a window of 16 with six doublings.
    assert [collision_probability(count) for count in (1, 10)] == pytest.approx([0, 0.384], abs=0.01)

    def delay_s(others):
        pipe = Medium(AccessPoint(rtt_s=0, other_stations=others)).route(0).up
        return np.mean([pipe.arrival(100, now) - now for now in range(500)])

    assert delay_s(0) == pytest.approx(130e-6 + 7.5 * 9e-6 + 8 * 190 / 100e6, rel=0.05)
    assert delay_s(10) > 10 * (130e-6 + 8 * 1500 / 100e6)


def test_a_packet_trace_carries_1500_bytes_at_each_time_and_loops():
    pipe = TracePipe(np.array([0.1, 0.1, 0.5, 1.0]), 0.0, Link().pipes(0)[0])
    sends = [(1000, 0), (1000, 0), (1500, 0), (10, 0.6), (4000, 1.05)]
    assert [pipe.arrival(size, now) for size, now in sends] == pytest.approx([0.1, 0.1, 0.5, 1.0, 1.5])


@needs_data
def test_the_public_traces_load_whole():
    # The expected values are those of SOURCES.md.
    for name, mbits in {"Verizon-LTE-short": (5.95, 5.03), "ATT-LTE-driving-2016": (1.91, 4.56)}.items():
        pair = traces.read_link(DATA / f"links/mahimahi/{name}.down")
        assert [0.012 * len(times) / times[-1] for times in pair] == pytest.approx(mbits, abs=0.01)
    for path in DATA.glob("links/mahimahi/*.up"):
        assert len(traces.read_link(path)[0]) == len(path.read_text().split())
    series = [traces.read_link(path) for path in DATA.glob("links/5g/*.csv")]
    assert sum(len(each.points) for each in series) == 6455
    assert all((np.diff(each.points) > 0).all() and each.values.min() >= -14 for each in series)
    arrivals = traces.read_arrivals(DATA / "arrivals/AzureLLMInferenceTrace_conv_5000.csv")
    assert (len(arrivals), round(arrivals[-1].at_s)) == (5000, 1023)
    assert np.median(arrivals, axis=0)[1:].tolist() == [1045.5, 217]


@needs_data
def test_the_public_radio_tables_load_whole_and_agree_with_the_built_in_values():
    table = traces.read_bler(DATA / "phy/PUSCH_table1.json")
    assert list(table) == list(range(3, 28))
    for snr in 10 ** (np.arange(1, 20, 3) / 10):
        bits, errors = Schemes(table).send(snr, snr)
        assert errors <= 0.1
        assert 0.6 * Schemes(None).send(snr, snr)[0] < bits < math.log2(1 + snr)
    assert EFFICIENCIES[27] == pytest.approx(5.5547, abs=1e-4)
    for path in DATA.glob("phy/UM*.json"):
        keys = traces.read_channel_parameters(path)
        assert keys["shadowing"] == f"{json.loads(path.read_text())['sigmaSF']}dB"
        assert (keys["fading"] == "rician") == path.stem.endswith("_LoS")


def test_a_dash_is_missing_not_zero(tmp_path):
    rows = [f"2020.02.27_20.35.{second},{snr}" for second, snr in [(10, 20), (11, "-"), (12, 10), (12, 10)]]
    (tmp_path / "t.csv").write_text("\n".join(["Timestamp,SNR", *rows]))
    assert np.array(traces.read_link(tmp_path / "t.csv")).tolist() == [[0, 1, 2, 2.5], [20, 15, 10, 10]]


def test_arrivals_read_alike_as_a_spreadsheet_saves_them(tmp_path):
    rows = ["Requests", "", "Generated Tokens;timestamp;ContextTokens", '7;2023-11-16T18:15:48,5;"1.045"', ";;"]
    text = "\r\n".join([*rows, "44;2023-11-16 18:15:46;374", ""])
    (tmp_path / "t.csv").write_text(text, "utf-16")
    assert traces.read_arrivals(tmp_path / "t.csv") == [(0, 374, 44), (2.5, 1045, 7)]


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (traces.read_link, "Timestamp,SNR\n1,high", "line 2"),
        (traces.read_link, "Timestamp,SNR\n1,-", "no value"),
        (traces.read_link, "Timestamp,RSRP\n1,3", "no header"),
        (traces.read_arrivals, "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024,1,1", "write it as 2024-01-31"),
        (traces.read_arrivals, "TIMESTAMP,ContextTokens,GeneratedTokens\n", "no rows"),
        (traces.read_link, "5\n3\n", "line 2"),
        (traces.read_link, "0\n", "no time after 0"),
        (traces.read_bler, "[]", "not a table"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, read, text, words):
    (tmp_path / "t").write_text(text)
    with pytest.raises(UsageError, match=words):
        read(tmp_path / "t")
