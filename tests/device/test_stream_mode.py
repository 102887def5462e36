"""A device's hints are accepted in stream mode, live: a real daemon, gRPC, and the 135M model on both sides.

policies/wait_for_hints.py holds the daemon's steps, so that the outcome does not depend on the CPU's speed or load.
The server's own lookup is off, so every accepted token came from the device.
"""

from pathlib import Path

import pytest

import edgespec
from edgespec.device.memory.text_store import Entry, TextStore
from tests.conftest import SMALL, serving

# The model is sure of each token that follows, on any CPU. So the draft tree grows deep, as the held steps need.
PROMPT = "Counting: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13,"
SETTINGS = {"raw": True, "temperature": 0.3, "seed": 1, "max_tokens": 20, "server_lookup": False, "logprobs": 0}


@pytest.fixture(scope="module")
def waiting_server():
    with serving("--policy", str(Path(__file__).with_name("policies") / "wait_for_hints.py")) as daemon:
        yield daemon.address


@pytest.fixture(scope="module")
def undrafted(daemon):
    with edgespec.connect(daemon.address, drafter="none") as client:
        reply = client.generate(PROMPT, **SETTINGS)
        list(reply)
    assert (len(reply.totals.tokens), reply.totals.accepted) == (20, 0)
    return reply.totals


def check_hints_are_accepted(client, undrafted):
    reply = client.generate(PROMPT, mode="stream", **SETTINGS)
    chunks = list(reply)
    assert reply.totals.tokens == undrafted.tokens
    # Twelve tokens are held. At worst, steps that accept no hint alternate with steps that accept three.
    assert reply.totals.accepted >= 6
    assert reply.totals.steps == 20 - reply.totals.accepted
    for chunk in chunks:
        accepted_pieces = [logprobs.chosen.piece for logprobs in chunk.logprobs[: chunk.accepted]]
        assert chunk.accepted_text == b"".join(accepted_pieces).decode()
    return reply.totals


def test_a_real_draft_models_hints_are_accepted_and_change_no_token(waiting_server, undrafted):
    with edgespec.connect(waiting_server, drafter=SMALL) as client:
        assert check_hints_are_accepted(client, undrafted).drafter_busy_s > 0


def test_hints_from_a_memory_are_accepted_and_change_no_token(waiting_server, undrafted, tmp_path):
    memory = TextStore(tmp_path / "memory.db")
    memory.add_documents([Entry("counting", PROMPT + undrafted.text)])
    with edgespec.connect(waiting_server, drafter="ngram", memory=memory.path) as client:
        check_hints_are_accepted(client, undrafted)
