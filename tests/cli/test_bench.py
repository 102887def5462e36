"""`edgespec bench`, and the library behind it."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from edgespec.bench.machine import cores
from edgespec.bench.peer import identify_all
from edgespec.bench.processes import child
from edgespec.bench.runs import BenchRun, Case, Results
from edgespec.bench.summary import table
from edgespec.bench.timing import take_turns
from edgespec.core.errors import UsageError
from edgespec.sim.prompts import load_prompts
from tests.cli.running import edgespec
from tests.conftest import SMALL, tiny_target

PEER = "llama-server"
NO_DRAFTER = "edgespec, no drafter"
PEER_BEST = "llama-server, best drafter setting"
PUBLIC = Path(__file__).parents[3] / "shared/data/prompts"


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public prompts are not beside the checkout")
def test_public_prompt_sets_load_whole_and_a_dozen_cover_every_task():
    sizes = {"spec_bench": 480, "gsm8k_test_300": 300, "humaneval": 164}
    assert {name: len(load_prompts(PUBLIC / f"{name}.jsonl")) for name in sizes} == sizes
    tasks = Counter(prompt.task for prompt in load_prompts(PUBLIC / "spec_bench.jsonl")[:12])
    assert list(tasks.values()) == [2] * 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompts_file_reads_the_same_in_any_encoding(tmp_path, encoding):
    (tmp_path / "p").write_bytes('\r\n{"prompt": "é\u2028"}\r\n\r\n'.encode(encoding))
    assert [prompt.text for prompt in load_prompts(tmp_path / "p")] == ["é\u2028"]


@pytest.mark.parametrize(
    "line",
    ["hello", "[1]", '{"prompt": 3}', '{"turns": []}', '{"prompt": " "}', "[" * 5000],
    ids=lambda line: line[:16],
)
def test_the_error_for_a_malformed_prompt_names_its_line(tmp_path, line):
    (tmp_path / "p").write_text(f'{{"prompt": "fine"}}\n{line}\n')
    with pytest.raises(UsageError, match="line 2"):
        load_prompts(tmp_path / "p")


def test_speedups_are_paired_by_case_and_taken_against_the_peers_faster_row(tmp_path):
    setup = {"cpu": "some CPU"}
    results = Results(tmp_path / "runs", setup)
    for row, speeds in {PEER: (10, 10, 10), PEER_BEST: (10, 20, 40), NO_DRAFTER: (90, 40, 40)}.items():
        for seed, speed in enumerate(speeds):
            results.add(row, Case("", seed, 0.0, 8), BenchRun(8, speed))
    reopened = Results(tmp_path / "runs", setup)
    assert f"| {NO_DRAFTER} | 40.0 (40.0 to 65.0) | 2.00x | 1.00x |" in table(reopened)


def test_each_row_is_compared_with_every_peer_on_the_same_cores(tmp_path):
    results = Results(tmp_path / "runs", {"cpu": "some CPU"})
    speeds = {
        "tuning ik_llama.cpp, all cores: slow flags": 1,
        "tuning ik_llama.cpp, all cores: quick flags": 99,
        "llama-server, all cores": 20,
        "ik_llama.cpp, all cores": 25,
        "ik_llama.cpp, all cores, best drafter setting": 30,
        "edgespec, all cores, no drafter": 40,
        "edgespec, all cores, plain HTTP client": 60,
        "llama-server": 10,
        "ik_llama.cpp": 16,
        "edgespec, no drafter": 32,
        "edgespec, plain HTTP client": 40,
    }
    for row, speed in speeds.items():
        results.add(row, Case("", 0, 0.0, 8), BenchRun(8, speed))
    printed = table(results)
    assert "| against llama-server | against ik_llama.cpp | against no drafter |" in printed
    assert "all cores, plain HTTP client | 60.0 (60.0 to 60.0) | 3.00x | 2.00x | 1.50x |" in printed
    assert "edgespec, plain HTTP client | 40.0 (40.0 to 40.0) | 4.00x | 2.50x | 1.25x |" in printed
    assert "edgespec, no drafter | 32.0 (32.0 to 32.0) | 3.20x | 2.00x | 1.00x |  |  |  |  | 0.80x (0.80) |" in printed
    assert "quick flags" in printed
    assert "slow flags" not in printed


def test_peers_are_told_apart_by_their_flags_and_get_distinct_names(tmp_path):
    for name, usage in {"a": "--flash-attn", "b": "-rtr, --run-time-repack", "c": "--flash-attn"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{usage}'\n")
        (tmp_path / name).chmod(0o755)
    peers = identify_all([str(tmp_path / name) for name in "abca"])
    assert [peer.name for peer in peers] == ["llama-server", "ik_llama.cpp", "llama-server 2"]


def test_runs_from_release_1_are_resumed_by_a_later_version_and_the_table_says_so(tmp_path):
    stored = (Path(__file__).parents[1] / "release1/stored/bench.jsonl").read_text()
    (tmp_path / "runs").write_text(stored)
    setup = json.loads(stored.splitlines()[0]) | {"version": "0.2.0.dev7+gabc"}
    del setup["format"]
    results = Results(tmp_path / "runs", setup)
    assert "The runs are from edgespec 0.1.0. " in table(results)
    results.add(NO_DRAFTER, Case("", 99, 0.0, 8), BenchRun(8, 10))
    assert "from edgespec 0.1.0 and 0.2.0.dev7+gabc. " in table(Results(tmp_path / "runs", setup))

    fresh = Results(tmp_path / "fresh", setup)
    fresh.add(NO_DRAFTER, Case("", 99, 0.0, 8), BenchRun(8, 10))
    assert "The runs are from" not in table(fresh)


def test_a_benchmarks_servers_get_the_cache_folder_but_not_the_settings_of_the_users_own(monkeypatch):
    settings = ["EDGESPEC_CONFIG", "EDGESPEC_CREDENTIALS", "EDGESPEC_BROKER", "LLAMA_ARG_N_PREDICT", "LLAMA_API_KEY"]
    for name in [*settings, "EDGESPEC_CACHE", "HF_HOME"]:
        monkeypatch.setenv(name, "planted")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with child(["env"], cores(), subprocess.PIPE, None) as process:
        inherited = re.findall(r"^(\w+)=planted$", process.stdout.read(), re.MULTILINE)
    assert sorted(inherited) == ["EDGESPEC_CACHE", "HF_HOME"]


def test_another_kind_of_file_is_never_overwritten(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(UsageError, match="not a file of benchmark runs"):
        Results(tmp_path / "notes", {})
    assert (tmp_path / "notes").read_text() == "my notes"


def test_contenders_take_turns_on_each_case_and_skip_what_is_done():
    first, second = Case("first", 0, 0.0, 8), Case("second", 1, 0.0, 8)
    order = []
    results = take_turns(
        {"a": lambda case: case.text, "b": lambda case: case.text.upper(), "c": lambda case: case.seed},
        [first, second],
        skip=lambda name, case: (name, case) == ("c", first),
        on_result=lambda name, case, result: order.append(result),
    )
    assert order == ["first", "FIRST", "second", "SECOND", 1]
    assert results == {"a": ["first", "second"], "b": ["FIRST", "SECOND"], "c": [1]}


@pytest.mark.skipif(len(cores()) < 2, reason="the benchmark needs two cores")
@pytest.mark.long
def test_bench_saves_its_runs_and_resumes_after_a_kill(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Write a story."}\n')
    bench = ["bench", "--target", tiny_target(), "--drafter=ngram", "--prompts=prompts.jsonl", "--link=wifi"]
    done = edgespec(*bench, "--max-tokens=4", cwd=tmp_path)
    assert done.status == 0
    assert re.search(r"edgespec, stream over wifi \| [\d.]+ \(", done.out)

    saved = tmp_path / "edgespec-bench.jsonl"
    lines = saved.read_text().splitlines(keepends=True)
    # Release 1 wrote this digest for the same flags. With another one, its runs could not be resumed.
    assert json.loads(lines[0])["prompts"] == "2 cases, 05e1a316"
    saved.write_text("".join(lines[:5]) + lines[5][:20])
    assert edgespec(*bench, "--max-tokens=4", cwd=tmp_path).status == 0
    resumed = saved.read_text().splitlines(keepends=True)
    assert resumed[:5] == lines[:5]
    assert len(resumed) == 1 + 2 * (3 + 6)  # The set-up, and two cases for each row on all cores and on one.

    refused = edgespec(*bench, "--max-tokens=5", cwd=tmp_path)
    assert refused.status == 2
    assert "max_tokens 4, not 5" in refused.err


@pytest.mark.long
@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER does not give the path of llama-server")
@pytest.mark.parametrize("search", [["--quick"], []], ids=["quick", "all settings"])
def test_bench_starts_and_times_a_real_llama_server(tmp_path, search):
    program = os.environ["LLAMA_SERVER"]
    if not search and "--spec-draft-sampling" not in subprocess.check_output([program, "--help"], text=True):
        pytest.skip("this llama-server is older than the one that docs/reference/performance.md names")
    flags = ["--peer", program, "--target", SMALL, "--count=1", "--max-tokens=8", *search]
    done = edgespec("bench", *flags, cwd=tmp_path)
    assert done.status == 0, done.err
    for row in (PEER, PEER_BEST, "llama-server, all cores", "edgespec, all cores, plain HTTP client"):
        assert f"| {row} | " in done.out
