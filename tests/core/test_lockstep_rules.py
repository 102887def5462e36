"""Lockstep gives the target's distribution: the device's real draws, the real rules, and five tokens."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy import stats

from edgespec.core import lockstep_rules
from edgespec.core.interfaces import Candidates
from edgespec.core.messages import Draft, Plan, Weights
from edgespec.core.sampling import History, Sampling, pick
from edgespec.drafting.lockstep_round import LockstepRound

# The chance of each token, by the one before it.
TARGET, DRAFTER = np.random.default_rng(3).dirichlet([1.5] * 5, (2, 5))
DRAFTER = (DRAFTER + TARGET) / 2
# It uploads three weights of five, and stops early after some tokens and not after others.
PLAN = Plan(3, probability_floor=0.1, entropy_threshold=0.95, entropy_limit=0.25)
LENGTH = 40


def biased(draft, target, rng):
    """A wrong rule: it draws a rejected token again from the target, and not from the residual."""
    kept = lockstep_rules.rejection(draft, target, rng)[:-1]
    return [*kept, lockstep_rules.draw(target(len(kept)), rng)]


def run(rule, seed, rng, lengths):
    history = History(Sampling(seed, 1.0), 1, [0])
    while len(history.tokens) <= LENGTH:
        round_ = LockstepRound(history, 99, PLAN, "rejection" if callable(rule) else rule, rng)
        while not round_.complete:
            chances = DRAFTER[[*history.tokens, *round_.tokens][-1]]
            ids = np.sort(np.argsort(-chances)[:3]).astype(np.uint32)
            round_.extend(Candidates(ids, np.log(chances[ids])))
        draft = round_.draft()
        lengths[len(draft.tokens)] += 1
        if rule == "coupled":
            for guess in [*draft.tokens, None]:
                history.tokens.append(pick(np.log(TARGET[history.tokens[-1]]), history))
                if history.tokens[-1] != guess:
                    break
        else:
            before = [history.tokens[-1], *draft.tokens]
            history.tokens += lockstep_rules.RULES.get(rule, rule)(
                draft, lambda i, before=before: TARGET[before[i]], rng
            )
    return history.tokens[: LENGTH + 1]


def agreement(rule, draws):
    """Returns the p-value of a chi-squared test of each token, given the two before it, against the target."""
    rng, lengths, counts = np.random.default_rng(0), Counter(), np.zeros((5, 5, 5))
    for seed in range(draws // LENGTH):
        tokens = run(rule, seed, rng, lengths)
        np.add.at(counts, (tokens[:-2], tokens[1:-1], tokens[2:]), 1)
    assert lengths[3] and lengths[1] + lengths[2]
    statistic = sum(
        stats.chisquare(counts[a, b], counts[a, b].sum() * TARGET[b]).statistic for a, b in product(range(5), repeat=2)
    )
    return stats.chi2.sf(statistic, 25 * 4)


@pytest.mark.parametrize("draws", [20_000, pytest.param(200_000, marks=pytest.mark.long)])
# In the quick tests, `coupled` is shown to give the very tokens of plain decoding (tests/verifier).
@pytest.mark.parametrize("rule", ["rejection", "block", pytest.param("coupled", marks=pytest.mark.long)])
def test_each_rule_gives_the_targets_distribution(rule, draws):
    assert agreement(rule, draws) > 0.001


def test_a_biased_rule_fails_the_same_test():
    assert agreement(biased, 20_000) < 1e-9


@pytest.mark.parametrize(("rule", "expected"), [("rejection", 10 / 9), ("block", 11 / 9)])
def test_the_mean_accepted_length_is_the_closed_forms(rule, expected):
    """Two drafted tokens, with q = (2/3, 1/3) and p = (1/3, 2/3)."""
    rng, weights, p = np.random.default_rng(0), Weights((0, 1), (2, 1)), np.array([1 / 3, 2 / 3])
    drafts = [Draft(0, tuple(tokens), (weights,) * 2) for tokens in rng.choice(2, (20_000, 2), p=p[::-1]).tolist()]
    accepted = [len(lockstep_rules.RULES[rule](draft, lambda _: p, rng)) - 1 for draft in drafts]
    assert np.mean(accepted) == pytest.approx(expected, abs=0.02)
