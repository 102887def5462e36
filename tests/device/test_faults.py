"""Drafters that crash or hang, servers that are not there, and a phone that sleeps."""

import itertools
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
from tests.conftest import EDGESPEC, SMALL, app_on, drafters_own, llama_serving, serving, tiny_target

ESSAY = "Write a long essay about rivers."
FRANCE = "What is the capital of France? <|im_end|>"
LOCKSTEP = {"seed": 7, "temperature": 0.3, "max_tokens": 24, "mode": "lockstep", "rule": "coupled"}


def generate(client, prompt=ESSAY, **settings):
    reply = client.generate(prompt, **settings)
    list(reply)
    return reply.totals


def signal_the_draft_model_at_its_third_pass(monkeypatch, signal_number):
    (process,) = (child for child in psutil.Process().children() if "drafter_process" in " ".join(child.cmdline()))
    run = supervisor.DrafterSupervisor.run
    pass_numbers = itertools.count(1)

    def signal_and_run(self, batch):
        if next(pass_numbers) == 3:
            process.send_signal(signal_number)
        return run(self, batch)

    monkeypatch.setattr(supervisor.DrafterSupervisor, "run", signal_and_run)


@pytest.fixture
def nowhere():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(
    ("signal_number", "words"), [(signal.SIGSEGV, "crashed with status -11"), (signal.SIGSTOP, "it hangs")]
)
def test_a_draft_model_that_fails_is_warned_of_once_costs_no_reply_and_restarts(
    tiny_server, signal_number, words, caplog, monkeypatch
):
    monkeypatch.setattr(drafter_process, "HUNG_S", 2)
    with edgespec.connect(tiny_server, drafter=tiny_target()) as client:
        expected = generate(client, **LOCKSTEP)
        signal_the_draft_model_at_its_third_pass(monkeypatch, signal_number)
        assert generate(client, **LOCKSTEP).text == expected.text
        without = generate(client, **LOCKSTEP)
        assert (without.text, without.accepted) == (expected.text, 0)
        monkeypatch.setattr(supervisor, "RESTART_S", 0)
        while not generate(client, **LOCKSTEP).accepted:
            pass
    (record,) = caplog.records
    assert tiny_target() in record.message
    assert words in record.message


def test_a_llama_server_that_is_not_there_or_not_one_is_warned_of_and_the_reply_comes(
    tiny_server, tiny_app, nowhere, caplog
):
    for url, words in [(f"http://{nowhere}", "refused"), (tiny_app.address, "HTTP 404")]:
        with edgespec.connect(tiny_server, drafter=url) as client:
            assert len(generate(client, **LOCKSTEP).tokens) == 24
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


@pytest.mark.long
def test_a_client_that_began_offline_drafts_for_the_server_that_comes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with edgespec.connect(address, drafter=SMALL, offline=True) as client:
        alone = generate(client, temperature=0, max_tokens=12)
        with serving("--policy=fixed", listen=address):
            served = generate(client, temperature=0, max_tokens=12, mode="lockstep")
    assert (alone.alone, served.alone, served.accepted > 0) == (True, False, True)
    assert (alone.tokens, alone.prompt_tokens) == (drafters_own(ESSAY, 12), served.prompt_tokens)


def test_a_llama_server_can_answer_offline(nowhere):
    with (
        llama_serving(pull(SMALL, "")) as peer,
        edgespec.connect(nowhere, drafter=peer.address, offline=True) as client,
    ):
        totals = generate(client, FRANCE, temperature=0, max_tokens=60)
    assert ("Paris" in totals.text, totals.alone, totals.finish_reason) == (True, True, "stop")


def test_offline_needs_a_draft_model(tiny_server):
    with pytest.raises(edgespec.UsageError, match="needs a drafter with"), edgespec.connect(tiny_server, offline=True):
        pass


@pytest.mark.long
def test_a_phone_that_sleeps_past_the_servers_timeout_resumes_inside_a_stop_string(tiny_server, tmp_path):
    with edgespec.connect(tiny_server) as client:
        unstopped = generate(client, seed=7, max_tokens=60).text
    # So long a stop string is partly matched, and its text held back, for most of the reply.
    stop = unstopped[20:270]
    # Partway through the reply, this policy prints a line and blocks the daemon until the phone is asleep.
    asleep = tmp_path / "asleep"
    policy = tmp_path / "policy.py"
    policy.write_text(f"""
import os, time
from edgespec.schedulers import Plan
from edgespec.verifier import lockstep
assert lockstep.DRAFT_TIMEOUT_S
lockstep.DRAFT_TIMEOUT_S = 1
class WaitingForSleep:
    def plan(self, state, observations):
        if any(device.tokens > 12 for device in observations.devices.values()):
            print("partway", flush=True)
            while not os.path.exists({str(asleep)!r}):
                time.sleep(0.01)
        return None, dict.fromkeys(observations.devices, Plan(0))
""")
    flags = ["--mode=lockstep", "--rule=coupled", "--seed=7", "--link=rtt=30ms", "--retry=2s", "--json"]
    with serving("--policy", str(policy), target=tiny_target()) as daemon:
        command = [*EDGESPEC, "generate", ESSAY, "--server", daemon.address, f"--stop={stop}", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as phone:
            assert daemon.stdout.readline() == "partway\n"
            phone.send_signal(signal.SIGSTOP)
            asleep.touch()
            time.sleep(3)
            phone.send_signal(signal.SIGCONT)
            output, warnings = phone.communicate()
    assert "lost the server" in warnings
    totals = json.loads(output)
    assert (totals["text"], totals["finish_reason"]) == (unstopped[:20], "stop")
