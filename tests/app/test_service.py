"""`edgespec serve --http` and `edgespec app` as an operator runs them: users, logs, health and the drain."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import edgespec
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import HELLO, bearer, events, get, request, wait_until
from tests.app.test_app import ESSAY, chat, client_of
from tests.conftest import app_on, serving, tiny_target
from tests.server.fleet import at, pair

GATE = str(Path(__file__).with_name("gate.py"))
HTTP = "--http=127.0.0.1:0"
STREAM = HELLO | {"stream": True, "seed": 1, "max_tokens": 20}


def test_the_daemons_own_http_server_gives_the_text_that_a_drafting_device_gets(daemon, app):
    settings = {"seed": 5, "temperature": 1, "max_tokens": 20}
    with edgespec.connect(daemon.address, drafter="none") as direct:
        reply = direct.generate(ESSAY, **settings)
        list(reply)
    for server in (daemon.http, app):
        with client_of(server) as client:
            assert chat(client, ESSAY, **settings).choices[0].message.content == reply.totals.text


def test_one_configuration_file_serves_named_users_and_logs_no_text(tmp_path):
    pair(tmp_path, "phone")
    token = Credentials(tmp_path).issue("ada")
    config = tmp_path / "edgespec.toml"
    config.write_text("""
        credentials = "."
        public-url = "https://chat.example.org"
        allow-origin = ["app://obsidian.md", "https://example.org"]
        device-replies = 2
    """)
    secret = {"messages": [{"role": "user", "content": "swordfish"}], "max_tokens": 3}
    with serving("--config", config, HTTP, target=tiny_target(), stderr=subprocess.PIPE) as daemon:
        headers = bearer(token) | {"Origin": "https://example.org"}
        assert request(daemon.http, body=secret).status == 401
        assert request(daemon.http, "/swordfish?swordfish", headers=headers).status == 404
        assert request(daemon.http, body=secret | {"seed": "swordfish"}, headers=headers).status == 400
        assert request(daemon.http, body=secret, headers=headers).status == 200
        assert request(daemon.http, body=HELLO | {"n": 16, "max_tokens": 400}, headers=headers).status == 429
        daemon.terminate()
        log = daemon.stderr.read()
    assert "swordfish" not in log
    assert token not in log
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    requests = [(line["user"], line["status"]) for line in lines if line["event"] == "request"]
    assert requests == [("", 401), ("", 404), ("ada", 400), ("ada", 200), ("ada", 429)]
    assert {line["device"] for line in lines if line["event"] == "reply ended"} == {"ada"}


@contextmanager
def gated_service(command, drain):
    """Yields a daemon whose target waits for SIGUSR1 after two steps, and the process and address that serve HTTP."""
    with serving("--policy", GATE, HTTP, "--drain", drain, target=tiny_target()) as daemon:
        if command == "serve":
            yield daemon, daemon, daemon.http
        else:
            with app_on(daemon.address, "--drain", drain, stderr=subprocess.PIPE) as app:
                yield daemon, app, app


@pytest.mark.parametrize("command", ["serve", "app"])
def test_a_drain_finishes_the_open_reply_and_refuses_new_ones(command):
    with gated_service(command, "60s") as (daemon, process, http):
        assert get(http, "/health").status == 200
        stream = request(http, body=STREAM)
        assert daemon.stdout.readline() == "waiting\n"
        process.terminate()
        wait_until(lambda: get(http, "/health").status == 503)
        assert request(http).status == 503
        daemon.send_signal(signal.SIGUSR1)
        *_, last, done = events(stream)
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert process.wait(60) == 0


def test_a_reply_that_outlasts_the_drain_ends_with_an_event():
    with gated_service("app", "0s") as (daemon, app, _):
        stream = request(app, body=STREAM)
        assert daemon.stdout.readline() == "waiting\n"
        app.terminate()
        assert "the server is stopping" in json.loads(events(stream)[-2])["error"]["message"]
        assert app.wait(60) == 0
        assert '"level": "error"' not in app.stderr.read()


def test_a_backend_whose_own_token_is_replaced_is_unhealthy_and_does_not_blame_its_users(tmp_path):
    url = pair(tmp_path, "backend")
    with (
        serving("--credentials", tmp_path, target=tiny_target()) as daemon,
        app_on(at(url, daemon.address), stderr=subprocess.PIPE) as app,
    ):
        assert get(app, "/health").status == 200
        Credentials(tmp_path).issue("backend")
        response = request(app)
        assert response.status == 503
        assert "backend's own token" in json.load(response)["error"]["message"]
        assert "refuses this backend's token" in app.stderr.readline()
        wait_until(lambda: get(app, "/health").status == 503)


def test_a_backend_is_unhealthy_while_no_daemon_answers():
    with serving(target=tiny_target()) as daemon, app_on(daemon.address) as app:
        assert json.load(get(app, "/health")) == {"healthy": True}
        daemon.kill()
        wait_until(lambda: get(app, "/health").status == 503)
        assert json.load(get(app, "/health")) == {"healthy": False}
