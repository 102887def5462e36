"""A study's tables, statistics and figures, on runs whose results are written by hand."""

import json
import math
import struct
from dataclasses import replace

import numpy as np
import pandas
import pytest
from matplotlib.figure import Figure

from edgespec import UsageError, sim
from edgespec.cli import main
from edgespec.config import schema
from edgespec.sim.scenario import load_scenario
from edgespec.sim.studies.overview import overview_notes
from edgespec.sim.studies.report import render_report
from edgespec.sim.studies.tables import Run
from tests.sim.runs import REPOSITORY

GOODPUT = "goodput_tokens_per_s"
BRIEF = {"duration": "0.5s", "warmup": "0s", "users": 1}
# Student's t at 97.5% for two degrees of freedom, from a table.
T_2 = 4.303


def made_up(*cases, baseline=None, **tables):
    """Makes a study. Each case is its settings, and the summary (or just the goodput) of each seed."""
    runs = []
    for settings, summaries in cases:
        scenario = schema.write(
            load_scenario("gelato", {"mode": "stream", "warmup": "5s", "upload_top_k": 32} | settings)
        )
        for seed, each in enumerate(summaries):
            summary = {"within_budgets": True, "ttft_samples": 0} | (each if type(each) is dict else {GOODPUT: each})
            result = replace(sim.Result(scenario, summary, [], [], []), **tables)
            runs.append(Run({key: str(value) for key, value in settings.items()}, seed, str(len(runs)), result))
    return sim.Study("made-up", runs, baseline or {})


def summary_of(study, metric=GOODPUT):
    return [row for row in study.table("summary") if row["metric"] == metric]


def ratios(study):
    return [row["ratio"] for row in summary_of(study)]


def legend_of(axes):
    return axes.get_legend_handles_labels()[1]


def curves_of(axes):
    return axes.get_legend_handles_labels()[0]


def reply(latency_s, *, waited_s=None, measured=True):
    return {"ttft_s": 0.1, "latency_s": latency_s, "waited_s": waited_s or latency_s, "measured": measured}


GRID = [
    ({"policy": "joint", "users": 1}, [10, 20, 30]),
    ({"policy": "joint", "users": 5}, [100, 100, 100]),
    ({"policy": "gelato", "users": 1}, [10, 40, 90]),
    ({"policy": "gelato", "users": 5}, [50, 50, 50]),
]


def test_a_ratio_is_paired_by_seed_against_the_first_policy_at_the_same_point():
    study = made_up(*GRID)
    assert ratios(study) == [1, 1, 2, 0.5]
    first, _, third, _ = summary_of(study)
    # The values 10, 20, 30 have a standard deviation of 10, and the ratios 1, 2, 3 have one of 1.
    assert (first["n"], first["mean"]) == (3, 20)
    assert first["high"] == pytest.approx(20 + T_2 * 10 / math.sqrt(3), abs=0.01)
    assert third["ratio_low"] == pytest.approx(2 - T_2 / math.sqrt(3), abs=0.001)
    assert third["baseline"] == "joint, stream, users 1"
    assert study.overview()[3][:5] == ["gelato", "1", "stream", "46.7 ± 100.4", "2.000 ± 2.484"]


def test_the_baseline_may_be_another_policy_or_another_key():
    assert ratios(made_up(*GRID, baseline={"policy": "gelato"}))[1::2] == [2, 1]
    assert ratios(made_up(*GRID, baseline={"users": "5"}))[:2] == [0.2, 1]


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        # With no policy swept, the first value is the baseline.
        (["users=1", "users=5"], [1, 2]),
        # A parameter goes before the surroundings, wherever it is listed.
        (["users=1 policy.v=1", "users=1 policy.v=2", "users=5 policy.v=1", "users=5 policy.v=2"], [1, 2, 1, 4 / 3]),
        # In a grid, the mode is held.
        (
            [f"policy={each} mode={mode}" for each in ("joint", "fixed") for mode in ("stream", "lockstep")],
            [1, 1, 3, 2],
        ),
        # A list of contenders has one baseline.
        (["policy=joint mode=stream", "policy=joint mode=lockstep", "policy=fixed policy.barrier=0s"], [1, 2, 3]),
        # A policy that lacks the swept parameter is the baseline of all its values.
        (["policy=server-only", "policy=gelato policy.v=1", "policy=gelato policy.v=2"], [1, 2, 3]),
        # No ratio crosses a key of the surroundings.
        (["policy=joint users=1", "policy=fixed users=1", "policy=fixed users=5"], [1, 2, None]),
        # A key that a case leaves alone has the scenario's value, in whatever unit.
        (["policy=joint", "policy=fixed warmup=5000ms"], [1, 2]),
    ],
    ids=str,
)
def test_the_default_baseline(cases, expected):
    settings = [dict(word.split("=") for word in case.split()) for case in cases]
    study = made_up(*((each, [goodput]) for goodput, each in enumerate(settings, 1)))
    assert ratios(study) == pytest.approx(expected)


def test_one_seed_has_no_interval():
    (row,) = summary_of(made_up(({}, [7])))
    assert (row["n"], row["mean"], row["low"], row["high"], row["ratio_low"]) == (1, 7, None, None, None)


def test_a_percentile_that_some_seeds_lack_says_so_everywhere():
    seeds = [{GOODPUT: 1, "ttft_p95_s": p95, "ttft_samples": n} for p95, n in [(1, 40), (3, 30), (None, 2)]]
    study = made_up(({"users": 1}, seeds))
    (row,) = summary_of(study, "ttft_p95_s")
    assert (row["mean"], row["n"], row["seeds"], row["samples"]) == (2, 2, 3, 72)
    assert "2 (2 of 3 seeds) (n=72)" in study.overview()[1]
    assert [text.get_text() for text in sim.plot(study, y="ttft_p95_s", x="users").texts] == ["2 of 3 seeds"]
    assert "2 of 3 seeds" in sim.plot(study, y="ttft_p95_s").get_yticklabels()[0].get_text()


def test_rows_that_are_missing_from_a_statistic_are_mentioned(caplog):
    summary = {GOODPUT: 1, "unsampled_devices": 2, "rounds_left_out": 5}
    study = made_up(({"users": 1}, [1]), ({"users": 9}, [summary]), rounds=[{"measured": True, "drafted": 4}])
    assert overview_notes(study)[-1].endswith("from the warm-up, in gelato, stream, users 9.")
    sim.plot(study, kind="cdf", y="drafted")
    assert "lacks the rounds" in caplog.text


def test_a_cdf_leaves_out_the_warm_up_and_ends_below_one_if_replies_are_unfinished():
    replies = [reply(50, measured=False), reply(1), reply(None, waited_s=1.5), reply(2), reply(None, waited_s=9)]
    study = made_up(({}, [1]), replies=replies)
    (curve,) = curves_of(sim.plot(study, kind="cdf"))
    # One of four ends at 1 s, and one of the two that are still watched at 2 s. So 3/4 x 1/2 are left.
    assert dict(curve.get_xydata().tolist()) == pytest.approx({1: 1 / 4, 2: 5 / 8, 9: 5 / 8})
    with pytest.raises(UsageError, match="some replies did not finish; plot latency_p50_s"):
        sim.plot(study, y="latency_s")


def test_figures_of_rounds_and_of_the_timeline_leave_out_the_warm_up():
    rounds = [{"measured": measured, "drafted": 4, "accepted": n} for measured, n in [(False, 4), (True, 1), (True, 2)]]
    timeline = [{"time_s": 5.0, "power_w": 9.0}, {"time_s": 6.0, "power_w": 2.0}]
    study = made_up(({"users": 1}, [1]), rounds=rounds, timeline=timeline)
    assert curves_of(sim.plot(study, kind="scatter", x="drafted", y="accepted"))[0].get_ydata().tolist() == [1, 2]
    assert list(curves_of(sim.plot(study, x="users", y="accepted"))[0].get_ydata()) == [1.5]
    assert list(curves_of(sim.plot(study, x="users", y="power_w"))[0].get_ydata()) == [2]


def test_a_study_of_release_1_plots():
    study = sim.load(REPOSITORY / "tests/release1/stored/study")
    axes = sim.plot(study, kind="cdf")
    assert legend_of(axes) == ["joint, stream", "server-only, stream"]
    assert curves_of(axes)[0].get_xydata()[-1].tolist() == [0.345727, 1]
    assert [row["samples"] for row in summary_of(study, "latency_p50_s")] == [1, 1]


def test_the_mode_is_everywhere_and_so_is_a_payload_or_rule_that_differs():
    study = made_up(({"policy": "joint"}, [1]), ({"policy": "gelato"}, [1]))
    study.runs[1].result.scenario["mode"] = "lockstep"
    for table in ("runs", "summary"):
        assert {(row["mode"], row["payload"]) for row in study.table(table)} == {
            ("stream", "hints"),
            ("lockstep", "top-32"),
        }
    assert study.overview()[2][:3] == ["gelato", "lockstep", "top-32"]
    assert [tick.get_text() for tick in sim.plot(study).get_yticklabels()] == [
        "joint, stream",
        "gelato, lockstep, top-32",
    ]
    rules = made_up(*(({"mode": "lockstep", "rule": rule}, [1]) for rule in ("rejection", "coupled")))
    assert [row["payload"] for row in rules.table("runs")] == ["top-32", "tokens"]


def test_a_column_that_only_some_rows_have_is_in_every_row():
    study = made_up(({"users": 1}, [{GOODPUT: 1}]), ({"users": 2}, [{GOODPUT: 1, "policy_queue": 3.0}]))
    assert [row["policy_queue"] for row in study.table("runs")] == [None, 3]
    assert [row["n"] for row in summary_of(study, "policy_queue")] == [0, 1]
    assert curves_of(sim.plot(study, y="policy_queue"))[0].get_xydata().tolist() == [[2, 3]]


def test_swept_values_keep_their_types_in_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.sim.studies.study.render_report", lambda study: "")
    vary = {
        "users": np.array([1, 2]),
        "policy.v": [np.float64(0.1)],
        "models.lookup": ["true"],
        "cell.bandwidth": np.array(["2MHz"]),
        "devices.*.snr": ["-5dB"],
        "devices.*.transmit_power": ["100mW"],
    }
    study = sim.sweep("mixed-cell", vary, BRIEF, seeds=np.array([3, 7]), out=tmp_path)
    assert study.runs[0].case["users"] == "1"
    expected = {"users": 1, "policy.v": 0.1, "models.lookup": True, "cell.bandwidth": "2MHz", "seed": 3}
    expected |= {"cell.bandwidth_hz": 2e6, "devices.*.snr_db": -5.0, "devices.*.transmit_power_dbm": 20.0}
    for frame in (pandas.DataFrame(sim.load(tmp_path).table("runs")), pandas.read_csv(tmp_path / "runs.csv")):
        first = frame[list(expected)].to_dict("records")[0]
        assert first == expected
        assert list(map(type, first.values())) == list(map(type, expected.values()))
    goodputs = pandas.read_csv(tmp_path / "runs.csv").groupby("users")[GOODPUT].mean()
    means = pandas.read_csv(tmp_path / "summary.csv").query("metric == @GOODPUT").set_index("users")["mean"]
    assert means.to_dict() == pytest.approx(goodputs.to_dict())

    assert not (tmp_path / "rounds.csv").exists()
    with pytest.raises(UsageError, match="--set rounds=true"):
        study.table("rounds")
    with pytest.raises(UsageError, match="--set rounds=true"):
        sim.plot(study, kind="cdf", y="upload_s")


def test_a_sweep_keeps_its_rounds_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.sim.studies.study.render_report", lambda study: "")
    study = sim.sweep("gelato", changes=BRIEF | {"duration": "3s", "rounds": True}, seeds=1, out=tmp_path)
    rounds = pandas.read_csv(tmp_path / "rounds.csv")
    assert len(rounds) == len(study.runs[0].result.rounds) > 0
    assert set(rounds["mode"]) == {"lockstep"}


def test_a_policy_that_lacks_a_swept_parameter_runs_once_and_is_a_level_line(caplog):
    vary = {"policy": ["server-only", "gelato"], "policy.v": [1, 2]}
    study = sim.sweep("gelato", vary, BRIEF, seeds=1)
    assert [row["policy.v"] for row in study.table("runs")] == [None, 1, 2]
    assert "server-only has no policy.v" in caplog.text
    level, _ = curves_of(sim.plot(study))
    assert list(level.get_ydata()) == [study.runs[0].result.goodput_tokens_per_s] * 2
    with pytest.raises(UsageError, match=r"unknown key 'policy\.w'"):
        sim.sweep("gelato", vary | {"policy.w": [1]}, BRIEF, seeds=1)


def test_a_baseline_that_no_case_has_is_refused_before_any_run(tmp_path):
    with pytest.raises(UsageError, match="policy=fixed, which no case has"):
        sim.sweep("gelato", {"policy": ["joint", "gelato"]}, baseline="fixed", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_swept_quantity_is_a_numeric_axis_with_its_unit():
    study = made_up(*(({"cell.bandwidth": text}, [n]) for n, text in enumerate(["10MHz", "2MHz"])))
    axes = sim.plot(study)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("cell bandwidth (MHz)", "goodput (tokens/s)")
    assert curves_of(axes)[0].get_xydata().tolist() == [[2, 1], [10, 0]]
    in_si = sim.plot(study, x="cell.bandwidth_hz")
    assert (in_si.get_xlabel(), list(curves_of(in_si)[0].get_xdata())) == ("cell bandwidth (Hz)", [2e6, 1e7])
    snrs = made_up(*(({"devices.*.snr": text}, [1]) for text in ["1dB", "30dB"]))
    assert (sim.plot(snrs).get_xlabel(), sim.plot(snrs).get_xscale()) == ("SNR (dB)", "linear")


def test_one_column_against_another_follows_the_swept_key_with_intervals_on_both():
    def seeds(goodput, backlog_j):
        return [{GOODPUT: goodput + step, "mean_backlog_j": backlog_j + 2 * step} for step in (-1, 0, 1)]

    study = made_up(({"policy.v": 10}, seeds(30, 50)), ({"policy.v": 0.1}, seeds(20, 5)))
    axes = sim.plot(study, x="mean_backlog_j")
    assert curves_of(axes)[0].get_xydata().tolist() == [[5, 20], [50, 30]]
    across, upright = (np.ptp(bars.get_segments()[0], axis=0) for bars in axes.collections)
    width = 2 * T_2 / math.sqrt(3)
    assert [*across, *upright] == pytest.approx([2 * width, 0, 0, width], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "latency_p50_s"}, "needs at least 5; run for longer"),
        ({"kind": "cdf"}, "no reply that began after the warm-up finished; run for longer"),
        ({"kind": "devices"}, "no snr_db .* for x, choose a column that has values in devices.csv"),
        ({"kind": "trace"}, "no backlog_j; for y"),
        ({"kind": "cdf", "y": "drafted"}, "rounds has no row after the warm-up"),
    ],
    ids=str,
)
def test_a_figure_with_no_data_is_refused(options, message, tmp_path):
    study = made_up(
        ({}, [{"latency_p50_s": None}]),
        replies=[reply(1, measured=False), reply(None, waited_s=2)],
        devices=[{"snr_db": None, "uplink_share": 0.5}],
        timeline=[{"time_s": 6.0, "backlog_j": None}],
        rounds=[{"measured": False, "drafted": 4}],
    )
    with pytest.raises(UsageError, match=message):
        sim.plot(study, tmp_path / "figure.svg", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"kind": "cdf"}, {"x": "users"}, {"x": "ttft_samples"}, {"kind": "scatter", "x": "users"}], ids=str
)
def test_a_line_with_no_samples_among_others_says_so(options):
    study = made_up(({"policy": "joint", "users": 1}, [1]), ({"policy": "device-only", "users": 1}, [None]))
    assert legend_of(sim.plot(study, y=GOODPUT, **options))[1].endswith(" (no samples)")
    assert sim.plot(study).get_yticklabels()[1].get_text().endswith("(no samples)")


def over_budget(goodput):
    return {GOODPUT: goodput, "within_budgets": False}


@pytest.mark.parametrize("x", ["users", GOODPUT])
def test_a_point_that_broke_a_budget_on_any_seed_is_hollow(x):
    study = made_up(({"users": 1}, [1, 1]), ({"users": 2}, [3, over_budget(5)]))
    axes = sim.plot(study, x=x)
    marked, key = (line for line in axes.lines if line.get_markerfacecolor() == "white")
    assert marked.get_xydata()[marked.get_markevery(), 1].tolist() == [4]
    assert key.get_label() == "hollow: over budget"
    cdf_labels = legend_of(sim.plot(study, kind="cdf", y=GOODPUT))
    assert cdf_labels == ["gelato, stream, users 1", "gelato, stream, users 2 (over budget)"]


def test_the_labels_of_many_bars_do_not_overlap():
    cases = [({"description": f"case {name}"}, [over_budget(1), None]) for name in "abcdefghijkl"]
    axes = sim.plot(made_up(*cases))
    assert legend_of(axes) == ["over budget"]
    axes.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 12


def test_a_figure_of_the_paired_ratio_has_its_interval():
    axes = sim.plot(made_up(*GRID), ratio=True, where={"policy": "gelato"})
    assert axes.get_ylabel() == "goodput ratio to\njoint, stream"
    # With one user the seeds' ratios are 1, 2 and 3, where the ratio of the means would be 2.33.
    assert curves_of(axes)[0].get_xydata().tolist() == [[1, 2], [5, 0.5]]
    interval = axes.collections[0].get_segments()[0][:, 1]
    assert interval == pytest.approx([2 - T_2 / math.sqrt(3), 2 + T_2 / math.sqrt(3)], abs=0.001)
    assert [bar.get_width() for bar in sim.plot(made_up(*GRID), ratio=True, where={"users": 5}).patches] == [1, 0.5]


def test_none_among_numbers_is_a_level_line():
    budgets = {"2W": 1, "3W": 2, "none": 5}
    axes = sim.plot(made_up(*(({"devices.*.power_budget": text}, [n]) for text, n in budgets.items())))
    assert legend_of(axes) == ["gelato, stream", "gelato, stream, power_budget none"]
    line, level = curves_of(axes)
    assert (axes.get_xlabel(), line.get_xydata().tolist()) == ("power budget (W)", [[2, 1], [3, 2]])
    assert list(level.get_ydata()) == [5, 5]
    assert axes.get_ylim()[1] > 5


def test_a_trace_of_rounds_keeps_the_order_of_the_devices():
    rounds = [{"device": device, "time_s": 6.0, "measured": True, "drafted": 4} for device in (2, 0)]
    study = made_up(({}, [1]), rounds=rounds, devices=[{"device": device} for device in range(3)])
    labels = legend_of(sim.plot(study, kind="trace", y="drafted"))
    assert [label.split(", ")[-1] for label in labels] == ["device 0", "device 1 (no samples)", "device 2"]


def test_a_boolean_has_its_share_and_no_interval_or_ratio():
    study = made_up(({"users": 1}, [1, 1]), ({"users": 2}, [1, over_budget(1)]))
    _, row = summary_of(study, "within_budgets")
    assert [row[name] for name in ("n", "mean", "low", "high", "ratio_n", "ratio")] == [2, 0.5, None, None, 0, None]
    assert not sim.plot(study, y="within_budgets").collections


def test_an_estimated_profile_is_named_even_once_its_file_is_gone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("edgespec.sim.studies.report._html_figures", lambda figures: "")
    profile = tmp_path / "gpu.toml"
    profile.write_text('source = "Estimated <by hand>"\n[steps]\n1 = "10ms"\n64 = "20ms"\n')
    brief = [f"--set={key}={value}" for key, value in BRIEF.items()]

    def printed(*arguments):
        monkeypatch.setattr("sys.argv", ["edgespec", "sim", *arguments, *brief, f"--out={tmp_path}"])
        main()
        return capsys.readouterr().out

    note = f"estimated, and not measured: server.profile={profile}."
    assert "not measured" not in printed("run", "gelato")
    assert note in printed("run", "gelato", f"--set=server.profile={profile}")
    listed = json.loads(printed("run", "gelato", f"--set=server.profile={profile}", "--json"))["profiles"]
    assert listed[0] == {"key": "server.profile", "profile": str(profile), "source": "Estimated <by hand>"}
    assert note in printed("sweep", "gelato", f"--vary=server.profile=a100-7b,{profile}", "--seeds=1", "--jobs=1")
    profile.unlink()
    page = render_report(sim.load(tmp_path))
    assert note in page
    assert "Estimated &lt;by hand&gt;" in page
    assert "Quoted: Llama 2 7B at F16 on an A100" in page
    assert "without the sources" in render_report(sim.load(REPOSITORY / "tests/release1/stored/study"))


def test_a_figure_takes_the_users_axes_labels_limits_and_scales():
    own = Figure().add_subplot()
    options = {"title": "Load", "xlabel": "$K$", "ylim": (1, 500), "yscale": "log", "legend": {"joint": "Ours"}}
    assert sim.plot(made_up(*GRID), ax=own, **options) is own
    assert (own.get_title(), own.get_xlabel(), own.get_ylim(), own.get_yscale()) == ("Load", "$K$", (1, 500), "log")
    assert [text.get_text() for text in own.get_legend().texts] == ["Ours, stream", "gelato, stream"]
    first, second = curves_of(own)
    assert first.get_linestyle() != second.get_linestyle()
    assert first.get_marker() != second.get_marker()
    assert legend_of(sim.plot(made_up(*GRID), where={"policy": "gelato"})) == ["gelato, stream"]


@pytest.mark.long
def test_the_command_writes_the_same_small_file_as_the_function(tmp_path, monkeypatch):
    study = made_up(*GRID)
    monkeypatch.setattr(sim, "load", lambda folder: study)
    flags = ["--xlim", "-1", "auto", "--yscale=log", "--legend=joint=Ours", "--ylabel=rate"]
    for suffix in ("svg", "pdf", "png"):
        monkeypatch.setattr("sys.argv", ["edgespec", "sim", "plot", ".", f"--out={tmp_path}/a.{suffix}", *flags])
        main()
        sim.plot(
            study, tmp_path / f"b.{suffix}", xlim=(-1, None), yscale="log", legend={"joint": "Ours"}, ylabel="rate"
        )
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()
    assert (tmp_path / "a.svg").stat().st_size < 25_000
    # A PNG's header gives its width at byte 16. That is 3.5 inches at 300 dots an inch.
    assert struct.unpack_from(">I", (tmp_path / "a.png").read_bytes(), 16) == (1050,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "goodput"}, "did you mean goodput_tokens_per_s"),
        ({"x": "user"}, "did you mean users"),
        ({"table": "run"}, "did you mean runs"),
        ({"where": {"users": 3}}, "which no case has"),
        ({"legend": {"jiont": "Ours"}}, "did you mean 'joint'"),
        ({"yscale": "log", "ylim": (0, 1)}, "above 0"),
        ({"xlabel": r"$\frac$"}, "cannot typeset"),
        ({"size": (3, 1000)}, "from 1 to 30"),
        ({"y": "ttft_samples", "yscale": "log"}, "no value of y is above 0"),
        ({"ratio": True, "kind": "cdf"}, "cannot show a ratio"),
        ({"ratio": True, "y": "within_budgets"}, "has no ratio"),
        ({"ratio": True, "y": "ttft_samples"}, "the baseline's ttft_samples is 0"),
    ],
    ids=str,
)
def test_a_mistake_in_a_figure_is_named_and_writes_nothing(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        sim.plot(made_up(*GRID), tmp_path / "figure.svg", **options)
    assert not list(tmp_path.iterdir())
