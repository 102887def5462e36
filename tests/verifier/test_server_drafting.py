"""The server's own draft model: that it never changes the text, and that it runs only where it pays."""

from collections import Counter

import pytest

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Commit, Plan
from edgespec.schedulers.baselines import Fixed, ServerOnly
from edgespec.verifier.draft_passes import SLOTS
from tests.fakes import FLAT_CURVE, Hashing, Recurrent, Scripted, World, guesser, plain, request, server_guesser

CYCLE = [1, 2, 3, 4, 5, 6, 7]
QUICK = CostCurve({1: 0.001, 128: 0.004})


def drafted_request(seed=0, **settings):
    return request(seed, no_lookup=False, **settings)


def drafting_world(error=1.2, decoder=None, **options):
    return World(decoder, draft_model=server_guesser(error), **{"lookup": False} | options)


def sources(record):
    return Counter(source for _, commit in record.commits for source in commit.sources)


def run_together(world, requests):
    records = [world.phone().ask(asked) for asked in requests]
    world.clock.run()
    return records


def run_in_turn(world, requests):
    return [world.reply(asked) for asked in requests]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.3, "sampling": {"top_k": 5, "frequency_penalty": 0.5}},
        {"prompt": [3, 1, 4, 1, 5] * 60},
        {"max_tokens": 600},
    ],
)
def test_a_plain_client_gets_the_targets_own_text_whatever_the_window_holds(settings):
    asked = drafted_request(**settings)
    world = drafting_world(lookup=True)
    assert world.reply(asked).tokens == plain(Hashing(), asked)
    assert world.verifier.counts.passes


def test_a_plain_client_is_faster_and_is_told_who_drafted():
    world = drafting_world(error=0)
    record = world.reply(drafted_request(max_tokens=200))
    # A chain of three perfect guesses gives 4 tokens for a step of 47 ms and three passes of 5, against 1 for 34 ms.
    assert record.tokens_per_s > 0.8 * 4 / 0.062 > 1.7 * World().reply(request(max_tokens=200)).tokens_per_s
    assert sources(record) == world.verifier.counts.accepted_by_source == {"server_model": record.accepted}


def test_the_first_token_does_not_wait_for_the_draft_model():
    first_commit_at = [world.reply(drafted_request()).commits[0][0] for world in (drafting_world(), World())]
    assert first_commit_at[0] == first_commit_at[1]


def test_no_pass_runs_while_a_newcomer_is_prefilled():
    world = drafting_world()
    world.phone().ask(drafted_request(max_tokens=400))
    world.clock.run(0.5)
    newcomer = world.phone(link="rtt=0ms").ask(drafted_request(1, prompt=[2] * 500))
    world.clock.run(0.6)
    passes = world.verifier.counts.passes
    assert passes
    while not newcomer.commits:
        assert world.verifier.counts.passes == passes
        world.clock.run(world.clock.now + 0.001)


def test_one_pass_scores_all_replies_and_those_beyond_the_slots_do_without():
    requests = [drafted_request(seed, max_tokens=30) for seed in range(SLOTS + 3)]
    world = drafting_world(curve=CostCurve({1: 0.3, 128: 0.3}), decoder=Hashing(sequences=96))
    sizes = []
    run = world.drafter.run
    world.drafter.run = lambda drafts: sizes.append(len(drafts)) or run(drafts)
    assert [record.tokens for record in run_together(world, requests)] == [plain(Hashing(), each) for each in requests]
    assert max(sizes) == SLOTS


@pytest.mark.parametrize(
    ("error", "users", "max_tokens", "draft_curve"),
    [
        pytest.param(1.2, 8, 60, None, id="rows are dear"),
        pytest.param(30, 1, 100, None, id="the draft model is useless"),
        pytest.param(1.2, 1, 3, None, id="replies are short"),
        pytest.param(1.2, 1, 60, CostCurve({1: 0.034, 128: 0.9}), id="the draft model is as slow as the target"),
    ],
)
def test_drafting_costs_under_three_percent_where_it_cannot_pay(error, users, max_tokens, draft_curve):
    def seconds(world):
        for turn in range(8 // users):
            run_together(world, [drafted_request(turn + user, max_tokens=max_tokens) for user in range(users)])
        return world.clock.now

    options = {"draft_curve": draft_curve} if draft_curve else {}
    assert seconds(World(lookup=False)) >= 0.97 * seconds(drafting_world(error, **options))


def test_a_draft_model_that_has_been_useless_is_tried_again_and_recovers():
    world = drafting_world(30)
    run_in_turn(world, [drafted_request(seed, max_tokens=100) for seed in range(4)])
    world.drafter._scorer._decoder.error = 0.5
    *_, last = run_in_turn(world, [drafted_request(seed, max_tokens=100) for seed in range(6)])
    assert last.accepted > 50


def test_a_draft_model_that_gives_nans_changes_nothing():
    asked = drafted_request()
    assert drafting_world(float("nan")).reply(asked).tokens == plain(Hashing(), asked)


def test_a_slot_keeps_nothing_of_one_reply_for_the_next():
    world = drafting_world()
    decoder = world.drafter._scorer._decoder
    first_positions = []
    decode = decoder.decode
    decoder.decode = lambda *rows: first_positions.append(rows[1][0]) or decode(*rows)
    run_in_turn(world, [drafted_request(prompt=CYCLE * 3)] * 2)
    assert first_positions.count(0) == 2


def test_a_device_on_a_quick_link_saves_the_server_passes():
    def passes(model):
        world = drafting_world()
        record = world.reply(drafted_request(max_tokens=200), model, "rtt=5ms")
        return world.verifier.counts.passes, sources(record)

    alone, _ = passes(None)
    helped, drafters = passes(guesser())
    assert helped < 0.7 * alone
    assert drafters["device"] > drafters["server_model"]


@pytest.mark.parametrize(
    ("server_drafts", "link", "rests"),
    [(True, "rtt=200ms", True), (False, "rtt=200ms", False), (True, "rtt=20ms", False)],
)
def test_a_device_rests_if_its_hints_are_late_and_the_server_drafts(server_drafts, link, rests):
    world = drafting_world() if server_drafts else World()
    phone = world.phone(guesser(), link)
    record = phone.ask(drafted_request(max_tokens=300))
    world.clock.run(3)
    assert (phone.device.plan.draft_length == 0) == rests
    passes = world.verifier.counts.passes
    world.clock.run()
    assert (world.verifier.counts.passes > passes) == server_drafts
    assert len(record.tokens) == 300


def test_a_late_device_goes_on_drafting_if_the_servers_draft_model_has_no_slot_for_it():
    world = drafting_world(curve=CostCurve({1: 0.03, 128: 0.03}), decoder=Hashing(sequences=96), draft_curve=QUICK)
    for seed in range(SLOTS):
        world.phone().ask(drafted_request(seed, max_tokens=200))
    world.clock.run(0.3)
    phone = world.phone(guesser(), "rtt=150ms")
    record = phone.ask(drafted_request(max_tokens=200))
    world.clock.run(1.5)
    assert phone.device.plan.draft_length
    assert sources(record).keys() == {"device"}


def test_a_resting_device_drafts_again_while_a_long_prefill_keeps_the_server_from_it():
    world = drafting_world(context=4096)
    phone = world.phone(guesser(), "rtt=200ms")
    phone.ask(drafted_request(max_tokens=900))
    world.clock.run(3)
    assert not phone.device.plan.draft_length
    world.phone().ask(request(prompt=[2] * 2000))
    world.clock.run(6)
    assert phone.device.plan.draft_length


def test_where_lookup_is_sure_the_draft_model_does_not_run():
    world = drafting_world(decoder=Scripted(script=tuple(CYCLE * 20)), lookup=True)
    record = world.reply(drafted_request(prompt=CYCLE * 6, max_tokens=80))
    assert sources(record).keys() == {"server_lookup"}
    assert not world.verifier.counts.passes


def test_a_lookup_chain_is_as_long_as_its_rows_pay():
    world = World(Scripted(script=tuple(CYCLE * 20)), curve=FLAT_CURVE)
    record = world.reply(drafted_request(prompt=CYCLE * 6, max_tokens=90))
    assert max(commit.accepted for _, commit in record.commits) > 40


class ServerAlone:
    def plan(self, state, observations):
        return None, dict.fromkeys(observations.devices, Plan(0, server_drafts=True))


@pytest.mark.parametrize(
    ("policy", "settings", "drafts"),
    [
        (Fixed(), {}, True),
        (ServerAlone(), {}, True),
        (ServerOnly(), {}, False),
        (Fixed(), {"no_lookup": True}, False),
        (Fixed(), {"mode": "lockstep"}, False),
    ],
)
def test_the_policy_and_the_request_can_each_stop_the_server_from_drafting(policy, settings, drafts):
    world = drafting_world(policy=policy)
    world.reply(request(**{"no_lookup": False} | settings))
    assert bool(world.verifier.counts.passes) == drafts


def test_a_recurrent_target_gets_chains_that_it_can_roll_back():
    asked = drafted_request()
    record = drafting_world(decoder=Recurrent(), max_rollback_tokens=2).reply(asked)
    assert record.tokens == plain(Hashing(), asked)
    assert max(commit.accepted for _, commit in record.commits) == 2


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_a_long_prompt_takes_little_longer_beside_a_reader_who_keeps_five_tokens_a_second(has_draft_model):
    def prefill(with_reader):
        world = drafting_world() if has_draft_model else World()
        reader = []
        if with_reader:
            world.server.call(lambda message: reader.append((world.clock.now, message)))(
                drafted_request(max_tokens=900)
            )
        world.clock.run(1)
        newcomer = world.reply(request(prompt=[2] * 2000, max_tokens=1), link="rtt=0ms")
        ended_at = newcomer.commits[0][0]
        commits = [message for at, message in reader if isinstance(message, Commit) and 1 < at <= ended_at]
        return ended_at - 1, sum(len(commit.tokens) for commit in commits)

    wait_s, tokens_read = prefill(with_reader=True)
    assert wait_s < 1.5 * prefill(with_reader=False)[0]
    assert tokens_read / wait_s >= 5
