"""The `edgespec sim` commands: reproducible runs, sweeps that resume, and the tables and figures that they write."""

import csv
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import pytest

from edgespec import sim
from edgespec.sim.studies.intervals import estimate
from tests.conftest import EDGESPEC
from tests.sim.runs import REPOSITORY

EXAMPLE_POLICY = REPOSITORY / "schedulers/entropy_history.py"
TINY_RUN = ["--set=duration=3s", "--set=warmup=1s", "--set=users=3", "--set=workload.reply_tokens=20"]
# Two cases on three seeds.
SWEEP = [
    "sweep",
    "mixed-cell",
    *TINY_RUN,
    "--policy",
    EXAMPLE_POLICY,
    "--vary=policy.least_chance=0.1,0.6",
    "--seeds=3",
]


def edgespec_sim(*arguments, **options):
    return subprocess.run([*EDGESPEC, "sim", *arguments], capture_output=True, text=True, **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The folder that `SWEEP` writes on one process."""
    folder = tmp_path_factory.mktemp("swept")
    process = edgespec_sim(*SWEEP, "--jobs=1", "--out", folder)
    assert "±" in process.stdout, process.stderr
    return folder


@pytest.mark.long
def test_a_seed_gives_the_same_bytes_and_its_resolved_scenario_repeats_the_run(tmp_path):
    def run(scenario, *flags, out, hash_seed="1"):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return edgespec_sim("run", scenario, *flags, "--json", "--out", tmp_path / out, env=environment).stdout

    first = run("commute", *TINY_RUN, "--seed=4", out="first")
    assert run("commute", *TINY_RUN, "--seed=4", out="second", hash_seed="2") == first
    assert contents(tmp_path / "second") == contents(tmp_path / "first")
    assert edgespec_sim("run", tmp_path / "first/resolved.toml", "--json").stdout == first
    assert edgespec_sim("run", "commute", *TINY_RUN, "--seed=5", "--json").stdout != first

    result = json.loads(first)
    duration_s = 3
    tokens = sum(device["tokens"] for device in result["devices"])
    assert result["goodput_tokens_per_s"] == pytest.approx(tokens / duration_s)
    for device in result["devices"]:
        assert device["power_w"] == pytest.approx(device["energy_j"] / duration_s)


def test_a_sweep_writes_a_row_for_each_run_and_each_device(swept):
    runs = read_csv(swept / "runs.csv")
    assert [run["policy.least_chance"] for run in runs] == ["0.1"] * 3 + ["0.6"] * 3
    assert [run["seed"] for run in runs] == ["0", "1", "2"] * 2
    assert float(runs[0]["accepted_share"]) > float(runs[3]["accepted_share"])
    assert len(read_csv(swept / "devices.csv")) == 3 * len(runs)


def test_a_report_has_its_figures_inline_and_no_script(swept):
    page = (swept / "report.html").read_text()
    assert page.count("<img") == page.count('src="data:') > 10
    # Three seconds are too few for the 59 replies that the percentile needs.
    assert "95th percentile&quot; is left out: the figure would be empty" in page
    assert "<script" not in page


@pytest.mark.long
def test_a_killed_sweep_resumes_to_the_same_bytes_on_two_processes(swept, tmp_path):
    sweep = [*SWEEP, "--jobs=2", "--out", tmp_path]
    with subprocess.Popen([*EDGESPEC, "sim", *sweep]) as process:
        while not list(tmp_path.glob("runs/*.json")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "report.html").exists()
    finished_run = next(tmp_path.glob("runs/*.json"))
    written_at = finished_run.stat().st_mtime_ns

    assert edgespec_sim(*sweep).returncode == 0
    assert finished_run.stat().st_mtime_ns == written_at
    assert contents(tmp_path) == contents(swept)


def test_a_sweep_runs_again_when_its_policys_file_changes(tmp_path):
    policy = tmp_path / "policy.py"

    def accepted_tokens():
        changes = {"policy": policy, "duration": "3s", "warmup": "0s"}
        study = sim.sweep("gelato", changes=changes, seeds=1, out=tmp_path)
        return study.table("devices")[0]["accepted"]

    policy.write_text(EXAMPLE_POLICY.read_text())
    assert accepted_tokens() > 0
    policy.write_text(EXAMPLE_POLICY.read_text().replace("Plan(length,", "Plan(0,"))
    assert accepted_tokens() == 0


@contextmanager
def dask_cluster(folder):
    """Starts a real scheduler and two workers on this machine, and yields the scheduler's address."""
    scheduler_file = folder / "scheduler.json"
    with ExitStack() as stack:

        def start(*arguments):
            flags = ["--host=127.0.0.1", "--no-dashboard", "--scheduler-file", scheduler_file]
            command = [sys.executable, "-m", "dask", *arguments, *flags]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=folder))
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port=0", "--dashboard-address=127.0.0.1:0")
        for _ in range(2):
            start("worker", "--nthreads=1", "--no-nanny")
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.1)
        yield json.loads(scheduler_file.read_text())["address"]


@pytest.mark.long
def test_dask_workers_give_the_same_bytes(swept, tmp_path):
    with dask_cluster(tmp_path) as address:
        process = edgespec_sim(*SWEEP, "--dask", address, "--out", tmp_path / "out")
    assert process.returncode == 0, process.stderr
    assert contents(tmp_path / "out") == contents(swept)


@pytest.mark.parametrize("kind", ["metric", "cdf", "trace", "devices"])
def test_a_figure_is_as_wide_as_a_papers_column(swept, tmp_path, kind):
    study = sim.load(swept)
    sim.plot(study, tmp_path / "figure.svg", kind)
    sim.plot(study, tmp_path / "figure.pdf", kind)
    # That is 3.5 inches.
    assert ElementTree.parse(tmp_path / "figure.svg").getroot().get("width") == "252pt"
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_a_users_text_is_not_run_as_a_formula_or_a_script(tmp_path):
    formula = "=cmd()"
    markup = "<script>$\\frac$"
    sim.sweep("gelato", {"description": [formula, markup]}, {"duration": "1s", "warmup": "0s"}, seeds=1, out=tmp_path)
    assert [run["description"] for run in read_csv(tmp_path / "runs.csv")] == [f"'{formula}", markup]
    assert "<script" not in (tmp_path / "report.html").read_text()


def test_a_confidence_interval_uses_students_t():
    # The standard deviation is 1, and a table gives t = 4.303 for two degrees of freedom.
    assert estimate([1, 2, 3]) == pytest.approx((3, 2, 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "mixed_cell"], "did you mean mixed-cell"),
        (["run", "gelato", "--set", "duration"], "KEY=VALUE"),
        (["sweep", "gelato", "--vary", "users=1,1"], "distinct"),
        (["sweep", "gelato", "--vary", "users=1,2", "--seeds=9999"], "limit"),
        (["plot", ".", "--out=f.svg"], "no whole results"),
        (["record", "--out=missing/r.npz"], "folder that exists"),
    ],
    ids=str,
)
def test_a_mistake_is_one_line_and_status_2(arguments, message, tmp_path):
    process = edgespec_sim(*arguments, cwd=tmp_path)
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
    assert message in process.stderr
