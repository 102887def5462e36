"""The readers of link traces, request arrivals and channel parameters. Expected figures are the data's own."""

import json

import numpy as np
import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.sim import traces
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
        (traces.read_link, "5\n3\n", "line 2"),
        (traces.read_link, "0\n", "no time after 0"),
        (traces.read_bler, "[]", "not a table"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, read, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "trace")
