import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from edgespec.bench.runs import ALONE, PEER, PEER_BEST, BenchRun, Case, Results, table
from edgespec.core.errors import UsageError
from edgespec.sim.prompts import load_prompts
from tests.conftest import EDGESPEC, SMALL

PUBLIC = Path(__file__).parents[3] / "shared/data/prompts"


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public prompts are not beside the checkout")
def test_public_prompt_sets_load_whole_and_a_dozen_cover_every_task():
    names = {"spec_bench": 480, "gsm8k_test_300": 300, "humaneval": 164}
    assert {name: len(load_prompts(PUBLIC / f"{name}.jsonl")) for name in names} == names
    tasks = Counter(prompt.task for prompt in load_prompts(PUBLIC / "spec_bench.jsonl")[:12])
    assert list(tasks.values()) == [2] * 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_read_alike_however_they_were_saved(tmp_path, encoding):
    (tmp_path / "p").write_bytes('\r\n{"prompt": "é\u2028"}\r\n\r\n'.encode(encoding))
    assert [prompt.text for prompt in load_prompts(tmp_path / "p")] == ["é\u2028"]


@pytest.mark.parametrize("line", ["hello", "[1]", '{"prompt": 3}', '{"turns": []}', '{"prompt": " "}', "[" * 5000])
def test_a_line_that_is_no_prompt_is_named(tmp_path, line):
    (tmp_path / "p").write_text(f'{{"prompt": "fine"}}\n{line}\n')
    with pytest.raises(UsageError, match="line 2"):
        load_prompts(tmp_path / "p")


def test_ratios_are_paired_and_against_the_peers_faster_row(tmp_path):
    results = Results(tmp_path / "runs", {"cpu": "some CPU"})
    for row, speeds in {PEER: (10, 10, 10), PEER_BEST: (10, 20, 40), ALONE: (90, 40, 40)}.items():
        for seed, speed in enumerate(speeds):
            results.add(row, Case("", seed, 0.0, 8), BenchRun(8, speed))
    assert f"| {ALONE} | 40.0 (40.0 to 65.0) | 2.00x | 1.00x |" in table(
        Results(tmp_path / "runs", {"cpu": "some CPU"})
    )


def test_another_kind_of_file_is_never_overwritten(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(UsageError, match="not a file of benchmark runs"):
        Results(tmp_path / "notes", {})
    assert (tmp_path / "notes").read_text() == "my notes"


@pytest.mark.long
@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="LLAMA_SERVER does not give the path of llama-server")
def test_bench_starts_and_times_a_real_llama_server(tmp_path):
    flags = ["--peer", os.environ["LLAMA_SERVER"], "--target", SMALL, "--count=1", "--max-tokens=8"]
    printed = subprocess.check_output([*EDGESPEC, "bench", *flags], cwd=tmp_path, text=True)
    assert all(f"| {row} | " in printed for row in (PEER, PEER_BEST, "llama-server, both cores"))
