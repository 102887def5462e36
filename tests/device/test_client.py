"""The Python API, against a real daemon."""

import asyncio
import shutil
import socket

import gguf
import pytest

import edgespec
from edgespec.hub.pull import pull
from tests.conftest import SMALL, serving

ESSAY = "Write a long essay about rivers."
SETTINGS = {"seed": 7, "max_tokens": 40}


def text(reply):
    return "".join(chunk.text for chunk in reply)


@pytest.fixture(scope="module")
def expected(daemon):
    with edgespec.connect(daemon.address, drafter="none") as client:
        return text(client.generate(ESSAY, **SETTINGS))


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


def test_async_replies_overlap_on_one_client(server, expected):
    async def main():
        async with edgespec.connect_async(server, drafter=SMALL) as client:

            async def ask():
                return text([chunk async for chunk in client.generate(ESSAY, **SETTINGS)])

            return await asyncio.gather(ask(), ask(), ask())

    assert asyncio.run(main()) == [expected] * 3


def test_a_lockstep_reply_does_not_wait_for_one_that_started_with_it(server):
    async def main():
        async with edgespec.connect_async(server, drafter=SMALL) as client:

            async def ask(count):
                reply = client.generate(ESSAY, mode="lockstep", seed=1, max_tokens=count)
                ended.append(sum([len(chunk.tokens) async for chunk in reply]))

            await asyncio.gather(ask(40), ask(4))

    ended = []
    asyncio.run(main())
    assert ended[0] == 4


def test_the_reply_after_one_that_was_left_gets_the_model(server):
    async def main():
        async with edgespec.connect_async(server, drafter=pull(SMALL, "")) as client:
            async for _ in client.generate(ESSAY):
                break
            return sum([chunk.accepted async for chunk in client.generate(ESSAY, mode="lockstep", **SETTINGS)])

    assert asyncio.run(main()) > 15


def test_a_chat_is_rendered_whole(server):
    chat = [
        {"role": "user", "content": "My dog is called Biscuit."},
        {"role": "assistant", "content": "What a nice name!"},
        {"role": "user", "content": "What is my dog called?"},
    ]
    with edgespec.connect(server) as client:
        assert "Biscuit" in text(client.generate(chat, temperature=0, max_tokens=30))


def test_leaving_a_reply_early_leaves_the_client_usable(server, expected):
    with edgespec.connect(server, drafter=SMALL) as client:
        for _ in client.generate(ESSAY):
            break
        assert text(client.generate(ESSAY, **SETTINGS)) == expected


def test_a_reply_survives_its_daemon_being_killed_and_started_again(expected, caplog):
    with serving() as first, edgespec.connect(first.address, link="rtt=4ms") as client:
        reply = client.generate(ESSAY, seed=7, max_tokens=150)
        chunks = iter(reply)
        start = next(chunks).text
        first.kill()
        first.wait()
        with serving(listen=first.address):
            whole = start + text(chunks)
            assert whole == text(client.generate(ESSAY, seed=7, max_tokens=150))
    assert whole.startswith(expected)
    assert "lost the server" in caplog.text


def test_a_drafter_with_two_tokens_swapped_is_named_and_dropped(server, expected, tmp_path, caplog):
    path = shutil.copy(pull(SMALL, ""), tmp_path / "swapped.gguf")
    field = gguf.GGUFReader(path, "r+").fields["tokenizer.ggml.tokens"]
    first, second = (field.parts[field.data[token]] for token in (81, 82))
    first[:], second[:] = second.copy(), first.copy()
    with edgespec.connect(server, drafter=str(path)) as client:
        assert "token 81 ('b' vs 'a')" in caplog.text
        reply = client.generate(ESSAY, **SETTINGS)
        assert text(reply) == expected
    assert reply.totals.drafter_busy_s == 0


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("word " * 600, {}, "context holds 512"),
        ("hi", {"temprature": 1}, "no setting temprature"),
        ("hi", {"max_tokens": 0}, "max_tokens"),
        ("hi", {"stop": [""]}, "stop string"),
        ("\ud800", {}, "not valid text"),
        ([{"content": "hi"}], {}, "role and content"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_mistake_is_a_usage_error_and_the_client_goes_on(server, prompt, settings, words):
    with edgespec.connect(server) as client:
        with pytest.raises(edgespec.UsageError, match=words):
            text(client.generate(prompt, **settings))
        assert text(client.generate("hi", max_tokens=2, temperature=0))


@pytest.mark.parametrize("link", [None, "wifi"])
def test_no_server_is_an_error_that_names_the_address(link):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(edgespec.EdgespecError, match=address), edgespec.connect(address, link=link):
            pass


def test_a_prompt_that_no_tokens_could_fit_is_refused_before_it_is_tokenised(server):
    with (
        edgespec.connect(server) as client,
        pytest.raises(edgespec.UsageError, match=r"900000 characters.* 512 tokens"),
    ):
        list(client.generate("\n" * 900_000))
