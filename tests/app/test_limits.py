"""No HTTP client can keep the places or the memory that the others need."""

import json
import select
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

from edgespec.app import connection, delivery, limits
from edgespec.app.openai import completion_request
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import HELLO, bearer, events, request, start_post, status_on, wait_until
from tests.app.scripted_engine import ScriptedEngine, serving_http

STEPS = [([], "Paris")]
STREAM = HELLO | {"stream": True}
MB = 1 << 20
# With a proxy in front, a server on loopback needs tokens and no certificate.
PROXY = "https://chat.example.org"


def test_streams_whose_clients_stop_reading_lose_their_places(monkeypatch):
    monkeypatch.setattr(connection, "SEND_TIMEOUT_S", 0.2)
    engine = ScriptedEngine([([], "x" * 50_000)] * 20, hangs=True)
    body = json.dumps(STREAM | {"n": 16}).encode()
    with serving_http(engine) as app, ExitStack() as sockets:
        for _ in range(4):
            sockets.enter_context(start_post(app, body))
        wait_until(lambda: len(engine.replies) == 64)
        assert all(reply.cancelled.wait(60) for reply in engine.replies)
        engine.hangs = False
        assert request(app).status == 200


def test_a_users_first_reply_gets_in_however_many_the_others_have(tmp_path):
    credentials = Credentials(tmp_path)
    engine = ScriptedEngine(STEPS, hangs=True)
    with serving_http(engine, credentials=credentials, public_url=PROXY) as app, ExitStack() as streams:

        def status_of_stream(token, n):
            return streams.enter_context(request(app, body=STREAM | {"n": n}, headers=bearer(token))).status

        assert [status_of_stream(credentials.issue(name), 16) for name in "abcd"] == [200] * 4
        latecomer = credentials.issue("eve")
        assert [status_of_stream(latecomer, 1) for _ in range(2)] == [200, 429]


def test_a_body_that_never_finishes_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.1)
    with serving_http(ScriptedEngine(STEPS)) as app, start_post(app, b"{", length=100) as upload:
        assert status_on(upload) == 408


def test_a_connection_whose_headers_never_finish_is_cut(monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_S", 0.1)
    with serving_http(ScriptedEngine(STEPS)) as app:
        parts = urlsplit(app.address)
        with socket.create_connection((parts.hostname, parts.port), timeout=60) as client:
            client.sendall(b"POST / HTTP/1.1\r\n")
            with suppress(ConnectionResetError):
                assert client.recv(1) == b""


def test_unfinished_uploads_are_capped_for_each_user_and_leave_room_for_the_others(tmp_path):
    credentials = Credentials(tmp_path)
    ada, bob = credentials.issue("ada"), credentials.issue("bob")
    large = HELLO | {"ignored": " " * (7 * MB)}
    with serving_http(ScriptedEngine(STEPS), credentials=credentials, public_url=PROXY) as app:
        with ExitStack() as sockets:
            # Two of these fit in one user's 16 MB.
            uploads = [sockets.enter_context(start_post(app, b" " * (7 * MB), 8 * MB, ada)) for _ in range(3)]
            (refused, *_), _, _ = select.select(uploads, [], [], 60)
            assert status_on(refused) == 429
            assert request(app, headers=bearer(ada)).status == 200
            assert request(app, body=large, headers=bearer(bob)).status == 200
        wait_until(lambda: request(app, body=large, headers=bearer(ada)).status == 200)


def test_a_request_that_is_slow_to_check_delays_no_other_user(tmp_path, monkeypatch):
    checking = threading.Event()
    release = threading.Event()
    make_request = completion_request.make_request

    def block_the_first(*arguments):
        if not checking.is_set():
            checking.set()
            release.wait(60)
        return make_request(*arguments)

    monkeypatch.setattr(completion_request, "make_request", block_the_first)
    credentials = Credentials(tmp_path)
    ada, bob = credentials.issue("ada"), credentials.issue("bob")
    with (
        serving_http(ScriptedEngine(STEPS), credentials=credentials, public_url=PROXY) as app,
        start_post(app, json.dumps(HELLO).encode(), token=ada) as slow,
    ):
        assert checking.wait(60)
        assert request(app, headers=bearer(bob)).status == 200
        assert select.select([slow], [], [], 0)[0] == []
        release.set()
        assert status_on(slow) == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_revoked_users_reply_ends(tmp_path, stream):
    credentials = Credentials(tmp_path)
    token = credentials.issue("ada")
    engine = ScriptedEngine(STEPS, hangs=True)

    def revoke_in_mid_reply():
        wait_until(lambda: engine.replies and engine.replies[0].totals.text)
        Credentials(tmp_path).revoke("ada")

    threading.Thread(target=revoke_in_mid_reply, daemon=True).start()
    with serving_http(engine, credentials=credentials, public_url=PROXY) as app:
        response = request(app, body=HELLO | {"stream": stream}, headers=bearer(token))
        assert response.status == (200 if stream else 401)
        assert "revoked" in (events(response)[-2] if stream else response.read().decode())
        assert engine.replies[0].cancelled.wait(60)


def test_a_stream_has_its_headers_before_its_first_token_and_is_kept_alive(monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    with serving_http(ScriptedEngine([], hangs=True)) as app, request(app, body=STREAM) as response:
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
