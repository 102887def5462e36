"""Prefill-only requests through the Python API and over HTTP, against a real daemon."""

import json

import pytest

import edgespec
from tests.app.raw_http import request

TEXT = "The quick brown fox jumps over the lazy dog. " * 20


def test_the_python_api_prefills_and_the_reply_is_the_same(tiny_server):
    def reply(client):
        generated = client.generate(TEXT, seed=1, max_tokens=8)
        list(generated)
        return generated.totals

    with (
        edgespec.connect(tiny_server, drafter="ngram") as typist,
        edgespec.connect(tiny_server, drafter="none") as other,
    ):
        prefilled = typist.prefill(TEXT)
        assert (prefilled.finish_reason, prefilled.tokens) == ("length", [])
        warm, cold = reply(typist), reply(other)
    assert (warm.cached_tokens, cold.cached_tokens) == (prefilled.prompt_tokens - 1, 0)
    assert warm.tokens == cold.tokens


@pytest.mark.parametrize("where", ["daemon", "app"])
def test_http_prefills(tiny_daemon, tiny_app, where):
    server = tiny_daemon.http if where == "daemon" else tiny_app
    chat = {"messages": [{"role": "user", "content": where + TEXT}], "max_tokens": 2}
    prefilled = json.load(request(server, body=chat | {"prefill_only": True}))
    assert prefilled["usage"]["completion_tokens"] == 0
    assert prefilled["choices"][0]["message"]["content"] == ""
    usage = json.load(request(server, body=chat))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == prefilled["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "a", "n": 2}, "leave out n"),
        ("/v1/responses", {"input": "a"}, "/v1/chat/completions"),
        ("/v1/completions", {"prompt": "word " * 600}, "context holds 512"),
    ],
)
def test_one_that_cannot_be_served_is_refused_by_name(tiny_daemon, path, body, words):
    response = request(tiny_daemon.http, path, body | {"prefill_only": True})
    assert response.status == 400
    assert words in response.read().decode()
