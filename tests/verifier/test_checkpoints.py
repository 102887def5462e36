"""A recurrent target reuses prefixes through checkpoints, and a recurrent draft model drafts trees."""

import random

import pytest

from edgespec.core.interfaces import DraftBatch
from edgespec.models.drafter import DecoderDrafter
from tests.conftest import quick_then_long
from tests.fakes import Hashing, Recurrent, World, guesser, plain, request

QUESTION = [1, 2, 3, 4, 5] * 30
# What a template puts at the end of a prompt, and leaves out when that turn is in the past.
THINK = [9, 9, 9, 9]


def recurrent_world(**sizes):
    return World(Recurrent(**sizes), max_rollback_tokens=2)


def cached_tokens(record):
    return record.commits[0][1].cached_tokens


def prefilled_rows(world):
    return sum(len(tree.trunk) for batch in world.batches for tree in batch.trees if len(tree.trunk) > 1)


def ask(world, prompt, user=b"ann"):
    asked = request(prompt=prompt, max_tokens=10, credential=user)
    record = world.reply(asked, guesser())
    assert record.tokens == plain(Hashing(), asked)
    return record


def test_each_turn_prefills_only_what_is_new_although_the_template_rewrites_the_last_reply():
    world = recurrent_world()
    chat = QUESTION
    expected = 0
    for _ in range(6):
        record = ask(world, chat + THINK)
        assert cached_tokens(record) == expected
        expected = len(chat) - 4
        chat = [*chat, 8, *record.tokens, 6, 7, 6, 7]


def test_a_long_question_outlasts_rounds_of_tool_calls_that_the_template_then_rewrites():
    world = recurrent_world()
    question = [6, 7] * 10 + QUESTION
    for prompt in (question[:20], *(question + [9, 8, 8] * 5 * rounds for rounds in range(6))):
        ask(world, prompt + THINK)
    assert cached_tokens(ask(world, question + [8, 8] * 20)) == len(question) - 4


def test_a_turn_that_extends_the_whole_chat_reuses_the_last_reply_too():
    world = recurrent_world()
    reply = ask(world, QUESTION).tokens
    assert cached_tokens(ask(world, [*QUESTION, *reply, 6, 7])) == len(QUESTION) + len(reply) - 1


def test_choices_share_one_prefill():
    world = recurrent_world()
    choices = [request(seed, QUESTION, 10, credential=b"ann") for seed in range(8)]
    records = [world.phone().ask(each) for each in choices]
    world.clock.run()
    assert [record.tokens for record in records] == [plain(Hashing(), each) for each in choices]
    assert prefilled_rows(world) <= len(QUESTION) + 7 * 8


def test_hints_get_rows_only_while_one_reply_decodes():
    world = recurrent_world()
    for seed in range(4):
        world.phone(guesser()).ask(request(seed, max_tokens=30 * (seed + 1)))
    world.clock.run()
    drafting = [batch for batch in world.batches if any(tree.branches for tree in batch.trees)]
    assert {sum(len(tree.trunk) == 1 and tree.sampled for tree in batch.trees) for batch in drafting} == {1}


def test_the_third_question_about_a_document_finds_it_and_another_user_does_not():
    world = recurrent_world()
    found = [cached_tokens(ask(world, QUESTION + [token] * 20)) for token in (6, 7, 8, 10)]
    assert found == [0, 0, len(QUESTION), len(QUESTION)]
    assert cached_tokens(ask(world, QUESTION + [6] * 20, b"eve")) == 0


@pytest.mark.parametrize("seed", quick_then_long(range(12), 3))
def test_chats_that_branch_in_a_tight_cache_are_exact(seed):
    rng = random.Random(seed)
    world = recurrent_world(cache_tokens=700, sequences=rng.randint(2, 6))
    prompts = [QUESTION]
    asked = []
    records = []
    for index in range(16):
        earlier = rng.choice(prompts)
        start = earlier[: len(earlier) - rng.choice([0, 0, 3, 8, 9, 70])]
        prompts.append(start[:300] + rng.choices(range(16), k=rng.choice([1, 5, 30, 80])))
        asked.append(request(index, prompts[-1], rng.randint(1, 40), credential=b"%d" % rng.randrange(2)))
        records.append(world.phone(guesser()).ask(asked[-1]))
        if rng.random() < 0.5:
            world.clock.run()
    world.clock.run()
    assert [record.tokens for record in records] == [plain(Hashing(), each) for each in asked]
    assert world.verifier.counts.reused


@pytest.mark.parametrize("seed", range(12))
def test_a_recurrent_draft_model_gives_the_candidates_of_one_that_can_roll_back(seed):
    rng = random.Random(seed)
    recurrent = DecoderDrafter(Recurrent(max_rollback_tokens=0), 2048)
    prefix = (1,)
    paths = [()]
    for _ in range(100):
        if rng.random() < 0.3:
            prefix += rng.choice(paths) + tuple(rng.choices(range(3), k=rng.choice([1, 1, 3, 20])))
            prefix = prefix[: rng.randint(1, len(prefix))] if rng.random() < 0.1 else prefix
            paths = [()]
        scored = tuple(rng.sample(paths, min(len(paths), rng.randint(1, 8))))
        paths += [(*path, rng.randrange(3)) for path in scored for _ in range(2)]
        batch = DraftBatch(prefix, scored, width=4, vocabulary_size=16, prefill_rows=2048)
        expected = DecoderDrafter(Hashing(), 2048).run(batch)
        assert [each.logits.tolist() for each in recurrent.run(batch)] == [each.logits.tolist() for each in expected]


def test_a_recurrent_draft_model_reads_a_prompt_once_and_its_hints_are_accepted():
    class Counting(Recurrent):
        first_rows = 0

        def decode(self, tokens, positions, sequences, outputs):
            self.first_rows += 0 in positions
            return super().decode(tokens, positions, sequences, outputs)

    model = Counting(max_rollback_tokens=0, error=1.2)
    asked = request(prompt=QUESTION, max_tokens=100)
    record = World().reply(asked, model)
    assert record.tokens == plain(Hashing(), asked)
    assert record.accepted > 30
    assert model.first_rows == 1
