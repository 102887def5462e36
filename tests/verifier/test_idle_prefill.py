"""Prefill-only requests: they make the real request start at once, and cost other replies next to nothing."""

import random
from dataclasses import replace

import pytest

from edgespec.core.errors import Refusal
from edgespec.core.messages import Cancel, Commit, Opened, Prefilled
from edgespec.verifier import idle_prefill
from tests.fakes import TARGET_CURVE, Hashing, Recurrent, World, plain, request

PASTE = random.Random(0).choices(range(16), k=1000)


def message(user, tokens, max_tokens=20, **settings):
    return request(prompt=tokens, max_tokens=max_tokens, credential=user, **settings)


def start_prefill(world, user, tokens):
    """Returns the list that receives the server's messages, and the function that sends more to it."""
    received = []
    send = world.server.call(received.append)
    send(message(user, tokens, prefill_only=True))
    return received, send


def prefill(world, user, tokens):
    received, _ = start_prefill(world, user, tokens)
    world.clock.run()
    return received


def cached_tokens(record):
    return record.commits[0][1].cached_tokens


def test_after_a_paste_has_been_prefilled_the_first_token_takes_one_step_and_the_text_is_the_same():
    world = World()
    opened, last = prefill(world, b"ann", PASTE)
    assert isinstance(opened, Opened)
    assert last == Commit(1000, (), "", finish_reason="length")

    world.batches.clear()
    sent = message(b"ann", [*PASTE, 1, 2, 3])
    record = world.reply(sent)
    assert cached_tokens(record) == 1000
    assert world.batches[0].trees[0].sampled
    assert record.tokens == plain(Hashing(), sent)
    assert cached_tokens(world.reply(message(b"bob", PASTE))) == 0


def test_it_runs_only_in_steps_that_no_reply_wants_and_delays_a_reply_by_one_small_step_at_most():
    def duration(*, beside_a_typist):
        world = World()
        received = start_prefill(world, b"ann", PASTE)[0] if beside_a_typist else []
        record = world.phone().ask(message(b"bob", [5] * 30, max_tokens=100))
        world.clock.run()
        assert not beside_a_typist or received[-1].finish_reason == "length"
        assert {len(batch.trees) for batch in world.batches} == {1}
        return record.commits[-1][0]

    assert 0 < duration(beside_a_typist=True) - duration(beside_a_typist=False) <= 2 * TARGET_CURVE.seconds(1)


def test_a_users_next_request_replaces_it_and_goes_on_from_what_it_had_done():
    world = World()
    first, _ = start_prefill(world, b"ann", PASTE[:500])
    other, _ = start_prefill(world, b"bob", PASTE[:100])
    second, _ = start_prefill(world, b"ann", PASTE)
    world.clock.run()
    assert [each[-1].finish_reason for each in (first, other, second)] == ["stop", "length", "length"]
    assert sum(tree.rows for batch in world.batches for tree in batch.trees) == 1100

    third, _ = start_prefill(world, b"ann", PASTE + PASTE[:900])
    assert 1000 < cached_tokens(world.reply(message(b"ann", PASTE + PASTE[:500]))) < 1100
    assert third[-1].finish_reason == "stop"


def test_unsent_text_is_evicted_before_any_chat_and_only_as_far_as_is_needed():
    world = World(Hashing(cache_tokens=1000), context=1000)
    world.reply(message(b"old", [3] * 200, max_tokens=1))
    world.reply(message(b"ann", PASTE[:100], max_tokens=1))
    prefill(world, b"ann", PASTE[:600])
    world.reply(message(b"bob", [4] * 400, max_tokens=1))
    assert cached_tokens(world.reply(message(b"old", [3] * 200, max_tokens=1))) == 199
    assert cached_tokens(world.reply(message(b"ann", PASTE[:600], max_tokens=1))) == 400


def test_requests_that_do_not_fit_together_end():
    world = World(Hashing(cache_tokens=1000), context=1000)
    received = [start_prefill(world, user, PASTE[:900])[0] for user in (b"ann", b"bob", b"eve")]
    world.clock.run()
    assert sorted(each[-1].finish_reason for each in received) == ["length", "stop", "stop"]


def test_a_cancelled_one_stops_and_the_number_that_wait_is_limited(monkeypatch):
    monkeypatch.setattr(idle_prefill, "MAX_WAITING", 2)
    world = World()
    (oldest, _), (_, cancel), (newest, _) = (start_prefill(world, user, PASTE[:50]) for user in (b"a", b"b", b"c"))
    cancel(Cancel())
    world.clock.run()
    assert [oldest[-1].finish_reason, newest[-1].finish_reason] == ["stop", "length"]
    assert cached_tokens(world.reply(message(b"b", PASTE[:50]))) == 0


def test_it_needs_a_credential_and_leaves_a_recurrent_targets_cache_alone():
    (refusal,) = prefill(World(), b"", PASTE)
    assert isinstance(refusal, Refusal)
    assert "no credential" in str(refusal)
    world = World(Recurrent(), max_rollback_tokens=2)
    assert prefill(world, b"ann", PASTE)[-1].finish_reason == "stop"
    assert not world.batches


@pytest.mark.parametrize("seed", range(12))
def test_replies_are_exact_among_typists_in_a_tight_cache(seed):
    rng = random.Random(seed)
    world = World(Hashing(cache_tokens=300, sequences=5), context=300)
    asked = []

    def act(user, tokens, is_sent):
        if is_sent:
            sent = message(user, tokens, max_tokens=rng.randint(1, 40))
            asked.append((sent, world.phone().ask(sent)))
        else:
            asked.append((None, start_prefill(world, user, tokens)[0]))

    for _ in range(40):
        tokens = PASTE[: rng.randint(1, 200)] + rng.choices(range(16), k=rng.randrange(5))
        arguments = (b"%d" % rng.randrange(4), tokens, rng.random() < 0.25)
        world.clock.at(rng.uniform(0, 25), lambda arguments=arguments: act(*arguments))
    world.clock.run()
    for sent, outcome in asked:
        assert outcome.tokens == plain(Hashing(), sent) if sent else outcome[-1].finish_reason


def test_only_a_request_for_details_hears_of_its_prefill_and_of_each_accepted_tokens_text():
    def messages(**settings):
        world = World()
        received = []
        world.server.call(received.append)(
            replace(message(b"", PASTE[:150] * 2, max_tokens=200, no_lookup=False), **settings)
        )
        world.clock.run()
        return received

    assert not any(isinstance(each, Prefilled) or getattr(each, "accepted_ends", ()) for each in messages())
    detailed = messages(details=True)
    assert [each.tokens for each in detailed if isinstance(each, Prefilled)] == [64, 128, 192, 256]
    drafted = [each for each in detailed if isinstance(each, Commit) and each.accepted]
    assert drafted
    # Each token of the fake vocabulary is one letter.
    assert all(commit.accepted_ends == tuple(range(1, commit.accepted + 1)) for commit in drafted)
