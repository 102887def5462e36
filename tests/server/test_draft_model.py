"""The daemon's own draft model, as an operator starts it and as a client sees it."""

import asyncio
import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import edgespec
from edgespec.cli import make_parser
from edgespec.core.errors import UsageError
from edgespec.draft_models.llamacpp import open_draft_model
from edgespec.hub import DEFAULT_TARGET
from edgespec.server import cache_size
from edgespec.server.draft_model import try_draft_model
from tests.cli.running import edgespec as run_command
from tests.conftest import DIRECT, SMALL, serving, tiny_target
from tests.fakes import Hashing, plain, request, server_guesser
from tests.server import fleet
from tests.server.test_calls import ANN, QueueTransport, running_calls

QUESTION = "Why is the sea salty?"


def scrape(address):
    """Returns each of edgespec's own counters, by its name and its `source` label."""
    with DIRECT.open(f"http://{address}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
        return {(each.name, each.labels.get("source")): each.value for family in families for each in family.samples}


def generate(address, *flags):
    settings = ["--drafter=none", "--seed=3", "--max-tokens=48", "--json", *flags]
    return json.loads(run_command("generate", QUESTION, f"--server={address}", *settings).out)


def started_and_served(*flags):
    """Starts a daemon with a tiny target. Returns what it told the operator, once it has given a whole reply."""
    with serving(*flags, target=tiny_target(), stderr=subprocess.PIPE) as process:
        with edgespec.connect(process.address, drafter="none") as client:
            assert sum(len(chunk.tokens) for chunk in client.generate(QUESTION, max_tokens=4, seed=0)) == 4
            recommended = client._client._engine.target.drafter
        process.kill()
        return process.stderr.read(), recommended


@pytest.mark.long
def test_a_draft_model_from_a_file_runs_and_its_wrong_guesses_change_nothing():
    metrics = fleet.free_address()
    with serving("--drafter", tiny_target(), "--metrics", metrics) as process:
        drafted = generate(process.address)
        passes = scrape(metrics)["edgespec_draft_passes_total", None]
        undrafted = generate(process.address, "--no-server-lookup")
        counters = scrape(metrics)
    assert passes == counters["edgespec_draft_passes_total", None] > 0
    assert drafted["tokens"] == undrafted["tokens"]
    assert set(undrafted["sources"]) == {None}
    assert len(drafted["sources"]) - drafted["sources"].count(None) == drafted["accepted"]
    for source in ("device", "server_lookup", "server_model"):
        assert counters["edgespec_accepted_tokens_total", source] == drafted["sources"].count(source)


@pytest.mark.long
def test_the_default_target_is_drafted_for_with_no_flag():
    with serving(target=DEFAULT_TARGET, stderr=subprocess.PIPE) as process:
        drafted = generate(process.address)
        assert drafted["tokens"] == generate(process.address, "--no-server-lookup")["tokens"]
        process.kill()
        assert "the server drafts with HuggingFaceTB/SmolLM2-135M-Instruct" in process.stderr.read()
    assert "server_model" in drafted["sources"]


@pytest.mark.long
def test_a_draft_model_of_another_family_is_mapped_and_its_guesses_are_accepted():
    with serving("--drafter=distilbert/distilgpt2", target=DEFAULT_TARGET, stderr=subprocess.PIPE) as process:
        drafted = generate(process.address)
        assert drafted["tokens"] == generate(process.address, "--no-server-lookup")["tokens"]
        process.kill()
        assert "drafts with distilbert/distilgpt2 (mapped from another vocabulary)" in process.stderr.read()
    assert "server_model" in drafted["sources"]


def test_a_draft_model_that_cannot_be_used_is_named_and_the_daemon_serves_without_it(tmp_path):
    printed, recommended = started_and_served("--drafter", str(tmp_path / "missing.gguf"))
    assert "the server drafts by prompt lookup alone, since it cannot use" in printed
    assert "is not a file" in printed
    assert not recommended


def test_with_server_drafting_off_the_draft_model_is_only_recommended():
    printed, recommended = started_and_served("--drafter", SMALL, "--server-drafting=off")
    assert "the server drafts by prompt lookup alone\n" in printed
    assert recommended == SMALL


@pytest.mark.parametrize(
    ("text", "for_server", "for_devices"),
    [
        ("owner/repo", "owner/repo", "owner/repo"),
        ("models/small.gguf", "models/small.gguf", None),
        ("/a:b/c/missing.gguf", "/a:b/c/missing.gguf", None),
        ("onnx:owner/repo", None, "onnx:owner/repo"),
        ("ngram", "", ""),
    ],
)
def test_devices_are_never_told_a_file_and_the_server_runs_only_gguf(text, for_server, for_devices):
    assert make_parser().parse_args(["serve", "--drafter", text]).drafter == (for_server, for_devices)


def test_a_draft_model_that_does_not_fit_in_free_memory_is_not_loaded(monkeypatch):
    monkeypatch.setattr(cache_size, "free_bytes", lambda: 200_000_000)
    target = SimpleNamespace(llama=SimpleNamespace(max_rollback_tokens=None), is_on_gpu=False)
    model, line = try_draft_model(SMALL, target, settings=None)
    assert model is None
    assert "200 MB are free; pick a smaller one, lower --cache-tokens" in line


def test_opening_a_draft_model_leaves_no_setting_for_the_target_to_find(monkeypatch):
    monkeypatch.delenv("LLAMA_ATTN_ROT_DISABLE", raising=False)
    open_draft_model(fleet.target(), cache_tokens=64, sequences=1, threads=1).close()
    assert "LLAMA_ATTN_ROT_DISABLE" not in os.environ


def test_a_draft_model_that_fails_during_a_reply_is_given_up_and_the_reply_is_whole(caplog):
    broken = server_guesser()
    calls_made = []

    def fail(*_):
        calls_made.append(1)
        raise UsageError("the forward pass failed")

    broken.decode = fail
    asked = request(no_lookup=False)

    async def run():
        transport = QueueTransport(asked)
        async with running_calls(draft_model=broken) as (calls, _):
            assert await calls.carry(ANN, transport) is None
        return await transport.all_tokens()

    assert asyncio.run(run()) == plain(Hashing(), asked)
    assert len(calls_made) == 1
    assert "the draft model failed" in caplog.text


def test_a_local_file_is_not_taken_for_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/draft").touch()
    assert make_parser().parse_args(["serve", "--drafter", "models/draft"]).drafter == ("models/draft", None)
