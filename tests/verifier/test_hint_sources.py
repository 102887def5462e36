"""How the verifier merges its sources of hints, and how it prices their rows."""

import pytest

from edgespec.core.cost import CostCurve
from edgespec.core.hints import HintTable
from edgespec.core.messages import Hint, Hints
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.verifier.device_hints import DeviceHints
from tests.fakes import Scripted, World, request

CYCLE = [1, 2, 3, 4, 5, 6, 7]
PROMPT = CYCLE * 4
REPLY = CYCLE * 9


def merged(*offers):
    sources = [DeviceHints(0) for _ in offers]
    for source, chances in zip(sources, offers, strict=True):
        source.add(Hint(0, PROMPT_KEY, token, chance) for token, chance in chances.items())
    return HintTable(sources).children((), PROMPT_KEY)


def test_sources_that_disagree_share_the_chance_as_if_only_one_could_be_right():
    # The first alone is right with 0.8 * 0.5, the second alone with 0.2 * 0.5, and neither with 0.2 * 0.5.
    expected = {1: 0.4 / 0.6, 2: 0.1 / 0.6}
    assert merged({1: 0.8}, {2: 0.5}) == merged({2: 0.5}, {1: 0.8}) == pytest.approx(expected)


def test_sources_that_agree_give_the_higher_chance_and_a_hopeless_one_changes_nothing():
    assert merged({1: 0.6}, {1: 0.9}) == pytest.approx({1: 0.9})
    assert merged({1: 0.6, 2: 0.3}, {3: 0.0}) == pytest.approx({1: 0.6, 2: 0.3, 3: 0.0})


def hints_along(tokens, hinted_token, probability, source=0):
    """Returns a hint at each position of the true text, for the token that `hinted_token` makes of the true one."""
    hints = []
    key = PROMPT_KEY
    for position, token in enumerate(tokens, len(PROMPT)):
        hints.append(Hint(position, key, hinted_token(token), probability, source))
        key = child_key(key, token)
    return Hints(tuple(hints))


def repetitive_reply(messages):
    """Returns the world in which a reply that prompt lookup predicts has run, with these messages from its device."""
    world = World(Scripted(script=(*PROMPT, *REPLY)))
    call = world.server.call(lambda message: None)
    for message in [request(prompt=PROMPT, max_tokens=len(REPLY), no_lookup=False), *messages]:
        call(message)
    world.clock.run()
    assert world.verifier.counts.tokens == len(REPLY)
    return world


@pytest.mark.parametrize(("probability", "sources", "slack"), [(0, 1, 1), (0.3, 1, 1.05), (1, 1, 1.05), (1, 8, 1.3)])
def test_a_drafter_that_is_always_wrong_costs_only_the_few_tokens_that_expose_it(probability, sources, slack):
    wrong = [hints_along(REPLY, lambda _, source=source: 8 + source, probability, source) for source in range(sources)]
    alone = repetitive_reply([])
    assert len(alone.batches) < len(REPLY) / 3
    assert repetitive_reply(wrong).clock.now <= slack * alone.clock.now


def test_a_draft_is_counted_for_each_tree_that_holds_hints():
    world = repetitive_reply([])
    sizes = [len(tree.branches) for batch in world.batches for tree in batch.trees]
    counts = world.verifier.counts
    assert 0 in sizes
    assert (counts.drafts, counts.drafted) == (len(sizes) - sizes.count(0), sum(sizes))


@pytest.mark.parametrize(("finish_s", "gets_rows"), [(0, False), (0.01, True)])
def test_the_time_between_forward_passes_makes_rows_cheaper(finish_s, gets_rows):
    # A hint with a chance of 0.3 pays for a row of 4 ms only if a step takes over 13 ms without it.
    curve = CostCurve({1: 0.010, 2: 0.014, 64: 0.3})
    world = World(Scripted(script=(*PROMPT, *REPLY)), curve=curve)
    verifier = world.verifier
    verifier.receive(0, request(prompt=PROMPT, max_tokens=len(REPLY)), 0)
    verifier.receive(0, hints_along(REPLY, lambda token: token, 0.3), 0)
    now = 0
    while batch := verifier.begin(now):
        now += batch.seconds(curve)
        verifier.finish(world.run(batch), now)
        now += finish_s
    assert bool(verifier.counts.drafted) == gets_rows
