"""No HTTP client can keep the places or the memory that the others need."""

import asyncio
import http.client
import json
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from edgespec.app import connection, delivery, limits
from edgespec.app.openai import completion_request
from edgespec.credentials.folder import Credentials
from edgespec.runtime import cpu_share
from tests.app.raw_http import HELLO, bearer, events, get, request, start_post, status_on, wait_until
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


def test_a_slow_but_steady_reader_gets_all_of_a_large_response(monkeypatch):
    monkeypatch.setattr(connection, "SEND_TIMEOUT_S", 1.0)
    text = "x" * 800_000
    with serving_http(ScriptedEngine([([], text)])) as app, start_post(app, json.dumps(HELLO).encode()) as client:
        response = http.client.HTTPResponse(client)
        response.begin()
        body = b""
        # In all this takes twice the deadline.
        while piece := response.read(20_000):
            body += piece
            time.sleep(0.05)
    assert json.loads(body)["choices"][0]["message"]["content"] == text


@pytest.mark.long
def test_a_body_of_too_many_values_is_refused_unparsed():
    with serving_http(ScriptedEngine(STEPS)) as app:
        assert request(app, body=HELLO | {"ignored": [[]] * 240_000}).status == 200
        refusal = request(app, body=HELLO | {"ignored": [[]] * 260_000})
        assert refusal.status == 413
        assert "500,000 commas" in refusal.read().decode()


def test_one_users_unfinished_requests_are_capped_however_small(tmp_path):
    credentials = Credentials(tmp_path)
    ada, bob = credentials.issue("ada"), credentials.issue("bob")
    with serving_http(ScriptedEngine(STEPS), credentials=credentials, public_url=PROXY) as app, ExitStack() as sockets:
        uploads = [sockets.enter_context(start_post(app, b"{", 100, ada)) for _ in range(65)]
        (refused,), _, _ = select.select(uploads, [], [], 60)
        assert status_on(refused) == 429
        assert request(app, headers=bearer(bob)).status == 200


def test_idle_connections_make_way_for_new_ones_and_busy_ones_stay(monkeypatch):
    monkeypatch.setattr(connection, "MAX_CONNECTIONS", 3)
    engine = ScriptedEngine(STEPS, hangs=True)
    with serving_http(engine) as app, request(app, body=STREAM), ExitStack() as sockets:
        parts = urlsplit(app.address)
        idle = [sockets.enter_context(socket.create_connection((parts.hostname, parts.port))) for _ in range(2)]
        assert get(app, "/health").status == 200
        assert len(select.select(idle, [], [], 60)[0]) == 1
        assert not engine.replies[0].cancelled.is_set()


def test_a_user_waits_only_after_more_than_a_burst_of_cpu_time(monkeypatch):
    cpu_s = iter([0, 0.09, 0, 0.06, 0, 100])
    waits_s = []

    async def sleep(seconds):
        waits_s.append(seconds)

    monkeypatch.setattr(cpu_share, "time", SimpleNamespace(thread_time=cpu_s.__next__, monotonic=lambda: 50.0))
    monkeypatch.setattr(cpu_share, "asyncio", SimpleNamespace(sleep=sleep))
    share = cpu_share.CpuShare()
    for _ in range(3):
        with share.charging():
            pass
        asyncio.run(share.wait())
    # 0.05 s beyond the burst is a share of 5% for 1 s. No wait is over 3 s.
    assert waits_s == pytest.approx([1, 3])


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
