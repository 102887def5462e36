"""Paths as users mistype them in a client's base URL."""

import json

import pytest

from tests.app.raw_http import HELLO, get, request
from tests.app.scripted_engine import ScriptedEngine, serving_http


@pytest.fixture(scope="module")
def app():
    with serving_http(ScriptedEngine([([], "Paris")])) as app:
        yield app


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("/v1/chat/completions/", "choices"),
        ("/api/chat/", "message"),
        ("/v1/messages/", "content"),
        ("/messages", "content"),
        ("/messages/count_tokens", "input_tokens"),
    ],
)
def test_a_route_answers_with_a_trailing_slash_or_without_v1(app, path, key):
    assert key in json.load(request(app, path, HELLO | {"stream": False}))


def test_the_list_of_models_with_a_trailing_slash_is_still_the_list(app):
    assert json.load(get(app, "/v1/models/"))["object"] == "list"


def test_an_error_without_v1_has_anthropics_shape(app):
    assert json.load(request(app, "/messages", {}))["type"] == "error"


@pytest.mark.parametrize("path", ["/v1/v1/messages", "/v1/api/chat", "/api/api/chat"])
def test_an_unknown_route_names_that_of_each_api(app, path):
    response = request(app, path)
    text = response.read().decode()
    assert response.status == 404
    assert all(route in text for route in ("/v1/chat/completions", "/v1/messages", "/api/chat"))
