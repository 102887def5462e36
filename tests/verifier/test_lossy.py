"""Lossy rules, on the real state machines in virtual time."""

from dataclasses import replace

import numpy as np
import pytest

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal, UsageError
from edgespec.core.messages import Commit, Draft, Mismatches, States
from edgespec.core.sampling import History, pick
from edgespec.models.target import Logits
from edgespec.schedulers.baselines import Fixed
from edgespec.server.head_file import check_fit, read_head, save_head
from edgespec.verifier.kv_cache import KVCacheManager, PrefixKey
from edgespec.verifier.lossy import Head, link_badness
from edgespec.wire import codec
from tests.fakes import LETTERS, Hashing, World, guesser, key_of, plain, request

# Its score is the drafter's first logit, which is normal with this spread.
SPREAD = np.hypot(3, 1.2)
HEAD = Head(
    np.zeros(6), np.eye(4)[0], np.quantile(np.random.default_rng(0).normal(0, SPREAD, 9999), np.linspace(0, 1, 21))
)
ALL, NONE = (replace(HEAD, quantiles=np.full(2, limit)) for limit in (1e9, -1e9))


def world(head=HEAD, decoder=None, **options):
    (decoder := decoder or Hashing()).keep_states()
    return World(decoder, policy=Fixed(6), lossy=True, head=head, **options)


def asking(rule, seed=0, **settings):
    return request(seed, mode="lockstep", rule=rule, **{"max_tokens": 120} | settings)


def relaxed(record):
    return sum(commit.relaxed for _, commit in record.commits)


def strays(asked, tokens):
    """(prefix, token, the target's pick) wherever the two differ."""
    for index, token in enumerate(tokens):
        prefix = [*asked.prompt_token_ids, *tokens[:index]]
        ours = pick(Hashing().logits(key_of(prefix)), History(asked.sampling, len(asked.prompt_token_ids), prefix))
        if ours != token:
            yield prefix, token, ours


@pytest.mark.parametrize(("rule", "temperature"), [("margin", 0), ("margin", 0.7), ("wisv", 0.7), ("wisv-full", 0)])
def test_a_reply_counts_exactly_the_tokens_that_the_target_did_not_pick(rule, temperature):
    asked = asking(rule, temperature=temperature)
    record = world().reply(asked, guesser(), "3g")
    assert len(record.tokens) == 120
    assert relaxed(record) == len(list(strays(asked, record.tokens))) > 2


def test_the_margin_rule_lets_only_near_ties_stand():
    asked = asking("margin", temperature=0, max_tokens=400)
    for prefix, token, ours in strays(asked, world().reply(asked, guesser(), "satellite").tokens):
        logits = Hashing().logits(key_of(prefix))
        chances = np.exp(logits) / np.exp(logits).sum()
        assert logits[ours] - logits[token] <= -2.5 * chances @ np.log(chances)


@pytest.mark.parametrize("rule", ["wisv", "wisv-full"])
def test_a_head_reads_the_state_that_the_token_was_drawn_from(rule):
    asked, head = asking(rule), replace(HEAD, quantiles=np.zeros(2))
    found = list(strays(asked, world(head).reply(asked, guesser()).tokens))
    assert len(found) > 5
    assert all(guesser().logits(key_of(prefix))[0] <= 0.01 for prefix, _, _ in found)


def test_a_head_reads_the_target_s_state_after_the_token():
    asked, head = asking("wisv"), Head(np.eye(6)[2], np.zeros(4), np.zeros(2))
    found = list(strays(asked, world(head).reply(asked, guesser()).tokens))
    assert len(found) > 5
    assert all(Hashing().logits(key_of([*prefix, token]))[0] <= 0 for prefix, token, _ in found)


@pytest.mark.parametrize("rule", ["wisv", "wisv-full"])
def test_a_head_that_passes_nothing_gives_the_exact_text(rule):
    assert world(NONE).reply(asking(rule), guesser()).tokens == plain(Hashing(), asking(rule))


@pytest.mark.parametrize("rule", ["margin", "wisv"])
def test_a_worse_link_relaxes_more(rule):
    links = "rtt=1ms", "rtt=40ms", "rtt=600ms"
    counts = [relaxed(world().reply(asking(rule, max_tokens=500, temperature=0), guesser(), each)) for each in links]
    assert 1.2 * counts[0] < counts[1] < counts[2]
    assert link_badness(0.05, 0) == link_badness(0, 160_000) == 0.5


def test_asking_on_a_mismatch_uploads_less_and_waits_more():
    wide = replace(HEAD, drafter_weights=np.eye(16)[0], quantiles=np.zeros(2))

    class Wide(Hashing):
        def keep_states(self):
            self.state_size = 16

    asked, full = (world(wide).reply(asking(rule), Wide(error=0.5), "rtt=100ms") for rule in ("wisv", "wisv-full"))
    assert asked.tokens == full.tokens
    assert asked.uplink_bytes < 0.7 * full.uplink_bytes
    assert asked.commits[-1][0] > full.commits[-1][0] + 0.5


@pytest.mark.parametrize("rule", ["margin", "wisv-full"])
def test_nothing_is_picked_past_a_rejected_mismatch(rule, monkeypatch):
    picks, real = [], Logits.pick
    monkeypatch.setattr(Logits, "pick", lambda *arguments: picks.append(1) or real(*arguments))
    assert len(world().reply(asking(rule), guesser()).tokens) == len(picks) == 120


def test_an_end_token_is_neither_let_in_nor_left_out():
    vocabulary = Vocabulary(LETTERS, LETTERS, frozenset([3]))
    for seed in range(20):
        tokens = world(ALL, vocabulary=vocabulary).reply(asked := asking("wisv", seed), guesser(4)).tokens
        assert all(3 not in (token, ours) for _, token, ours in strays(asked, tokens))


def test_held_drafts_share_a_small_cache_with_other_replies_and_leak_nothing():
    shared = world(NONE, Hashing(cache_tokens=230), context=150)
    asked = [asking("wisv", seed, max_tokens=90) if seed % 3 else request(seed, max_tokens=90) for seed in range(8)]
    phones = [shared.phone(guesser(), f"rtt={20 + 40 * seed}ms") for seed in range(8)]
    records = [
        phone.ask(replace(each, credential=b"a" * (each.sampling.seed % 2)))
        for phone, each in zip(phones, asked, strict=True)
    ]
    shared.clock.run()
    assert shared.verifier.counts.preempted
    assert [record.tokens for record in records] == [plain(Hashing(), each) for each in asked]


@pytest.mark.parametrize(
    ("options", "rule", "words"),
    [({}, "margin", "serve with --lossy"), ({"lossy": True}, "wisv-full", "--wisv-head FILE")],
)
def test_the_operator_must_allow_it(options, rule, words):
    refusal = World(**options).reply(asking(rule), guesser()).refusal
    assert refusal.status == "UNIMPLEMENTED"
    assert words in str(refusal)


def test_a_request_that_does_not_ask_stays_exact():
    for asked in asking("coupled"), request():
        assert world(ALL).reply(asked, guesser()).tokens == plain(Hashing(), asked)


@pytest.mark.parametrize("settings", [{"mode": "stream"}, {"logprobs": 0}, {"json_schema": "{}"}])
def test_what_needs_exact_text_is_refused(settings):
    with pytest.raises(UsageError, match="the margin rule"):
        replace(asking("margin"), **settings)


def held():
    """A verifier that has asked for the states of a draft whose two tokens are wrong."""
    one, asked = world(ALL), asking("wisv", temperature=0)
    verifier, position = one.verifier, len(asked.prompt_token_ids) + 1
    verifier.receive(0, asked, 0)
    verifier.finish(one.run(verifier.begin(0)), 0)
    prefix = [*asked.prompt_token_ids, *plain(Hashing(), asked)[:1]]
    for _ in range(2):
        prefix.append(int(Hashing().logits(key_of(prefix)).argmin()))
    verifier.receive(0, Draft(position, tuple(prefix[-2:])), 0)
    assert verifier.finish(one.run(verifier.begin(0)), 0)[-1] == (0, Mismatches(position, (0, 1)))
    return verifier, position


@pytest.mark.parametrize(
    ("states", "words"),
    [([bytes(8)], "one for each"), ([bytes(7)] * 2, "head reads 4"), ([b"\xff" * 8] * 2, "not finite")],
)
def test_bad_states_end_the_reply_with_the_reason(states, words):
    verifier, position = held()
    ((_, refusal),) = verifier.receive(0, States(position, tuple(states)), 0)
    assert isinstance(refusal, Refusal)
    assert words in str(refusal)


def test_a_mismatch_with_no_state_is_rejected_and_silence_times_out():
    verifier, position = held()
    ((_, commit),) = verifier.receive(0, States(position, (bytes(8), b"")), 0)
    assert (commit.accepted, commit.relaxed, len(commit.tokens)) == (1, 1, 2)
    assert held()[0].expire(60)[0][1].status == "DEADLINE_EXCEEDED"


def test_the_messages_cross_the_wire():
    for message in Draft(3, (1, 2), (), (b"ab", b"")), States(3, (b"ab",)), asking("wisv-full"):
        assert codec.decode_up(codec.encode_up(message)) == message
    assert "lossy" in codec.encode_up(asking("margin")).open.features
    for message in Mismatches(3, (0, 4)), Commit(3, (1, 2), "", 1, relaxed=1):
        assert codec.decode_down(codec.encode_down(message)) == message


def test_a_head_s_file_opens_again_and_only_for_its_target(tmp_path):
    save_head(path := tmp_path / "head.json", replace(HEAD, target=b"ours", questions=("a",)))
    head = read_head(path)
    assert (head.drafter_weights.tolist(), head.questions) == ([1, 0, 0, 0], ("a",))
    check_fit(head, b"ours", 4)
    with pytest.raises(UsageError, match="another target"):
        check_fit(head, b"theirs", 4)
    for damaged in path.read_text()[:-9], path.read_text().replace("1.0", "NaN"), "[]":
        path.write_text(damaged)
        with pytest.raises(UsageError, match="wisv train"):
            read_head(path)


def test_a_preempted_reply_leaves_none_of_its_held_draft_for_reuse():
    allocator = KVCacheManager(cache_tokens=100, sequences=4, max_running=4)
    tokens = [1, 2, 3, 4]
    earlier, preempted = allocator.admit(PrefixKey(b"a"), list(tokens)), allocator.admit(PrefixKey(b"a"), tokens)
    earlier.cached, preempted.cached = 3, len(tokens) + 3
    allocator.release(earlier)
    allocator.release(preempted)
    # It goes on in the other slot, and commits other tokens than those drafted.
    assert allocator.admit(PrefixKey(b"a"), tokens) is earlier
    tokens += [5, 6, 7]
    assert allocator.admit(PrefixKey(b"a"), [*tokens, 8]).cached == 4
