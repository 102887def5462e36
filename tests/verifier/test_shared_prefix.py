"""All users share the KV cache of the operator's system prompt, and nothing more."""

import random
from dataclasses import replace

import pytest

from tests.fakes import Hashing, Recurrent, World, plain, request

SYSTEM = [1, 2, 3, 4] * 25
SECRET = [5, 6, 7] * 10


def chat(user, text, max_tokens=3):
    return request(prompt=SYSTEM + text, max_tokens=max_tokens, credential=user, shared_tokens=len(SYSTEM))


def cached_tokens(record):
    first, *later = (commit.cached_tokens for _, commit in record.commits)
    assert not any(later)
    return first


def test_each_user_finds_the_system_prompt_and_only_their_own_chats():
    world = World()
    turns = [
        (chat(b"ann", SECRET), 0),
        (chat(b"bob", SECRET), 100),
        (chat(b"", SECRET), 100),
        (chat(b"ann", [8] * 30), 100),
        # Neither the others' requests nor her own second chat has displaced her first.
        (chat(b"ann", [*SECRET, 9, 9]), 130),
        (replace(chat(b"eve", SECRET), shared_tokens=0), 0),
    ]
    for asked, expected in turns:
        record = world.reply(asked)
        assert cached_tokens(record) == expected
        assert record.tokens == plain(Hashing(), asked)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_right_guess_at_another_users_prompt_takes_the_same_steps_as_a_wrong_one(is_running):
    def observed(secret):
        world = World()
        world.phone().ask(chat(b"ann", secret, max_tokens=20))
        if not is_running:
            world.clock.run()
        record = world.reply(chat(b"eve", SECRET))
        return [(at, commit.cached_tokens) for at, commit in record.commits]

    assert observed(SECRET) == observed([8] * len(SECRET))


def test_users_who_come_together_prefill_the_system_prompt_once():
    world = World()
    records = [world.phone().ask(chat(user, SECRET)) for user in (b"ann", b"bob", b"eve")]
    world.clock.run()
    assert [cached_tokens(record) for record in records] == [0, 100, 100]


def test_a_recurrent_target_shares_it_too():
    world = World(Recurrent(), max_rollback_tokens=2)
    assert [cached_tokens(world.reply(chat(user, [5], max_tokens=1))) for user in (b"ann", b"bob")] == [0, 100]


@pytest.mark.parametrize("seed", range(8))
def test_replies_that_share_a_tight_cache_are_exact_and_never_find_anothers_text(seed):
    rng = random.Random(seed)
    world = World(Hashing(cache_tokens=450, sequences=4))
    asked = [chat(b"%d" % user, SECRET[: rng.randrange(30)], rng.randint(1, 70)) for user in range(10)]
    records = []
    for each in asked:
        records.append(world.phone().ask(each))
        if rng.random() < 0.3:
            world.clock.run()
    world.clock.run()
    assert [record.tokens for record in records] == [plain(Hashing(), each) for each in asked]
    assert max(map(cached_tokens, records)) == len(SYSTEM)
