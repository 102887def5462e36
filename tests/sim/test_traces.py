"""The readers of link traces, request arrivals and channel parameters. Expected figures are the data's own."""

import json

import numpy as np
import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.sim import traces
from edgespec.sim.scenario import load_scenario
from tests.sim.runs import DATA, SHORT, needs_data

AZURE_TRACE = DATA / "arrivals/AzureLLMInferenceTrace_conv_5000.csv"


@needs_data
@pytest.mark.parametrize(
    ("name", "up_mbps", "down_mbps"), [("Verizon-LTE-short", 5.95, 5.03), ("ATT-LTE-driving-2016", 1.91, 4.56)]
)
def test_one_file_of_a_mahimahi_pair_loads_both_directions(name, up_mbps, down_mbps):
    def mean_mbps(times_s):
        return 8 * 1500 * len(times_s) / times_s[-1] / 1e6

    trace = traces.read_link(DATA / f"links/mahimahi/{name}.down")
    assert mean_mbps(trace.up_s) == pytest.approx(up_mbps, abs=0.01)
    assert mean_mbps(trace.down_s) == pytest.approx(down_mbps, abs=0.01)


@needs_data
def test_the_mahimahi_traces_load_every_packet():
    for path in DATA.glob("links/mahimahi/*.up"):
        assert len(traces.read_link(path).up_s) == len(path.read_text().split())


@needs_data
def test_the_5g_traces_load_every_row():
    snr_traces = [traces.read_link(path) for path in DATA.glob("links/5g/*.csv")]
    assert sum(len(trace.points) for trace in snr_traces) == 6455
    for times_s, snrs_db in snr_traces:
        assert (np.diff(times_s) > 0).all()
        assert snrs_db.min() >= -14


@needs_data
def test_azures_trace_loads_every_request():
    times_s, prompt_tokens, reply_tokens = zip(*traces.read_arrivals(AZURE_TRACE), strict=True)
    assert len(times_s) == 5000
    assert round(times_s[-1]) == 1023
    assert np.median(prompt_tokens) == 1045.5
    assert np.median(reply_tokens) == 217


@needs_data
def test_sionnas_channel_parameters_set_the_shadowing_and_the_fading():
    for path in DATA.glob("phy/UM*.json"):
        cell = traces.read_channel_parameters(path)
        assert cell["shadowing"] == f"{json.loads(path.read_text())['sigmaSF']}dB"
        assert cell["fading"] == ("rician" if path.stem.endswith("_LoS") else "rayleigh")


@needs_data
@pytest.mark.parametrize("site", ["UMa", "UMi"])
@pytest.mark.parametrize(
    ("kind", "sight", "building"), [("LoS", "los", "none"), ("NLoS", "nlos", "none"), ("O2I", "random", "low-loss")]
)
def test_only_an_outdoor_to_indoor_file_adds_a_building_whatever_its_name(tmp_path, site, kind, sight, building):
    renamed = tmp_path / "channel.json"
    renamed.write_bytes((DATA / f"phy/{site}_{kind}.json").read_bytes())
    cell = load_scenario("commute", {"cell.parameters": renamed}).cell
    assert (cell.sight, cell.building) == (sight, building)


def test_an_outdoor_to_indoor_file_with_other_figures_is_known_by_its_name(tmp_path):
    (tmp_path / "RMa_O2I.json").write_text('{"sigmaSF": 8, "corrDistSF": 120, "muK": 0, "sigmaK": "0"}')
    assert traces.read_channel_parameters(tmp_path / "RMa_O2I.json")["building"] == "low-loss"


@pytest.fixture(scope="module")
def untraced_commute():
    return sim.run("commute", SHORT | {"users": 3})


@needs_data
@pytest.mark.parametrize(
    "changes",
    [
        {"devices.*.trace": DATA / "links/mahimahi/ATT-LTE-driving-2016.up", "devices.*.link": "rtt=40ms"},
        {"devices.*.trace": DATA / "links/5g/driving_B_2020.02.27_20.35.57.csv"},
        {"cell.bler_table": DATA / "phy/PUSCH_table1.json", "cell.parameters": DATA / "phy/UMa_LoS.json"},
        {"workload.arrivals": "trace", "workload.trace": AZURE_TRACE},
    ],
    ids=["mahimahi", "5g", "sionna", "azure"],
)
def test_the_public_data_drives_a_run(untraced_commute, changes):
    result = sim.run("commute", SHORT | {"users": 3} | changes)
    assert result.goodput_tokens_per_s > 0
    assert result.devices != untraced_commute.devices


def test_a_missing_snr_is_interpolated_and_rows_of_one_second_are_spread_over_it(tmp_path):
    lines = [
        "Timestamp,SNR",
        "2020.02.27_20.35.10,20",
        "2020.02.27_20.35.11,-",
        "2020.02.27_20.35.12,10",
        "2020.02.27_20.35.12,10",
    ]
    (tmp_path / "snr.csv").write_text("\n".join(lines))
    times_s, snrs_db = traces.read_link(tmp_path / "snr.csv")
    assert times_s.tolist() == [0, 1, 2, 2.5]
    assert snrs_db.tolist() == [20, 15, 10, 10]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("snr.csv", "5\n10\n15\n"),
        ("walk.CSV", "5.0\n-\n1.5e1\n"),
        ("walk.csv", '"5",\n"10",\n"15",\n'),
        ("walk", 'snr\n5\n""\n15\n'),
        ("walk", "time,snr\n45000,5\n45001,10\n45002,15\n"),
        ("walk", "time,snr\n0.000,5\n1.000,10\n2.000,15\n"),
        ("walk_sinr.txt", "5\n10\n15\n"),
        ("walk", "SNR\n5\n  \n10\n15\n"),
        ("walk", "A walk\n\nSINR (dB)\n5,0\n10,0\n15,0\n"),
        ("walk", ",snr_db\n0,5\n1,\n2,15\n"),
        ("walk", "time,snr\n7,5\n8,10 dB\n9,15\n"),
        ("walk", "SNR\nTimestamp,SNR\n0,5\n1,10\n2,15\n"),
        ("walk", "# t_s,sinr_db\n0.0e+00,5\n1.0e+00,10\n2.0e+00,15\n"),
        ("walk", "Time (ms);SNR [dB]\n1700000000000;5\n1700000001000;10\n1700000002000;15\n"),
    ],
)
def test_an_snr_trace_reads_the_same_in_each_usual_form(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    trace = traces.read_link(tmp_path / name)
    assert isinstance(trace, traces.Series)
    assert trace.points.tolist() == [0, 1, 2]
    assert trace.values.tolist() == [5, 10, 15]


@pytest.mark.parametrize(("name", "last_ms"), [("12mbit", 1), ("high-snr.up", 15), ("lte.csv", 60_000)])
def test_a_mahimahi_trace_is_not_taken_for_snrs(tmp_path, name, last_ms):
    (tmp_path / name).write_text(f"1\n{last_ms}\n")
    assert traces.read_link(tmp_path / name).up_s.tolist() == [0.001, last_ms / 1000]


def test_arrivals_can_be_read_as_a_spreadsheet_saves_them(tmp_path):
    lines = [
        "Requests",
        "",
        "Generated Tokens;timestamp;ContextTokens",
        '7;2023-11-16T18:15:48,5;"1.045"',
        ";;",
        "44;2023-11-16 18:15:46;374",
        "",
    ]
    (tmp_path / "arrivals.csv").write_text("\r\n".join(lines), "utf-16")
    assert traces.read_arrivals(tmp_path / "arrivals.csv") == [(0, 374, 44), (2.5, 1045, 7)]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (traces.read_link, "Timestamp,SNR\n1,high", "line 2"),
        (traces.read_link, "Timestamp,SNR\n1,-", "no value"),
        (traces.read_link, "Timestamp,RSRP\n1,3", "no header"),
        (traces.read_arrivals, "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024,1,1", "write it as 2024-01-31"),
        (traces.read_arrivals, "TIMESTAMP,ContextTokens,GeneratedTokens\n", "no rows"),
        (traces.read_arrivals, "time,ContextTokens,output_tokens\n1,5,\n", "line 2 .* empty cell .* 'output_tokens'"),
        (traces.read_link, "Timestamp,SNR\n1,5\n,6", "line 3 .* empty cell in the column 'Timestamp'"),
        (traces.read_link, "Timestamp,SNR\n1701011012345,5", "name the unit in the header"),
        (traces.read_link, "Timestamp,SNR\n45246.76095,5\n45246.76096,6", "a spreadsheet's date"),
        (traces.read_link, 'time_ms,SNR\n0,5\n"1,000",6', "line 3 .* without thousands separators"),
        (traces.read_link, "slot,SNR\n1,3", "no header with Timestamp, SNR"),
        (traces.read_link, "0,12\n1,13", "no header"),
        (traces.read_link, "5\n3\n", "line 2 .* put the header SNR above"),
        (traces.read_channel_parameters, '{"sigmaSF": "", "corrDistSF": 7, "muK": 0, "sigmaK": 0}', "lacks a number"),
        (traces.read_link, "0\n", "no time after 0"),
        (traces.read_bler, "[]", "not a table"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, read, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "trace")
