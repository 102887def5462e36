import csv
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest

from edgespec import sim
from edgespec.sim.studies.study import interval
from tests.conftest import EDGESPEC

EXAMPLE = Path(__file__).parents[2] / "schedulers/entropy_history.py"
SMALL = ["--set=duration=3s", "--set=warmup=1s", "--set=users=3", "--set=workload.reply_tokens=20"]
SWEEP = ["sweep", "mixed-cell", *SMALL, "--policy", str(EXAMPLE), "--vary=policy.least_chance=0.1,0.6", "--seeds=3"]


def command(*arguments, **options):
    return subprocess.run([*EDGESPEC, "sim", *map(str, arguments)], capture_output=True, text=True, **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    done = command(*SWEEP, "--jobs=1", "--out", folder)
    assert "±" in done.stdout, done.stderr
    return folder


def test_a_seed_gives_the_same_bytes_and_its_resolved_scenario_repeats_it(tmp_path):
    def run(scenario, out, *flags, hash_seed="1"):
        return command(
            "run", scenario, *flags, "--json", "--out", tmp_path / out, env=os.environ | {"PYTHONHASHSEED": hash_seed}
        ).stdout

    first = run("commute", "a", *SMALL, "--seed=4")
    assert first == run("commute", "b", *SMALL, "--seed=4", hash_seed="2")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert first == command("run", tmp_path / "a/resolved.toml", "--json").stdout
    assert first != command("run", "commute", *SMALL, "--seed=5", "--json").stdout
    result = json.loads(first)
    assert result["goodput_tokens_per_s"] == pytest.approx(sum(device["tokens"] for device in result["devices"]) / 3)
    assert all(device["power_w"] == pytest.approx(device["energy_j"] / 3) for device in result["devices"])


def test_a_sweep_writes_tidy_tables_and_a_report_that_stands_alone(swept):
    rows = list(csv.DictReader((swept / "runs.csv").read_text().splitlines()))
    assert [(row["policy.least_chance"], row["seed"]) for row in rows] == [
        (x, s) for x in ("0.1", "0.6") for s in "012"
    ]
    assert float(rows[0]["accepted_share"]) > float(rows[3]["accepted_share"])
    assert len((swept / "devices.csv").read_text().splitlines()) == 1 + 6 * 3
    page = (swept / "report.html").read_text()
    assert page.count("<img") == page.count('src="data:') > 10
    assert "<script" not in page


def test_a_killed_sweep_resumes_to_the_same_bytes_on_two_processes(swept, tmp_path):
    with subprocess.Popen([*EDGESPEC, "sim", *SWEEP, "--jobs=2", "--out", tmp_path]) as process:
        while not list(tmp_path.glob("runs/*.json")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    saved = next(tmp_path.glob("runs/*.json"))
    before = saved.stat()
    assert not (tmp_path / "report.html").exists()
    assert command(*SWEEP, "--jobs=2", "--out", tmp_path).returncode == 0
    assert saved.stat().st_mtime_ns == before.st_mtime_ns
    assert contents(tmp_path) == contents(swept)


def test_a_sweep_runs_again_when_its_policys_file_changes(tmp_path):
    def accepted():
        changes = {"policy": tmp_path / "p.py", "duration": "3s", "warmup": "0s"}
        return sim.sweep("gelato", changes=changes, seeds=1, out=tmp_path).table("devices")[0]["accepted"]

    (tmp_path / "p.py").write_text(EXAMPLE.read_text())
    assert accepted() > 0
    (tmp_path / "p.py").write_text(EXAMPLE.read_text().replace("Plan(length,", "Plan(0,"))
    assert accepted() == 0


def test_dask_workers_give_the_same_bytes(swept, tmp_path):
    dask = [sys.executable, "-m", "dask"]
    flags = ["--host=127.0.0.1", "--no-dashboard", "--scheduler-file", tmp_path / "scheduler.json"]
    with ExitStack() as stack:
        for role in (
            ["scheduler", "--port=0", "--dashboard-address=127.0.0.1:0"],
            *[["worker", "--nthreads=1", "--no-nanny"]] * 2,
        ):
            process = stack.enter_context(
                subprocess.Popen([*dask, *role, *flags], stderr=subprocess.DEVNULL, cwd=tmp_path)
            )
            stack.callback(process.kill)
        while not (flags[-1].exists() and flags[-1].read_text().endswith("}")):
            assert process.poll() is None
            time.sleep(0.1)
        done = command(*SWEEP, "--dask", json.loads(flags[-1].read_text())["address"], "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out") == contents(swept)


@pytest.mark.parametrize("kind", ["metric", "cdf", "trace", "devices"])
def test_figures_are_a_column_wide(swept, tmp_path, kind):
    for name in ("f.svg", "f.pdf"):
        sim.plot(sim.load(swept), tmp_path / name, kind)
    assert ElementTree.parse(tmp_path / "f.svg").getroot().get("width") == f"{3.5 * 72:.0f}pt"
    assert (tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")


def test_users_text_stays_text_in_tables_and_the_report(tmp_path):
    hostile = ["=cmd()", "<script>$\\frac$"]
    changes = {"duration": "1s", "warmup": "0s"}
    sim.sweep("gelato", {"description": hostile}, changes, seeds=1, out=tmp_path)
    assert [row[0] for row in csv.reader((tmp_path / "runs.csv").read_text().splitlines())][1:] == [
        "'=cmd()",
        hostile[1],
    ]
    assert "<script" not in (tmp_path / "report.html").read_text()


def test_an_interval_is_students():
    assert interval([1, 2, 3]) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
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
def test_a_mistake_is_one_line_and_status_2(arguments, words, tmp_path):
    done = command(*arguments, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert words in done.stderr
