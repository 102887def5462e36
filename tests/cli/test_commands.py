"""`generate`, `demo` and the handling of mistakes, each run as a user would run it."""

import json
import os
import re
import sys
from typing import get_args

import pytest

from edgespec.cli.options import POLICY_HELP
from edgespec.core.messages import Rule
from edgespec.hub.pull import pull
from edgespec.schedulers.registry import BUILT_IN
from tests.cli.running import edgespec
from tests.conftest import SMALL, tiny_target

SERVE = ["serve", "--target", SMALL, "--listen=127.0.0.1:0"]


def test_generate_prints_the_reply_up_to_a_stop_string(server):
    done = edgespec("generate", "What is the capital of France?", "--server", server, "--temperature=0", "--stop= is P")
    assert done == (0, "The capital of France\n", "")


def test_generate_json_has_the_public_fields_and_reads_a_prompt_as_windows_saves_it(tiny_server):
    flags = ["--server", tiny_server, "--seed=1", "--max-tokens=6", "--json", "--logprobs=2"]
    typed = json.loads(edgespec("generate", "Name a\nriver.", *flags).out)
    piped = json.loads(edgespec("generate", "-", *flags, stdin="Name a\r\nriver.\r\n".encode("utf-16")).out)
    assert piped["tokens"] == typed["tokens"]
    assert piped["logprobs"] == typed["logprobs"]
    fields = "text tokens finish_reason accepted steps ttft_s tokens_per_s uplink_bytes downlink_bytes"
    assert typed.keys() >= set(fields.split())
    assert [entry["token"] for entry in typed["logprobs"]] == typed["tokens"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        ([*SERVE, "--target", "missing.gguf"], "missing.gguf"),
        ([*SERVE, "--listen", "7450"], "HOST:PORT"),
        ([*SERVE, "--threads", "0"], "--threads"),
        (["serve", "--config", "~nobody-here/e.toml"], "cannot read ~nobody-here"),
        ([*SERVE, "--credentials=~nobody-here"], "no certificate"),
        ([*SERVE, "--chat-template=~nobody-here"], "cannot read"),
        ([*SERVE, "--listen={address}", "--metrics={address}"], "port of its own"),
        (["generate", " ", "--server={address}"], "empty"),
        (["generate", "hi", "--server={address}", "--temperature", "-1"], "temperature"),
        (["generate", "hi", "--server={address}", "--link", "rtt=20"], "unit"),
        (["demo", "--link", "wify"], "did you mean wifi"),
        (["bench", "--peer", "missing"], "not a program"),
        (["bench", "--prompts", "missing.jsonl"], "missing.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value[:1]),
)
def test_a_mistake_is_one_line_and_status_2(arguments, words, closed_address, tmp_path):
    done = edgespec(*(argument.format(address=closed_address) for argument in arguments), cwd=tmp_path)
    assert (done.status, done.out) == (2, "")
    assert len(done.err.splitlines()) == 1
    assert words in done.err


def test_a_truncated_model_is_a_clear_error_as_target_and_as_draft_model(tiny_server, tmp_path):
    truncated = tmp_path / "truncated.gguf"
    with pull(SMALL, "").open("rb") as model:
        truncated.write_bytes(model.read(5_000_000))
    for arguments in ([*SERVE, "--target"], ["generate", "hi", "--server", tiny_server, "--drafter"]):
        done = edgespec(*arguments, truncated)
        assert done.status == 2
        assert "cut short" in done.err.splitlines()[-1]
        assert "Traceback" not in done.err


def environment_without(packages, folder):
    """Returns an environment in which importing the packages fails, in child processes too."""
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({packages}))")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def test_the_base_install_generates_and_names_the_extra_that_other_commands_need(tiny_server, tmp_path):
    base = environment_without(["llama_cpp", "grpc", "jinja2", "gguf"], tmp_path)
    generate = ["generate", "hi", "--server", tiny_server]
    assert edgespec(*generate, "--max-tokens=2", env=base).status == 0
    assert "'llama' extra" in edgespec(*generate, "--drafter", SMALL, env=base).err
    assert "'server' extra" in edgespec(*SERVE, env=base).err
    assert "'llama' extra" in edgespec("doctor", "--target", SMALL, env=base).err


def test_help_lists_every_policy_and_rule():
    assert ", ".join(BUILT_IN) in POLICY_HELP
    assert ",".join(get_args(Rule)) in edgespec("generate", "--help").out


def test_help_imports_nothing_heavy(tmp_path):
    bare = environment_without(["numpy", "grpclib", "google", "asyncio"], tmp_path)
    assert "generate" in edgespec("--help", env=bare).out


def test_the_demo_streams_a_reply_and_compares_speeds():
    flags = ["--target", tiny_target(), "--drafter=ngram", "--max-tokens=8"]
    done = edgespec("demo", "Say hello.", *flags, env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": ""})
    assert done.status == 0
    speed = r": +[\d.]+ tokens/s"
    assert re.search(
        rf"green.*with the device{speed}.*without the device{speed}.*no drafting{speed}", done.out, re.DOTALL
    )
