"""Stream mode pays on a good link and costs nothing on a bad one: speed against no drafter, in virtual time."""

from functools import cache

import numpy as np
import pytest

from edgespec.core.cost import CostCurve
from edgespec.models.drafter import DecoderDrafter
from edgespec.schedulers.baselines import Fixed, ServerOnly
from edgespec.verifier.planner import Planner
from edgespec.wire.link import parse_link
from tests.fakes import DRAFTER_CURVE, Hashing, Scripted, World, guesser, plain, request

LONG = request(max_tokens=600)


@cache
def without_a_drafter(asked, link):
    return World().reply(asked, None, link)


def speedup(model, link="rtt=20ms", asked=LONG, **options):
    """Returns the reply's speed over that with no drafter, and its record."""
    drafted = World().reply(asked, model, link, **options)
    baseline = without_a_drafter(asked, link)
    assert drafted.tokens == baseline.tokens
    return drafted.tokens_per_s / baseline.tokens_per_s, drafted


def long(*values):
    """Marks a case that only `make test-long` runs."""
    return pytest.param(*values, marks=[pytest.mark.long, pytest.mark.timeout(300)])


def busy_share(record):
    return record.busy_s / (record.commits[-1][0] - record.asked_at)


@pytest.mark.parametrize(
    ("link", "least"), [long("rtt=4ms", 1.6), ("rtt=20ms", 1.5), long("rtt=50ms", 1.3), long("rtt=150ms", 1.1)]
)
def test_a_fair_drafter_pays_with_few_bytes(link, least):
    ratio, record = speedup(guesser(), link)
    assert ratio > least
    assert record.uplink_bytes < 300 * len(record.tokens)


@pytest.mark.parametrize(
    ("link", "lookup"),
    [
        long("rtt=20ms,up=32kbit", False),
        long("rtt=20ms,up=32kbit", True),
        ("rtt=20ms,up=2kbit", False),
        long("rtt=20ms,up=2kbit", True),
        long("3g", False),
        long("3g", True),
        ("satellite", False),
        long("satellite", True),
        long("rtt=80ms,loss=20%", False),
        ("rtt=80ms,loss=20%", True),
    ],
)
def test_a_bad_link_costs_nothing(link, lookup):
    assert speedup(guesser(), link, lookup=lookup)[0] >= 0.97


def test_hints_do_not_pile_up_on_a_thin_uplink():
    assert speedup(guesser(), "rtt=20ms,up=32kbit")[0] > 1.25


class Stalled:
    """Holds all that is sent from 3 s until 8 s."""

    def __init__(self, pipe):
        self.pipe = pipe

    def arrival(self, size_bytes, now):
        return self.pipe.arrival(size_bytes, 8.0 if 3 <= now < 8 else now)


def test_a_stall_costs_nothing_and_drafting_comes_back():
    def run(model):
        return World().reply(LONG, model, pipes=tuple(map(Stalled, parse_link("rtt=20ms").pipes(0))))

    drafted = run(guesser())
    baseline = run(None)
    assert drafted.tokens == baseline.tokens
    assert drafted.tokens_per_s >= 0.97 * baseline.tokens_per_s
    assert sum(len(commit.tokens) for at, commit in drafted.commits if 9 <= at < 11) > 1.3 * 2 / 0.034


def test_a_drafter_ten_times_slower_than_the_server_rests():
    ratio, record = speedup(guesser(), curve=CostCurve({1: 0.34, 4: 0.4, 128: 6}))
    assert ratio >= 0.97
    assert busy_share(record) < 0.1


class Wrong(Hashing):
    """A draft model that is sure of the target's least likely token."""

    def logits(self, key):
        logits = super().logits(key)
        return 50.0 * (logits == logits.min())


@pytest.mark.parametrize("max_tokens", [long(150), 600])
def test_a_drafter_that_is_always_wrong_costs_under_three_percent(max_tokens):
    ratio, record = speedup(Wrong(), asked=request(max_tokens=max_tokens))
    assert ratio >= 0.97
    if max_tokens == 600:
        assert busy_share(record) < 0.2


def test_a_mapped_drafter_that_adds_nothing_to_the_servers_lookup_rests():
    text = np.random.default_rng(0).integers(16, size=150).tolist()
    world = World(Scripted(script=tuple(text * 10)))
    phone = world.phone(Wrong())
    record = phone.ask(request(prompt=text, max_tokens=1300, no_lookup=False))
    phone._reply.proposer.attach_model(2048, scores_trees=True, is_mapped=True)
    world.clock.run()
    assert record.accepted > 1000
    assert phone.stats.effort.resting


@pytest.mark.parametrize("users", [2, long(8), 24])
def test_a_full_server_loses_nothing_to_drafting(users):
    def seconds(model):
        world = World(Hashing(cache_tokens=8192, sequences=96))
        records = [world.phone(model()).ask(request(seed, max_tokens=100)) for seed in range(users)]
        world.clock.run()
        return max(record.commits[-1][0] for record in records)

    assert seconds(lambda: None) / seconds(guesser) >= 0.97


def test_lookup_alone_speeds_up_text_that_repeats():
    class Looping(Hashing):
        def decode(self, tokens, *rest):
            super().decode(tokens, *rest)
            return 50 * np.eye(16, dtype=np.float32)[(np.array(tokens)[rest[-1]] + 1) % 16]

    record = World(Looping()).reply(request(prompt=[*range(16), 0], max_tokens=200), lookup=True)
    assert record.tokens == [(1 + index) % 16 for index in range(200)]
    assert record.tokens_per_s > 2 / 0.034


def test_a_drafter_with_128_padding_rows_works_and_never_drafts_one():
    class Padded(Hashing):
        def logits(self, key):
            return np.concatenate([Hashing(error=1).logits(key), np.full(128, 99)])

    record = World().reply(request(), Padded(vocabulary_size=16 + 128))
    assert record.tokens == plain(Hashing(), request())
    assert record.accepted > 15


def test_padding_inside_the_targets_vocabulary_is_never_drafted():
    world = World()
    world.reply(request(max_tokens=200), guesser(), padding=[3, 4])
    drafted = {branch.token for batch in world.batches for tree in batch.trees for branch in tree.branches}
    assert drafted == set(range(16)) - {3, 4}


def test_a_drafter_with_fewer_tokens_than_the_target_works():
    record = World().reply(request(), guesser(vocabulary_size=12))
    assert record.tokens == plain(Hashing(), request())


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_a_plan_of_no_draft_rests_the_drafter(mode):
    record = World(policy=ServerOnly()).reply(request(mode=mode), guesser(), lookup=True)
    assert (len(record.tokens), record.accepted, record.busy_s) == (60, 0, 0)


def test_hints_are_paced_to_the_plans_rate():
    asked = request(max_tokens=200)
    record = World(planner=Planner(Fixed(), uplink_bps=8000)).reply(asked, guesser(), curve=DRAFTER_CURVE)
    assert 4000 < 8 * record.uplink_bytes / record.commits[-1][0] < 8800


def test_lookup_on_the_server_speeds_a_quotation_for_a_device_with_no_drafter():
    text = np.random.default_rng(0).integers(16, size=150).tolist()
    plainly, helped = (
        World(Scripted(script=(*text, *text))).reply(request(prompt=text, max_tokens=140, no_lookup=off), None, "3g")
        for off in (True, False)
    )
    assert plainly.tokens == helped.tokens == text[:140]
    assert plainly.accepted == 0
    assert helped.tokens_per_s > 2.5 * plainly.tokens_per_s


def test_lookup_on_the_server_costs_little_where_nothing_repeats():
    plainly, tried = (World().reply(request(max_tokens=600, no_lookup=off), None) for off in (True, False))
    assert plainly.tokens == tried.tokens
    assert tried.tokens_per_s > 0.97 * plainly.tokens_per_s


def test_the_model_rests_while_lookup_is_winning():
    text = np.random.default_rng(0).integers(16, size=300).tolist()
    script = (*text, *text)
    asked = request(prompt=text, max_tokens=290)
    model_only, both = (
        World(Scripted(script=script)).reply(asked, Scripted(script=script), lookup=lookup) for lookup in (False, True)
    )
    assert both.tokens == text[:290]
    assert both.tokens_per_s > 0.97 * model_only.tokens_per_s
    assert both.busy_s < 0.6 * model_only.busy_s


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_every_pass_names_the_replys_adapter(mode, monkeypatch):
    run = DecoderDrafter.run
    named = set()

    def recording_run(drafter, batch):
        named.add(batch.lora)
        return run(drafter, batch)

    monkeypatch.setattr(DecoderDrafter, "run", recording_run)
    World(loras=("legal",)).reply(request(max_tokens=20, mode=mode, lora="legal"), guesser())
    assert named == {"legal"}
