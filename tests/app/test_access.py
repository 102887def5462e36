"""Who may use the HTTP server: tokens, origins, host names, and a proxy in front."""

import json
from base64 import b64encode
from dataclasses import asdict

import pytest

from edgespec.app.settings import make_settings
from edgespec.core.errors import UsageError
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import bearer, get, request
from tests.app.scripted_engine import ScriptedEngine, serving_http

OBSIDIAN = {"Origin": "app://obsidian.md"}
DOCKER = {"Host": "host.docker.internal:7451"}
PROXIED = {"Host": "chat.example.org", "Origin": "https://chat.example.org"}


def settings_for(host="127.0.0.1", folder=None, insecure=False, public_url=None, origins=(), hosts=()):
    return make_settings(
        (host, 0), folder=folder, insecure=insecure, public_url=public_url, origins=origins, hosts=hosts
    )


def serving_with(**flags):
    settings = asdict(settings_for(**flags))
    del settings["host"], settings["port"]
    return serving_http(ScriptedEngine([([], "Paris")]), **settings)


@pytest.mark.parametrize(
    ("headers", "flag", "flags"),
    [
        (OBSIDIAN, "--allow-origin", {"origins": ["app://obsidian.md"]}),
        (OBSIDIAN, "--allow-origin", {"origins": ["*"]}),
        ({"Origin": "https://example.org"}, "--allow-origin", {"origins": ["HTTPS://Example.org:443/"]}),
        (DOCKER, "--allow-host", {"hosts": ["Host.Docker.Internal"]}),
        (DOCKER, "--allow-host", {"hosts": ["*"]}),
        (PROXIED, "--public-url", {"public_url": "https://chat.example.org/llm/", "insecure": True}),
    ],
)
def test_a_refusal_names_the_flag_that_allows_the_request(headers, flag, flags):
    with serving_with() as strict, serving_with(**flags) as lenient:
        refusal = request(strict, headers=headers)
        assert refusal.status == 403
        assert flag in json.load(refusal)["error"]["message"]
        assert request(lenient, headers=headers).status == 200


def test_a_flag_allows_only_what_it_names():
    with serving_with(origins=["https://example.org"], hosts=["box"]) as app:
        for headers in ({"Origin": "http://example.org"}, {"Origin": "https://example.org.evil.example"}, DOCKER):
            assert request(app, headers=headers).status == 403


def test_an_allowed_origin_gets_its_preflight_and_can_read_errors():
    preflight = OBSIDIAN | {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-lang",
        "Access-Control-Request-Private-Network": "true",
    }
    with serving_with(origins=["app://obsidian.md"]) as app:
        response = request(app, headers=preflight, method="OPTIONS")
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, "app://obsidian.md")
        assert response.headers["access-control-allow-headers"] == "authorization,x-stainless-lang"
        error = request(app, body={}, headers=OBSIDIAN)
        assert (error.status, error.headers["access-control-allow-origin"]) == (400, "app://obsidian.md")


def test_a_token_is_taken_in_each_header_that_clients_use(tmp_path):
    credentials = Credentials(tmp_path)
    token = credentials.issue("ada")
    basic = {"Authorization": "Basic " + b64encode(f"anyone:{token}".encode()).decode()}
    with serving_http(ScriptedEngine([([], "Paris")]), credentials=credentials, public_url=PROXIED["Origin"]) as app:
        for headers in (bearer(token), {"X-Api-Key": token}, basic):
            assert request(app, headers=PROXIED | headers).status == 200
        for headers in ({}, bearer("wrong"), {"X-Api-Key": "wrong"}, {"Authorization": "Basic é"}):
            assert request(app, headers=PROXIED | headers).status == 401
        assert get(app, "/v1/models").status == 401
        assert [get(app, path).status for path in ("/", "/health")] == [200, 200]


def test_a_request_that_offers_to_upgrade_to_http2_keeps_its_body():
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
    with serving_with() as app:
        assert json.load(request(app, headers=upgrade))["choices"][0]["message"]["content"] == "Paris"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"origins": ["example.org"]}, "--allow-origin"),
        ({"origins": ["https://example.org/page"]}, "no path"),
        ({"hosts": ["http://box"]}, "--allow-host"),
        ({"public_url": "chat.example.org"}, "--public-url"),
        ({"public_url": "https://ada:secret@chat.example.org"}, "--public-url"),
    ],
)
def test_a_malformed_flag_is_refused_by_name(flags, words):
    with pytest.raises(UsageError, match=words):
        settings_for(**flags)


def test_only_ollamas_routes_ask_for_a_password(tmp_path):
    with serving_http(ScriptedEngine([]), credentials=Credentials(tmp_path), public_url="https://example.org") as app:
        assert get(app, "/api/tags").headers["www-authenticate"] == 'Basic realm="edgespec"'
        assert get(app, "/v1/models").headers["www-authenticate"] == 'Bearer realm="edgespec"'
