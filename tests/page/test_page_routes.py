"""The page's routes, without a browser: who may read a kept reply, for how long, and what hints may do to it."""

import json
import signal

import pytest

from edgespec.app.chat_page import kept_reply
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import HELLO, bearer, get, request, wait_until
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.app.test_service import GATE
from tests.conftest import serving, tiny_target

STEPS = [([], "One"), ([" two"], " three")]


def follow(app, body=HELLO, name="a", headers=None):
    return request(app, f"/page/replies/{name}", body, headers)


def read_log(response):
    return [event for event in map(json.loads, response) if event["type"] != "status"]


def test_a_kept_reply_is_read_from_any_point_and_only_by_its_user(tmp_path):
    credentials = Credentials(tmp_path)
    ann, bob = (bearer(credentials.issue(name)) for name in ("ann", "bob"))
    engine = ScriptedEngine(STEPS)
    with serving_http(engine, credentials=credentials, public_url="https://example.org") as app:
        start, first, second, end = read_log(follow(app, headers=ann))
        assert (first["pieces"], second["pieces"]) == ([["One", False]], [[" two", True], [" three", False]])
        assert end == {"type": "end", "reason": "stop"}
        assert read_log(follow(app, headers=ann)) == [start, first, second, end]
        later = {"run": start["run"], "seen": 1}
        assert read_log(follow(app, later, headers=ann)) == [start, second, end]
        assert read_log(follow(app, later | {"drafts": True}, headers=ann))[1]["tokens"] == [1, 2, 0]
        assert follow(app, later, headers=bob).status == 404
        assert follow(app, {"run": "another"}, headers=ann).status == 404
        for path in ("replies/a", "replies/a/stop", "replies/a/hints", "markdown"):
            assert request(app, f"/page/{path}").status == 401
        for path in ("info", "draft-model", "draft-model/a"):
            assert get(app, f"/page/{path}").status == 401
    assert len(engine.replies) == 1


def test_a_reply_that_nobody_follows_ends_and_ended_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(kept_reply, "UNFOLLOWED_S", 0)
    monkeypatch.setattr(kept_reply, "MAX_KEPT", 2)
    engine = ScriptedEngine(STEPS, hangs=True)
    with serving_http(engine) as app:
        with follow(app) as response:
            again = {"run": json.loads(response.readline())["run"]}
        assert engine.replies[0].cancelled.wait(60)
        assert read_log(follow(app, again))[-1]["reason"] == "lost"

        engine.hangs = False
        read_log(follow(app, name="b"))
        monkeypatch.setattr(kept_reply, "KEPT_S", 0.1)
        last = {"run": read_log(follow(app, name="c"))[0]["run"]}
        assert follow(app, again).status == 404
        wait_until(lambda: follow(app, last, name="c").status == 404)


@pytest.mark.parametrize(
    "body", [{}, {"messages": [{"role": "user"}]}, HELLO | {"temperature": "hot"}, {"run": 5}, {"run": "a", "seen": -1}]
)
def test_a_malformed_request_is_refused(body):
    with serving_http(ScriptedEngine(STEPS)) as app:
        assert follow(app, body).status == 400


def test_no_hints_can_end_or_change_a_reply():
    asked = HELLO | {"seed": 1}
    malformed = [
        [[1, 1, 10**6, 1]],
        [[1, 1, 1, 2]],
        [[1, 1, -1, 0.5]],
        [[1.5, 1, 1, 1]],
        [[1]],
        "all",
        [[1, 1, 1, 1]] * 513,
    ]
    with serving("--http=127.0.0.1:0", "--policy", GATE, "--max-tokens=9", target=tiny_target()) as daemon:
        response = follow(daemon.http, asked)
        assert daemon.stdout.readline() == "waiting\n"
        for body in [*({"hints": hints} for hints in malformed), {"report": {"acceptance": 7}}]:
            assert request(daemon.http, "/page/replies/a/hints", body).status == 400
        # These are more than a device may send between two commits.
        flood = {"hints": [[40, key, 1, 1] for key in range(512)], "report": {"has_model": True}}
        assert {request(daemon.http, "/page/replies/a/hints", flood).status for _ in range(10)} == {200}
        daemon.send_signal(signal.SIGUSR1)
        flooded, quiet = (read_log(each)[1:] for each in (response, follow(daemon.http, asked, name="b")))
        assert get(daemon.http, "/page/draft-model").status == 400
    assert flooded[-1]["reason"] == "length"
    flooded_tokens, quiet_tokens = (
        [token for event in log[:-1] for token in event["tokens"]] for log in (flooded, quiet)
    )
    assert flooded_tokens == quiet_tokens
