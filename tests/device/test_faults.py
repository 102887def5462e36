"""Drafters that crash or hang, servers that are not there, and a phone that sleeps."""

import json
import signal
import socket
import subprocess
import time

import openai
import psutil
import pytest

import edgespec
from edgespec.device import drafter_process, supervisor
from edgespec.hub.pull import pull
from tests.app.test_app import client_of
from tests.conftest import EDGESPEC, SMALL, app_on, drafters_own, llama_serving, serving

ESSAY = "Write a long essay about rivers."
FRANCE = "What is the capital of France? <|im_end|>"
LOCKSTEP = {"seed": 7, "max_tokens": 24, "mode": "lockstep", "rule": "coupled"}


def whole(client, prompt=ESSAY, **settings):
    list(reply := client.generate(prompt, **settings))
    return reply.totals


def drafters_process():
    (found,) = (each for each in psutil.Process().children() if "drafter_process" in " ".join(each.cmdline()))
    return found


@pytest.fixture
def nowhere():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(("blow", "words"), [(signal.SIGSEGV, "crashed with status -11"), (signal.SIGSTOP, "it hangs")])
def test_a_drafter_that_fails_is_named_once_costs_no_reply_and_comes_back(server, blow, words, caplog, monkeypatch):
    monkeypatch.setattr(drafter_process, "HUNG_S", 2)
    with edgespec.connect(server, drafter=SMALL) as client:
        expected = whole(client, **LOCKSTEP)
        chunks = iter(client.generate(ESSAY, **LOCKSTEP))
        start = next(chunks).text
        drafters_process().send_signal(blow)
        assert start + "".join(chunk.text for chunk in chunks) == expected.text
        without = whole(client, **LOCKSTEP)
        assert (without.text, without.accepted) == (expected.text, 0)
        monkeypatch.setattr(supervisor, "RESTART_S", 0)
        while not whole(client, **LOCKSTEP).accepted:
            pass
    (record,) = caplog.records
    assert SMALL in record.message
    assert words in record.message


def test_a_llama_server_that_is_not_there_or_not_one_is_named_and_the_reply_comes(server, app, nowhere, caplog):
    for url, words in [(f"http://{nowhere}", "refused"), (app.address, "HTTP 404")]:
        with edgespec.connect(server, drafter=url) as client:
            assert len(whole(client, **LOCKSTEP).tokens) == 24
        assert url in caplog.messages[-1]
        assert words in caplog.messages[-1]
    assert len(caplog.records) == 2


def test_with_no_server_the_drafter_answers_if_allowed_and_is_marked_until_one_comes(nowhere):
    ask = {"model": "any", "messages": [{"role": "user", "content": FRANCE}], "temperature": 0, "max_tokens": 12}
    drafter = SMALL.replace("Q8", "Q4")
    with app_on(nowhere, "--offline", "--drafter", drafter, "--retry=1s") as app, client_of(app) as client:
        answer = client.chat.completions.create(**ask)
        assert (answer.model, answer.edgespec) == (drafter, {"alone": True})
        assert "Paris" in answer.choices[0].message.content
        assert all(chunk.edgespec["alone"] for chunk in client.chat.completions.create(**ask, stream=True))
        with pytest.raises(openai.InternalServerError, match="has not answered"):
            client.chat.completions.create(**ask, response_format={"type": "json_object"})


def test_a_client_that_began_offline_drafts_for_the_server_that_comes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with edgespec.connect(address, drafter=SMALL, offline=True) as client:
        alone = whole(client, temperature=0, max_tokens=12)
        with serving("--policy=fixed", listen=address):
            served = whole(client, temperature=0, max_tokens=12, mode="lockstep")
    assert (alone.alone, served.alone, served.accepted > 0) == (True, False, True)
    assert (alone.tokens, alone.prompt_tokens) == (drafters_own(ESSAY, 12), served.prompt_tokens)


def test_a_llama_server_can_answer_offline(nowhere):
    with (
        llama_serving(pull(SMALL, "")) as peer,
        edgespec.connect(nowhere, drafter=peer.address, offline=True) as client,
    ):
        totals = whole(client, FRANCE, temperature=0, max_tokens=60)
    assert ("Paris" in totals.text, totals.alone, totals.finish_reason) == (True, True, "stop")


def test_offline_needs_a_model(server):
    with pytest.raises(edgespec.UsageError, match="needs a drafter with"), edgespec.connect(server, offline=True):
        pass


def test_a_phone_that_sleeps_past_the_servers_timeout_resumes_inside_a_stop_string(server, tmp_path):
    with edgespec.connect(server) as client:
        free = whole(client, seed=7, max_tokens=60).text
    # So long a stop string is half matched, and held back, for most of the reply.
    stop, notes = free[20:200], tmp_path / "notes"
    (tmp_path / "p.py").write_text(f"""
from edgespec.schedulers import Plan
from edgespec.server import verifier
verifier.DRAFT_TIMEOUT_S = 1
class Noting:
    def plan(self, state, seen):
        if any(each.tokens > 12 for each in seen.devices.values()):
            open({str(notes)!r}, "w").close()
        return None, dict.fromkeys(seen.devices, Plan(0))
""")
    flags = "--mode=lockstep", "--rule=coupled", "--seed=7", "--link=rtt=30ms", "--retry=2s", "--json", "--stop", stop
    with serving("--policy", str(tmp_path / "p.py")) as daemon:
        command = [*EDGESPEC, "generate", ESSAY, "--server", daemon.address, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as phone:
            while not notes.exists():
                time.sleep(0.01)
            phone.send_signal(signal.SIGSTOP)
            time.sleep(3)
            phone.send_signal(signal.SIGCONT)
            printed, warned = phone.communicate()
    assert "lost the server" in warned
    assert [json.loads(printed)[name] for name in ("text", "finish_reason")] == [free[:20], "stop"]
