"""The scripts in benchmarks/. They use private names, so a rename elsewhere could break them unnoticed."""

import asyncio
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.replay import attach_recorded_drafter
from benchmarks.results.daemon import setups
from edgespec import connect_async
from edgespec.core.cost import CostCurve
from edgespec.core.sampling import Sampling
from edgespec.models.llamacpp.llama import Llama
from edgespec.sim.recording import make_scripts
from tests.conftest import SMALL, tiny_target

ROOT = Path(__file__).parents[2]
MAIN_GUARD = 'if __name__ == "__main__":'
SOURCES = sorted((ROOT / "benchmarks").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SCRIPTS = [module_name(path) for path in SOURCES if MAIN_GUARD in path.read_text("utf-8")]


def run_script(script, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_module(script, run_name="__main__")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_and_prints_its_help(script, monkeypatch, capsys):
    with pytest.raises(SystemExit) as exit_:
        run_script(script, ["--help"], monkeypatch)
    assert exit_.value.code == 0
    assert capsys.readouterr().out.startswith("usage: ")


def test_the_plots_can_be_drawn_from_the_performance_page(tmp_path, monkeypatch):
    run_script("benchmarks.plots", ["--out", tmp_path], monkeypatch)
    assert {path.name for path in tmp_path.iterdir()} == {"round-trip.svg", "users.svg", "steps.svg"}
    assert all("<svg" in path.read_text("utf-8") for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--docs", "", "give --docs a copy"),
        ("--prompts", '{"prompt": "Hello"}', "has 1 short prompts"),
        ("--arrivals", "TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,5\n9,5,5", "covers 9 s"),
        ("--arrivals", "a,b\n1,2", "has no header"),
    ],
)
def test_a_mistake_stops_the_redrawing_of_the_results_before_any_run(flag, text, cause, tmp_path, monkeypatch):
    given = tmp_path / "given.jsonl"
    given.write_text(text)
    with pytest.raises(SystemExit, match=cause):
        run_script("benchmarks.results.__main__", ["--work", tmp_path / "work", flag, given], monkeypatch)
    assert not (tmp_path / "work").exists()


def test_a_recording_for_the_results_is_reused_only_for_the_same_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(setups, "DEFAULT_TARGET", tiny_target())
    monkeypatch.setattr(setups, "make_scripts", lambda target, _, *rest: make_scripts(target, target, *rest))
    monkeypatch.setattr(setups, "MAX_TOKENS", 2)
    first, second, again = (setups._record([text], "Q8_0", tmp_path)[0] for text in ("Hello", "Good night", "Hello"))
    assert first.prompt == again.prompt != second.prompt
    assert len(list(tmp_path.iterdir())) == 2


def test_the_overhead_script_times_each_forward_pass():
    timer = runpy.run_module("benchmarks.overhead")["PassTimer"]()
    llama = Llama(Path(tiny_target()), cache_tokens=16, sequences=1, batch_rows=1, threads=1)
    with closing(llama), timer.patched():
        for position in range(2):
            llama.decode([1], [position], [[0]], [True])
    first, second = timer.passes
    assert first.began_at < first.ended_at < second.began_at


@pytest.mark.long
def test_the_drafters_script_has_a_row_for_the_pruned_vocabulary():
    command = [sys.executable, "benchmarks/drafters.py", SMALL, "--pruned", "--count=1", "--tokens=2"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert f"| `{SMALL}` |" in printed
    assert f"| `{SMALL}`, pruned vocabulary |" in printed


def test_a_replayed_device_gets_its_recorded_guesses_accepted(tiny_daemon):
    (script,) = make_scripts(tiny_target(), tiny_target(), ["Hello"], Sampling(0), 12, threads=1)

    async def generate():
        async with connect_async(tiny_daemon.address, drafter="none") as client:
            attach_recorded_drafter(client, CostCurve({1: 1e-4, 64: 1e-4})).start(script)
            reply = client.generate("Hello", temperature=0, max_tokens=12, mode="lockstep", rule="coupled")
            return [chunk async for chunk in reply]

    chunks = asyncio.run(generate())
    assert [token for chunk in chunks for token in chunk.tokens] == script.tokens
    assert sum(chunk.accepted for chunk in chunks) >= 4
