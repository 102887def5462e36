"""The Python API, against a real daemon. Where only the protocol matters, the tiny model is target and draft model."""

import asyncio
import socket
from pathlib import Path

import pytest

import edgespec
from tests.conftest import SMALL, serving, tiny_target

ESSAY = "Write a long essay about rivers."
SETTINGS = {"seed": 7, "max_tokens": 40}
# The tiny model's logits are nearly flat. At this temperature its picks are among a draft model's top candidates.
TINY_SETTINGS = SETTINGS | {"temperature": 0.3}
STALL = str(Path(__file__).with_name("policies") / "stall.py")


def text(reply):
    return "".join(chunk.text for chunk in reply)


@pytest.fixture(scope="module")
def expected(daemon):
    with edgespec.connect(daemon.address, drafter="none") as client:
        return text(client.generate(ESSAY, **SETTINGS))


@pytest.fixture(scope="module")
def tiny_expected(tiny_daemon):
    with edgespec.connect(tiny_daemon.address, drafter="none") as client:
        return text(client.generate(ESSAY, **TINY_SETTINGS))


@pytest.mark.parametrize("drafter", ["ngram", f"{SMALL}+ngram"])
def test_replies_over_a_link_have_the_same_text_and_end_without_a_resume(server, expected, drafter, caplog):
    with edgespec.connect(server, drafter=drafter, link="wifi") as client:
        for _ in range(3):
            reply = client.generate(ESSAY, **SETTINGS)
            assert text(reply) == reply.totals.text == expected
    assert (len(reply.totals.tokens), reply.totals.finish_reason) == (40, "length")
    assert min(reply.totals.uplink_bytes, reply.totals.downlink_bytes) > len(ESSAY)
    assert not caplog.records


def test_lockstep_accepts_the_drafts_of_the_target_itself(server, expected):
    with edgespec.connect(server, drafter=SMALL) as client:
        chunks = list(client.generate(ESSAY, mode="lockstep", rule="coupled", **SETTINGS))
    assert text(chunks) == expected
    assert sum(chunk.accepted for chunk in chunks) > 20
    assert all(chunk.text.startswith(chunk.accepted_text) for chunk in chunks)


def test_async_replies_overlap_on_one_client(tiny_server, tiny_expected):
    async def main():
        async with edgespec.connect_async(tiny_server, drafter=tiny_target()) as client:

            async def ask():
                return text([chunk async for chunk in client.generate(ESSAY, **TINY_SETTINGS)])

            return await asyncio.gather(ask(), ask(), ask())

    assert asyncio.run(main()) == [tiny_expected] * 3


def test_a_lockstep_reply_does_not_wait_for_one_that_started_with_it(tiny_server):
    async def main():
        async with edgespec.connect_async(tiny_server, drafter=tiny_target()) as client:

            async def ask(max_tokens):
                reply = client.generate(ESSAY, mode="lockstep", seed=1, max_tokens=max_tokens)
                finished.append(sum([len(chunk.tokens) async for chunk in reply]))

            await asyncio.gather(ask(120), ask(4))

    finished = []
    asyncio.run(main())
    assert finished[0] == 4


def test_the_reply_after_an_abandoned_one_gets_the_draft_model(tiny_server):
    async def main():
        async with edgespec.connect_async(tiny_server, drafter=tiny_target()) as client:
            async for _ in client.generate(ESSAY):
                break
            return sum([chunk.accepted async for chunk in client.generate(ESSAY, mode="lockstep", **TINY_SETTINGS)])

    assert asyncio.run(main()) > 15


def test_a_chat_is_rendered_whole(server):
    chat = [
        {"role": "user", "content": "My dog is called Biscuit."},
        {"role": "assistant", "content": "What a nice name!"},
        {"role": "user", "content": "What is my dog called?"},
    ]
    with edgespec.connect(server) as client:
        assert "Biscuit" in text(client.generate(chat, temperature=0, max_tokens=30))


def test_leaving_a_reply_early_leaves_the_client_usable(tiny_server, tiny_expected):
    with edgespec.connect(tiny_server, drafter=tiny_target()) as client:
        for _ in client.generate(ESSAY):
            break
        assert text(client.generate(ESSAY, **TINY_SETTINGS)) == tiny_expected


def test_leaving_a_reply_early_cancels_it_on_the_daemon():
    with serving("--policy", STALL, target=tiny_target()) as daemon, edgespec.connect(daemon.address) as client:
        for _ in client.generate(ESSAY):
            assert daemon.stdout.readline() == "stalled\n"
            break
        assert daemon.stdout.readline() == "cancelled\n"


def test_a_reply_survives_its_daemon_being_killed_and_started_again(tiny_expected, caplog):
    settings = TINY_SETTINGS | {"max_tokens": 150}
    with (
        serving("--policy", STALL, target=tiny_target()) as first,
        edgespec.connect(first.address, link="rtt=4ms") as client,
    ):
        chunks = iter(client.generate(ESSAY, **settings))
        start = next(chunks).text
        first.kill()
        first.wait()
        with serving(listen=first.address, target=tiny_target()):
            whole = start + text(chunks)
            assert whole == text(client.generate(ESSAY, **settings))
    assert whole.startswith(tiny_expected)
    assert "lost the server" in caplog.text


def test_a_draft_model_with_two_tokens_swapped_is_mapped(tiny_server, tiny_expected, tmp_path):
    # A GGUF string is its length in 8 bytes, and then its text. Tokens 81 and 82 are "a" and "b".
    a = (1).to_bytes(8, "little") + b"a"
    b = (1).to_bytes(8, "little") + b"b"
    swapped = tmp_path / "swapped.gguf"
    swapped.write_bytes(Path(tiny_target()).read_bytes().replace(a + b, b + a, 1))
    with edgespec.connect(tiny_server, drafter=str(swapped)) as client:
        assert client._client._engine.supervisor.is_mapped
        assert text(client.generate(ESSAY, **TINY_SETTINGS)) == tiny_expected


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("word " * 600, {}, "context holds 512"),
        ("hi", {"temprature": 1}, "no setting temprature"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"stop": [""]}, "stop string"),
        ("Hi", {"stop": "\ud800"}, "not valid text"),
        ([{"content": "hi"}], {}, "role and content"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_mistake_is_a_usage_error_and_the_client_goes_on(tiny_server, prompt, settings, words):
    with edgespec.connect(tiny_server) as client:
        with pytest.raises(edgespec.UsageError, match=words):
            text(client.generate(prompt, **settings))
        assert text(client.generate("hi", max_tokens=2, temperature=0))


def test_a_prompt_over_the_context_raises_an_error_with_a_code(tiny_server):
    with edgespec.connect(tiny_server) as client, pytest.raises(edgespec.UsageError) as caught:
        list(client.generate("word " * 600))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("link", [None, "wifi"])
def test_no_server_is_an_error_that_names_the_address(link):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(edgespec.EdgespecError, match=address), edgespec.connect(address, link=link):
            pass


def test_a_prompt_that_no_tokens_could_fit_is_refused_before_it_is_tokenized(tiny_server):
    with (
        edgespec.connect(tiny_server) as client,
        pytest.raises(edgespec.UsageError, match=r"900000 characters.* 512 tokens"),
    ):
        list(client.generate("\n" * 900_000))
