"""`edgespec doctor`."""

import os
import re
from typing import NamedTuple

import pytest

from edgespec.models.llamacpp import kernel
from tests.cli.running import edgespec
from tests.conftest import SMALL, tiny_target
from tests.server.fleet import broker, daemon, free_address, target
from tests.tiny import tiny_model


class Check(NamedTuple):
    verdict: str
    text: str


def doctor(*flags):
    """Returns the exit status, and the last check on each topic."""
    done = edgespec("doctor", *flags)
    return done.status, {line[5:17].strip(): Check(line[:5].strip(), line[17:]) for line in done.out.splitlines()}


@pytest.mark.long
def test_it_goes_from_the_back_ends_to_a_verdict_and_the_next_step(tiny_server):
    status, checks = doctor("--server", tiny_server, "--drafter", tiny_target(), "--link=rtt=100ms")
    assert status == 0
    assert checks["vocabulary"].verdict == "ok"
    assert checks["model"].verdict == "ok"
    assert int(checks["round trip"].text.removesuffix(" ms")) >= 100
    assert re.fullmatch(r"(pays|does not pay) here; .* with none: [\d.]+x", checks["drafting"].text)
    assert checks["next"].text


@pytest.mark.long
def test_a_draft_model_with_another_vocabulary_is_mapped_and_tried(tiny_server, tmp_path):
    status, checks = doctor("--server", tiny_server, "--drafter", tiny_model(tmp_path / "other.gguf"))
    assert (status, checks["vocabulary"].verdict) == (0, "ok")
    assert "mapped" in checks["vocabulary"].text
    assert "drafting" in checks


def test_a_missing_server_fails_with_advice(closed_address):
    status, checks = doctor("--server", closed_address)
    assert (status, checks["server"].verdict) == (1, "FAIL")
    assert "edgespec serve" in checks["server"].text


@pytest.mark.long
def test_it_lists_cached_models_by_name_and_checks_the_servers_that_a_broker_announces(closed_address, tmp_path):
    for entry in ("Q4_0.split", "int8.export", "int4.export.partial"):
        (tmp_path / "models/a/b" / entry).mkdir(parents=True)
    broker_address = free_address()
    url = f"mqtt://{broker_address}"
    with broker(broker_address, tmp_path), daemon("--broker", url) as announced:
        environment = os.environ | {"EDGESPEC_CACHE": str(tmp_path)}
        printed = edgespec("doctor", "--broker", url, "--server", closed_address, env=environment).out
    assert re.findall(r"model +(\S+),", printed) == ["a/b:Q4_0", "onnx:a/b:int8"]
    assert re.search(rf"ok +server +{announced.address} runs '{target().name}'", printed)
    assert "drafting" in printed


@pytest.mark.skipif(not kernel.runnable(), reason="the kernel does not run on this CPU")
@pytest.mark.long
def test_it_says_how_much_of_a_target_the_kernel_leaves_to_stock_llama_cpp(tmp_path):
    status, checks = doctor("--target", tiny_model(tmp_path / "mamba.gguf", "mamba", template="Qwen-Qwen3-0.6B"))
    assert status == 0
    assert checks["template"].text == "tools, thinking"
    assert re.search(r"leaves [\d.]+% of the weights to stock", checks["target"].text)
    assert checks["exact"].text.startswith("in distribution")
    assert checks["drafter"].text.startswith("none")
    assert "recurrent state" in checks["images"].text

    _, fully_covered = doctor("--target", SMALL)
    assert "leaves" not in fully_covered["target"].text
    assert fully_covered["drafter"].text.startswith("prompt lookup")
    assert "--mmproj" in fully_covered["images"].text

    _, with_head = doctor("--target", tiny_model(tmp_path / "qwen35.gguf", "qwen35", mtp=True))
    assert "multi-token-prediction head" in with_head["drafter"].text
