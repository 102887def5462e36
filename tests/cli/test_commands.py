import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from edgespec.hub.pull import pull
from tests.conftest import EDGESPEC, SMALL


def edgespec(*arguments, stdin=b"", **options):
    done = subprocess.run([*EDGESPEC, *map(str, arguments)], input=stdin, capture_output=True, **options)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_generate_prints_the_reply_up_to_a_stop(server):
    flags = ["--server", server, "--temperature=0", "--stop", " is P"]
    assert edgespec("generate", "What is the capital of France?", *flags) == (0, "The capital of France\n", "")


def test_generate_json_has_the_public_fields_and_reads_a_prompt_as_windows_saves_it(server):
    flags = ["--server", server, "--seed=1", "--max-tokens=6", "--json", "--logprobs=2"]
    clean = json.loads(edgespec("generate", "Name a\nriver.", *flags)[1])
    saved = json.loads(edgespec("generate", "-", *flags, stdin="Name a\r\nriver.\r\n".encode("utf-16"))[1])
    assert (saved["tokens"], saved["logprobs"]) == (clean["tokens"], clean["logprobs"])
    fields = "text tokens finish_reason accepted steps ttft_s tokens_per_s uplink_bytes downlink_bytes"
    assert clean.keys() >= set(fields.split())
    assert [each["token"] for each in clean["logprobs"]] == clean["tokens"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["serve", "--target", "missing.gguf", "--listen=127.0.0.1:0"], "missing.gguf"),
        (["serve", "--target", SMALL, "--listen", "7450"], "HOST:PORT"),
        (["serve", "--target", SMALL, "--threads", "0"], "--threads"),
        (["serve", "--config", "~nobody-here/e.toml"], "cannot read ~nobody-here"),
        (["serve", "--target", SMALL, "--listen=127.0.0.1:0", "--credentials=~nobody-here"], "no certificate"),
        (["serve", "--target", SMALL, "--listen=127.0.0.1:0", "--chat-template=~nobody-here"], "cannot read"),
        (["serve", "--target", SMALL, "--listen=127.0.0.1:1", "--metrics=127.0.0.1:1"], "port of its own"),
        (["generate", " "], "empty"),
        (["generate", "hi", "--temperature", "-1"], "temperature"),
        (["generate", "hi", "--link", "rtt=20"], "unit"),
        (["demo", "--link", "wify"], "did you mean wifi"),
        (["bench", "--peer", "missing"], "not a program"),
        (["bench", "--prompts", "missing.jsonl"], "missing.jsonl"),
    ],
    ids=str,
)
def test_a_mistake_is_one_line_and_status_2(arguments, words, tmp_path):
    status, out, err = edgespec(*arguments, cwd=tmp_path)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def test_a_truncated_model_is_a_clear_error_as_target_and_as_drafter(server, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(pull(SMALL, "").read_bytes()[:5_000_000])
    for arguments in (
        ["serve", "--listen=127.0.0.1:0", "--target"],
        ["generate", "hi", "--server", server, "--drafter"],
    ):
        status, _, err = edgespec(*arguments, cut)
        assert status == 2
        assert "cut short" in err.splitlines()[-1]
        assert "Traceback" not in err


def without(packages, *arguments):
    """They are hidden from the drafter's process too."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({packages}))")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        return subprocess.run([*EDGESPEC, *arguments], env=environment, capture_output=True, text=True)


def test_the_base_install_generates_and_names_the_extra_for_the_rest(server):
    extras = ["llama_cpp", "grpc", "jinja2", "gguf"]
    assert without(extras, "generate", "hi", "--server", server, "--max-tokens=2").returncode == 0
    assert "'llama' extra" in without(extras, "generate", "hi", "--server", server, "--drafter", SMALL).stderr
    assert "'server' extra" in without(extras, "serve", "--target", SMALL).stderr
    assert "'llama' extra" in without(extras, "doctor", "--target", SMALL).stderr


def test_help_imports_nothing_heavy():
    assert "generate" in without(["numpy", "grpclib", "google", "asyncio"], "--help").stdout


def test_the_demo_colours_a_reply_and_compares_speeds():
    prompt = "Repeat this five times: the quick brown fox jumps over the lazy dog."
    flags = ["--target", SMALL, "--drafter=ngram", "--max-tokens=24"]
    status, out, _ = edgespec("demo", prompt, *flags, env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": ""})
    assert status == 0
    assert re.search(r"green.*with the device: +[\d.]+ tokens/s.*without the device: +[\d.]+ tokens/s", out, re.DOTALL)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the benchmark needs two cores")
def test_bench_saves_its_runs_and_resumes_after_a_kill(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Write a story."}\n')
    flags = ["bench", "--target", SMALL, "--drafter=ngram", "--prompts=prompts.jsonl", "--max-tokens=4", "--link=wifi"]
    status, table, _ = edgespec(*flags, cwd=tmp_path)
    assert status == 0
    assert re.search(r"edgespec, stream over wifi \| [\d.]+ \(", table)
    saved = tmp_path / "edgespec-bench.jsonl"
    lines = saved.read_text().splitlines(keepends=True)
    saved.write_text("".join(lines[:5]) + lines[5][:20])
    assert edgespec(*flags, cwd=tmp_path)[0] == 0
    again = saved.read_text().splitlines(keepends=True)
    assert (again[:5], len(again)) == (lines[:5], 1 + 2 * 5)
    status, _, err = edgespec(*flags, "--max-tokens=5", cwd=tmp_path)
    assert (status, "max_tokens 4, not 5" in err) == (2, True)
