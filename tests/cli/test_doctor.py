import re
import subprocess

import pytest

from edgespec.models.llamacpp import kernel
from tests.conftest import EDGESPEC, SMALL
from tests.server.fleet import broker, daemon, free_address, target
from tests.tiny import tiny_model


def doctor(*flags):
    result = subprocess.run([*EDGESPEC, "doctor", *flags], capture_output=True, text=True)
    return result.returncode, {line[5:17].strip(): (line[:5].strip(), line[17:]) for line in result.stdout.splitlines()}


def test_it_goes_from_the_back_ends_to_a_verdict_and_the_next_step(server):
    status, lines = doctor("--server", server, "--drafter", SMALL, "--link=rtt=100ms")
    assert (status, lines["vocabulary"][0], lines["model"][0]) == (0, "ok", "ok")
    assert int(lines["round trip"][1].split()[0]) >= 100
    assert re.fullmatch(r"(pays|does not pay) here; .* with none: [\d.]+x", lines["drafting"][1])
    assert lines["next"][1]


def test_a_missing_server_and_a_foreign_vocabulary_fail_with_advice(server, tmp_path):
    status, lines = doctor("--server", server, "--drafter", str(tiny_model(tmp_path / "other.gguf")))
    assert (status, lines["warning"][0], "drafting" in lines) == (1, "FAIL", False)
    assert "disagree on token" in lines["warning"][1]
    status, lines = doctor("--server", server.replace("127.0.0.1", "127.0.0.2"))
    assert (status, lines["server"][0]) == (1, "FAIL")
    assert "edgespec serve" in lines["server"][1]


def test_it_lists_cached_models_by_their_names_and_checks_the_servers_that_a_broker_knows(tmp_path, monkeypatch):
    url = f"mqtt://{(address := free_address())}"
    with broker(address, tmp_path), daemon("--broker", url) as announced:
        monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
        for entry in ("Q4_0.split", "int8.export", "int4.export.partial"):
            (tmp_path / "models/a/b" / entry).mkdir(parents=True)
        command = [*EDGESPEC, "doctor", "--broker", url, "--server", free_address()]
        printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert re.findall(r"model +(\S+),", printed) == ["a/b:Q4_0", "onnx:a/b:int8"]
    assert re.search(rf"ok +server +{announced.address} runs '{target().name}'", printed)
    assert "drafting" in printed


@pytest.mark.skipif(not kernel.runnable(), reason="the kernel does not run on this CPU")
def test_it_says_how_much_of_a_target_the_kernel_leaves_to_stock(tmp_path):
    path = tiny_model(tmp_path / "mamba.gguf", "mamba", template="Qwen-Qwen3-0.6B")
    status, lines = doctor("--target", str(path))
    assert (status, lines["template"][1]) == (0, "tools, thinking")
    assert re.search(r"leaves [\d.]+% of the weights to stock", lines["target"][1])
    assert lines["exact"][1].startswith("in distribution")
    assert "leaves" not in doctor("--target", SMALL)[1]["target"][1]
