"""What a device does about each way in which a call can end."""

from random import Random

import pytest

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, BusyError, EdgespecError, Refusal, UsageError
from edgespec.drafting.retry import BrokenCall, GiveUp, GoOffline, Retry, TryAgain
from tests.fakes import request

ONE = ["a"]
THREE = ["a", "b", "c"]
RESET = BrokenCall("connection reset")
WRONG_TARGET = BrokenCall("another target", "FAILED_PRECONDITION")


class NoJitter:
    def uniform(self, low, high):
        return high


def full(retry_after_s):
    return BrokenCall("the server is full", "RESOURCE_EXHAUSTED", retry_after_s)


def make_retry(retry_s=60, offline=False, rng=None, **settings):
    return Retry(request(**settings), retry_s, offline, rng or NoJitter(), now=0)


def decisions(retry, broken, servers=ONE, now=0.0):
    """Breaks every call at once, waits as long as it is told to, and returns the decisions up to the last."""
    made = [retry.decide(broken, servers, now)]
    while isinstance(made[-1], TryAgain):
        now += made[-1].wait_s
        made.append(retry.decide(broken, servers, now))
    return made


@pytest.mark.parametrize("status", [None, "UNAVAILABLE", "CANCELLED", "UNKNOWN"])
def test_a_broken_call_resumes_on_the_same_server_once_and_then_moves_on(status):
    retry = make_retry()
    broken = BrokenCall("gone", status)
    assert retry.decide(broken, THREE, 1) == TryAgain(0.1, move_on=False)
    assert retry.decide(broken, THREE, 2) == TryAgain(0.2, move_on=True)


def test_a_reply_whose_draft_came_too_late_resumes_at_once_but_does_not_spin():
    retry = make_retry()
    late = BrokenCall("no draft came", "DEADLINE_EXCEEDED")
    assert retry.decide(late, THREE, 1) == TryAgain(0, move_on=False)
    assert retry.decide(late, THREE, 2) == TryAgain(0.1, move_on=True)


@pytest.mark.parametrize(
    ("status", "error_class", "code"),
    [
        ("INVALID_ARGUMENT", UsageError, CONTEXT_LENGTH_EXCEEDED),
        ("UNIMPLEMENTED", UsageError, CONTEXT_LENGTH_EXCEEDED),
        ("RESOURCE_EXHAUSTED", EdgespecError, CONTEXT_LENGTH_EXCEEDED),
        ("ABORTED", EdgespecError, CONTEXT_LENGTH_EXCEEDED),
        # These two statuses have codes of their own.
        ("UNAUTHENTICATED", UsageError, "invalid_api_key"),
        ("INTERNAL", EdgespecError, "server_error"),
    ],
)
def test_any_other_refusal_ends_the_reply_with_the_servers_words_and_code(status, error_class, code):
    refusal = Refusal("no; do otherwise", status, code=CONTEXT_LENGTH_EXCEEDED)
    decision = make_retry(offline=True).decide(BrokenCall.from_refusal(refusal), THREE, 0)
    assert type(decision.error) is error_class
    assert (str(decision.error), decision.error.code) == ("no; do otherwise", code)
    assert not decision.move_on


def test_a_server_with_another_target_is_final_only_if_it_is_the_only_one():
    assert type(make_retry().decide(WRONG_TARGET, ONE, 0).error) is EdgespecError
    assert isinstance(make_retry().decide(WRONG_TARGET, THREE, 0), TryAgain)


def test_the_wait_doubles_up_to_three_seconds_until_retry_s_has_passed():
    *tries, last = decisions(make_retry(retry_s=10), RESET, THREE)
    assert [decision.wait_s for decision in tries] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3, 3, 3])
    assert type(last.error) is EdgespecError
    assert "has not answered for 12 s (connection reset); check" in str(last.error)


def test_jitter_shortens_a_wait_by_up_to_half_and_follows_the_seed():
    def first_waits():
        return [make_retry(rng=Random(seed)).decide(RESET, ONE, 0).wait_s for seed in range(20)]

    waits = first_waits()
    assert all(0.05 <= wait_s <= 0.1 for wait_s in waits)
    assert len(set(waits)) == 20
    assert waits == first_waits()


def test_a_commit_gives_the_next_outage_all_of_retry_s():
    retry = make_retry(retry_s=20)
    for now in (0, 10, 19):
        retry.decide(RESET, ONE, now)
    retry.on_commit()
    assert retry.decide(RESET, ONE, 100) == TryAgain(0.1, move_on=False)
    assert isinstance(retry.decide(RESET, ONE, 114), TryAgain)
    assert isinstance(retry.decide(RESET, ONE, 120), GiveUp)


def test_a_phone_that_sleeps_through_a_try_does_not_use_up_retry_s():
    retry = make_retry()
    retry.decide(RESET, ONE, 0)
    assert isinstance(retry.decide(RESET, ONE, 3600), TryAgain)


def test_with_no_retry_s_the_first_break_ends_the_reply():
    decision = make_retry(retry_s=0).decide(RESET, THREE, 5)
    assert "the server at a has not answered" in str(decision.error)


def test_a_new_reply_asks_each_full_server_once_and_then_fails_with_the_wait():
    *tries, last = decisions(make_retry(offline=True), full(7), THREE)
    assert tries == [TryAgain(0, move_on=True), TryAgain(0.1, move_on=True)]
    assert isinstance(last.error, BusyError)
    assert last.error.retry_after_s == 7


@pytest.mark.parametrize(("retry_after_s", "wait_s"), [(7, 7), (600, 15), (0, 0.2)])
def test_a_reply_that_has_begun_waits_for_a_full_server(retry_after_s, wait_s):
    retry = make_retry()
    retry.on_commit()
    retry.decide(RESET, ONE, 0)
    assert retry.decide(full(retry_after_s), ONE, 1) == TryAgain(wait_s, move_on=True)


def test_a_server_that_stays_full_is_given_up_on_in_the_end():
    retry = make_retry()
    retry.on_commit()
    assert "has not answered for 60 s (the server is full)" in str(decisions(retry, full(10))[-1].error)


@pytest.mark.parametrize("servers", [ONE, THREE])
def test_a_device_goes_offline_once_it_has_tried_every_server(servers):
    *tries, last = decisions(make_retry(offline=True), RESET, servers)
    assert len(tries) == len(servers)
    assert isinstance(last, GoOffline)


def test_a_reply_that_has_begun_never_goes_offline():
    retry = make_retry(offline=True)
    retry.on_commit()
    assert isinstance(decisions(retry, RESET)[-1], GiveUp)


@pytest.mark.parametrize("settings", [{"logprobs": 1}, {"json_schema": '{"type": "object"}'}])
def test_a_request_that_needs_the_target_never_goes_offline(settings):
    assert isinstance(decisions(make_retry(offline=True, **settings), RESET)[-1], GiveUp)
