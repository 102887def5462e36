"""The verifier and real devices in virtual time, on a model that hashes what its cache holds."""

import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.messages import Cancel, Draft, Hint, Hints, Open, Opened, Report, Resume, Weights
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import ChatPrompt, TokensPrompt
from edgespec.schedulers.baselines import Fixed
from edgespec.verifier.admission import Admission
from tests.conftest import quick_then_long
from tests.fakes import (
    FLAT_CURVE,
    LETTERS,
    Hashing,
    Scripted,
    World,
    finish_reason,
    guesser,
    key_of,
    plain,
    request,
    text,
)

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "sampling": {"top_k": 4, "top_p": 0.9, "min_p": 0.05}},
    {"temperature": 0, "sampling": {"frequency_penalty": 2}},
    {"temperature": 1, "sampling": {"presence_penalty": 1, "repetition_penalty": 1.3}},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("mode", [{}, {"mode": "lockstep", "rule": "coupled"}], ids=["stream", "coupled"])
@pytest.mark.parametrize(("model", "lookup"), [(True, False), (True, True), (False, True)])
def test_tokens_are_those_of_plain_decoding(settings, mode, model, lookup):
    asked = request(3, max_tokens=200, **settings, **mode)
    record = World(curve=FLAT_CURVE).reply(asked, guesser() if model else None, "rtt=2ms", lookup=lookup)
    assert record.tokens == plain(Hashing(), asked)
    assert record.accepted > (30 if model else -1)


def test_a_seed_repeats_its_text_and_another_seed_does_not():
    first, again, other = (World().reply(request(seed, [1, 2]), guesser()).tokens for seed in (1, 1, 2))
    assert first == again != other


def test_drafted_tokens_carry_the_targets_log_probabilities():
    asked = request(logprobs=3)
    record = World().reply(asked, guesser())
    assert record.accepted > 10
    tokens = list(asked.prompt_token_ids)
    for chosen, top in (each for _, commit in record.commits for each in commit.logprobs):
        expected = log_softmax(Hashing().logits(key_of(tokens)))
        assert chosen.logprob == pytest.approx(expected[chosen.token], abs=1e-4)
        assert [each.token for each in top] == np.argsort(-expected)[:3].tolist()
        tokens.append(chosen.token)
    assert tokens[len(asked.prompt_token_ids) :] == record.tokens


def scripted(pieces, script, *, ends=(), context=2048, hinted=True, **settings):
    """The commits of a reply that follows `script`, all of which is hinted before its first step."""
    pieces = [*pieces, *LETTERS][:16]
    decoder = Scripted(script=(15, *script))
    world = World(decoder, Vocabulary(pieces, pieces, frozenset(ends)), curve=FLAT_CURVE, context=context)
    commits, hints, key = [], [], PROMPT_KEY
    for position, token in enumerate(script, 1):
        hints.append(Hint(position, key, token, 0.98))
        key = child_key(key, token)
    world.verifier.receive(0, request(prompt=[15], **{"max_tokens": len(script)} | settings), 0)
    if hinted:
        world.verifier.receive(0, Hints(tuple(hints)), 0)
    while batch := world.verifier.begin(0):
        commits += [commit for _, commit in world.verifier.finish(world.run(batch), 0)]
    return commits


def test_nothing_follows_an_end_token_inside_an_accepted_run():
    (commit,) = scripted([b"a", b"b", b"", b""], [0, 1, 3, 0, 1], ends={2, 3})
    assert (commit.tokens, commit.text, commit.finish_reason) == ((0, 1, 3), "ab", "stop")


@pytest.mark.parametrize(("max_tokens", "expected"), [(2, ("ab", "length")), (3, ("ab", "stop")), (5, ("ab", "stop"))])
@pytest.mark.parametrize("how", [{"ends": {2}}, {"stop": ("!",)}], ids=str)
def test_the_first_of_a_stop_and_the_length_cap_wins_inside_one_run(max_tokens, expected, how):
    (commit,) = scripted([b"a", b"b", b"!"], [0, 1, 2, 0, 1], max_tokens=max_tokens, **how)
    assert (commit.text, commit.finish_reason) == expected


@pytest.mark.parametrize("hinted", [False, True])
def test_no_part_of_a_stop_string_is_streamed(hinted):
    commits = scripted([b"Yes", b".\n", b"Q", b": why"], [0, 1, 0, 1, 2, 3, 0], stop=("\nQ:",), hinted=hinted)
    assert "".join(commit.text for commit in commits) == "Yes.\nYes."
    assert commits[-1].finish_reason == "stop"


@pytest.mark.parametrize("hinted", [False, True])
def test_characters_that_span_tokens_arrive_whole(hinted):
    data = "你好 👩‍👩‍👧 é".encode()
    pieces = [data[start : start + 2] for start in range(0, len(data), 2)]
    commits = scripted(pieces, range(len(pieces)), hinted=hinted)
    assert "".join(commit.text for commit in commits) == data.decode()


def test_hints_past_the_end_of_the_context_give_length():
    (commit,) = scripted([], [0, 1, 2, 3, 4, 5, 6, 7], context=4)
    assert (commit.tokens, commit.accepted, commit.finish_reason) == ((0, 1, 2), 2, "length")


def test_a_reply_that_meets_the_contexts_end_leaves_others_alone():
    world, near_end, other = World(context=200), request(prompt=[1] * 197), request(1)
    records = [world.phone(guesser(0)).ask(each) for each in (near_end, other)]
    world.clock.run()
    assert (len(records[0].tokens), finish_reason(records[0])) == (3, "length")
    assert records[1].tokens == plain(Hashing(), other)


def test_a_prompt_over_the_context_is_refused_with_both_sizes():
    record = World(context=100).reply(request(prompt=[1] * 130))
    assert "130" in str(record.refusal)
    assert "100" in str(record.refusal)


def test_cancelling_one_of_four_changes_no_other_and_frees_its_cells():
    world, requests = World(), [request(seed) for seed in range(4)]
    phones = [world.phone(guesser()) for _ in requests]
    records = [phone.ask(each) for phone, each in zip(phones, requests, strict=True)]
    world.clock.at(1.5, phones[0].cancel)
    world.clock.run()
    assert 0 < len(records[0].tokens) < 60
    assert [record.tokens for record in records[1:]] == [plain(Hashing(), each) for each in requests[1:]]
    # The cache is cut as the next step begins.
    world.reply(request(prompt=[1], max_tokens=1))
    assert world.decoder.used() == 1


@pytest.mark.parametrize("seed", quick_then_long(range(12), 3))
def test_eight_sequence_ids_a_flat_curve_and_a_nearly_full_cache_serve_every_reply(seed):
    rng = random.Random(seed)
    world = World(
        Hashing(cache_tokens=150, sequences=8),
        curve=FLAT_CURVE,
        context=140,
        policy=Fixed(barrier_s=rng.choice([0, 0.05])),
    )
    replies = []
    for index in range(12):
        mode = rng.choice([{}, {}, {"mode": "lockstep", "rule": "coupled"}])
        credential = rng.choice([b"", b"one", b"two"])
        asked = request(100 * seed + index, max_tokens=rng.randint(1, 100), credential=credential, **mode)
        phone = world.phone(guesser(), rng.choice(["wifi", "lte", "rtt=1ms"]), lookup=True)
        world.clock.at(rng.uniform(0, 2), lambda phone=phone, asked=asked: replies.append((asked, phone.ask(asked))))
        world.clock.at(rng.uniform(0, 6), lambda phone=phone: phone.resume(world.server))
    world.clock.run()
    for asked, record in replies:
        assert record.tokens == plain(Hashing(), asked)
    assert sum(record.accepted for _, record in replies) > 50
    assert any(tree.forks for batch in world.batches for tree in batch.trees)


@pytest.mark.parametrize("cut_at", np.arange(0, 1.5, 0.11))
def test_a_reply_resumes_on_another_server_with_no_gap_or_repeat(cut_at):
    asked = request(5, stop=("abc", "ponm"), sampling={"frequency_penalty": 0.5})
    first = World()
    second = World(clock=first.clock)
    phone = first.phone(guesser(), "rtt=60ms")
    record = phone.ask(asked)
    first.clock.at(cut_at, lambda: phone.resume(second.server))
    first.clock.run()
    assert second.batches
    assert record.tokens == plain(Hashing(), asked)
    assert text(record) == b"".join(LETTERS[token] for token in record.tokens).decode()


def test_a_resume_keeps_tokens_that_the_target_would_not_pick_and_finishes_a_stop_that_they_began():
    decoder = Scripted(script=(15, 3, 0, 1, 2))
    asked = request(prompt=[15], stop=("abc",), resume=Resume(b"target", (3, 0, 1), text_bytes=0))
    world = World(decoder)
    world.verifier.receive(0, asked, 0)
    outgoing = []
    while batch := world.verifier.begin(0):
        outgoing += world.verifier.finish(world.run(batch), 0)
    ((_, commit),) = outgoing
    assert (commit.position, commit.tokens, commit.text, commit.finish_reason) == (4, (2,), "d", "stop")


@pytest.mark.parametrize(("credential", "rows"), [(b"mine", 10), (b"theirs", 110), (b"", 110)])
def test_a_kept_prefix_is_reused_only_under_its_credential(credential, rows):
    world = World()
    world.reply(request(prompt=[1] * 100, max_tokens=1, credential=b"mine"))
    world.batches.clear()
    asked = request(prompt=[1] * 100 + [2] * 10, max_tokens=1, credential=credential)
    assert world.reply(asked).tokens == plain(Hashing(), asked)
    assert sum(tree.rows for batch in world.batches for tree in batch.trees) == rows


@pytest.mark.parametrize(("prompt_tokens", "longest_step_s"), [(120, 2 * 0.034), (1500, 1 / 5)])
def test_a_prompt_at_most_doubles_another_replys_steps_and_a_long_one_leaves_it_five_a_second(
    prompt_tokens, longest_step_s
):
    world = World()
    running = world.phone().ask(request(max_tokens=400))
    world.clock.run(1)
    long = world.reply(request(prompt=[1] * prompt_tokens, max_tokens=1))
    assert long.tokens
    assert max(np.diff([at for at, _ in running.commits])) <= longest_step_s + 1e-9


BAD = {
    "token id 16": [Hints((Hint(6, 0, 16, 0.5),))],
    "over 4096 hints": [Hints((Hint(6, 0, 1, 0.5),) * 512)] * 9,
    "too many messages": [Report()] * 513,
    "lockstep mode takes drafts": [Draft(6, (1,))],
    "open already": [request()],
}


@pytest.mark.parametrize("error", BAD)
def test_a_bad_message_ends_its_own_reply_with_one_error_and_no_other(error):
    world, told = World(), []
    other = world.phone(guesser()).ask(request(1))
    call = world.server.call(told.append)
    call(request())
    world.clock.run(0.5)
    for message in BAD[error] * 2:
        call(message)
        world.clock.run(world.clock.now)
        if isinstance(told[-1], Refusal):
            break
    world.clock.run()
    assert [each for each in told if isinstance(each, Refusal)] == told[-1:]
    assert error in str(told[-1])
    assert other.tokens == plain(Hashing(), request(1))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"prompt": TokensPrompt((1, 99))}, "token id 99"),
        ({"resume": Resume(b"other", (), 0)}, "another target"),
        ({"resume": Resume(b"target", (77,), 0)}, "token id 77"),
        ({"resume": Resume(b"target", (1,), 2)}, "cannot be split"),
        ({"resume": Resume(b"target", (1,) * 61, 0)}, "past the reply's end"),
    ],
)
def test_a_bad_opening_is_refused_by_name(change, error):
    assert error in str(World().reply(replace(request(), **change)).refusal)


def test_replies_past_the_limit_are_refused_until_one_ends():
    machine = World(admission=Admission(max_queued=2)).verifier
    answers = [machine.receive(index, request(), 0)[-1][1] for index in range(3)]
    assert answers[2].status == "RESOURCE_EXHAUSTED"
    machine.receive(0, Cancel(), 0)
    assert isinstance(machine.receive(3, request(), 0)[-1][1], Opened)


def lockstep_rounds(barrier_s, links):
    world = World(policy=Fixed(barrier_s=barrier_s))
    records = [world.phone(guesser(), link).ask(request(i, mode="lockstep")) for i, link in enumerate(links)]
    world.clock.run()
    assert [len(record.tokens) for record in records] == [60] * len(links)
    sizes = [sum(bool(tree.branches) for tree in batch.trees) for batch in world.batches]
    return [size for size in sizes if size][4:14]


def test_a_barrier_verifies_all_devices_in_one_step():
    assert set(lockstep_rounds(1.0, ["rtt=5ms", "rtt=50ms", "rtt=200ms"])) == {3}


def test_a_long_prompt_holds_up_no_lockstep_round_for_long():
    world = World(policy=Fixed())
    running = world.phone(guesser()).ask(request(max_tokens=300, mode="lockstep"))
    world.clock.run(1)
    world.reply(request(prompt=[1] * 1500, max_tokens=1))
    assert max(np.diff([at for at, _ in running.commits])) < 0.25


def test_drafts_that_overflow_a_step_run_in_the_next_with_no_new_barrier():
    world = World(curve=FLAT_CURVE, policy=Fixed(20, barrier_s=5))
    records = [world.phone(guesser(0), "rtt=1s").ask(request(i, [1], 200, mode="lockstep")) for i in range(5)]
    world.clock.run()
    ends = [record.commits[4][0] for record in records]
    assert max(ends) - min(ends) == pytest.approx(0.03)


def test_a_request_that_was_not_rendered_is_refused():
    ((_, refusal),) = World().verifier.receive(0, Open(ChatPrompt.from_text("hi")), 0)
    assert "no tokens" in str(refusal)


def test_a_late_device_misses_the_barriers_deadline():
    assert np.median(lockstep_rounds(0.1, ["rtt=5ms", "rtt=50ms", "rtt=2s"])) == 2


def test_without_a_barrier_a_round_takes_whoever_is_ready():
    assert np.median(lockstep_rounds(0.0, ["rtt=5ms", "rtt=300ms"])) == 1


@pytest.mark.parametrize(
    ("draft", "error"),
    [
        (None, "no draft came for 60 s"),
        (Draft(9, ()), "out of turn"),
        (Draft(2, (1,)), "they need them"),
        (Draft(2, (1,), (Weights((1, 16), (5, 5)),)), "token id 16"),
    ],
)
def test_a_lockstep_reply_with_a_bad_draft_or_none_ends_in_an_error(draft, error):
    world, told = World(), []
    call = world.server.call(told.append)
    call(request(prompt=[1], mode="lockstep"))
    world.clock.run(1)
    if draft:
        call(draft)
    world.clock.run()
    assert error in str(told[-1])


def prompt_rows_read(world):
    return sum(len(tree.trunk) - tree.sampled for batch in world.batches for tree in batch.trees)


@pytest.mark.parametrize(("credential", "readings"), [(b"mine", 1), (b"", 4)])
def test_choices_read_their_prompt_once_and_then_share_each_step(credential, readings):
    world, prompt = World(), [token % 13 for token in range(300)]
    asked = [request(seed, prompt, 20, credential=credential) for seed in range(4)]
    records = [world.phone(guesser()).ask(each) for each in asked]
    world.clock.run()
    assert [record.tokens for record in records] == [plain(Hashing(), each) for each in asked]
    assert prompt_rows_read(world) == readings * 299
    assert max(len(batch.trees) for batch in world.batches) == 4


@pytest.mark.parametrize("seed", range(8))
def test_replies_that_share_prefixes_in_a_tight_cache_are_those_of_plain_decoding(seed):
    rng, world = np.random.default_rng(seed), World(Hashing(cache_tokens=260, sequences=6))
    common = rng.integers(16, size=60).tolist()
    asked = [request(n, [*common[: rng.integers(1, 60)], n % 3], 25, credential=b"mine") for n in range(8)]
    records, phones = {}, [world.phone(guesser()) for _ in asked]
    for n, phone in enumerate(phones):
        world.clock.at(rng.uniform(0, 1.5), lambda n=n, phone=phone: records.update({n: phone.ask(asked[n])}))
    world.clock.at(rng.uniform(0, 1.5), phones[0].cancel)
    world.clock.run()
    assert [records[n].tokens for n in range(1, 8)] == [plain(Hashing(), each) for each in asked[1:]]


def test_a_later_turn_reads_only_its_new_text_on_both_sides():
    class Counting(Hashing):
        read = 0

        def decode(self, tokens, positions, *rest):
            self.read += sum(position < len(self.known) for position in positions)
            return super().decode(tokens, positions, *rest)

    world, model = World(), Counting(error=1.2, sequences=24)
    model.known = prompt = [token % 11 for token in range(400)]
    phone = world.phone(model)
    first = phone.ask(request(0, prompt, 20, credential=b"mine"))
    world.clock.run()
    assert model.read >= 400
    world.batches.clear()
    model.read = 0
    second = phone.ask(request(1, [*prompt, *first.tokens, 1, 2, 3, 4, 5], 20, credential=b"mine"))
    world.clock.run()
    assert (model.read, prompt_rows_read(world) <= 5, second.accepted > 0) == (0, True, True)


@pytest.mark.parametrize(("cache_tokens", "rows"), [(4096, [103, 2, 2]), (107, [103, 5, 102])])
def test_another_chat_of_the_same_device_copies_the_first_ones_opening_if_both_fit(cache_tokens, rows):
    world, chat, read = World(Hashing(cache_tokens=cache_tokens)), [1, 2, 3] + [4] * 100, []
    for prompt in (chat, [1, 2, 3, 5, 5], [*chat, 6, 6]):
        world.batches.clear()
        asked = request(prompt=prompt, max_tokens=1, credential=b"mine")
        assert world.reply(asked).tokens == plain(Hashing(), asked)
        read.append(sum(tree.rows for batch in world.batches for tree in batch.trees))
    assert read == rows
