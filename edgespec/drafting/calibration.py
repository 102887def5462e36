"""Turns a draft model's scores into the chance that the target picks each token, and learns that from commits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec.core.interfaces import Match
from edgespec.core.ngram import MatchHitRates, match_kind
from edgespec.core.sampling import Floats

# The starting values were fitted on SmolLM2-135M drafting for SmolLM2-1.7B. There is one bonus for each kind of match.
_SHARPNESS = 1.05
_MISS_LOGIT = -2.95
_LOOKUP_BONUS = (0.43, 0.84, 0.13, 0.29, 0.02, 0.5, 0.0, 0.4, 0.5, 1.0, 2.0, 3.0)
_LEARNING_RATE = 0.02


class Agreement(NamedTuple):
    """Says that prompt lookup's guess is one of the draft model's candidates, and which one."""

    candidate: int
    match: Match


class Scores(NamedTuple):
    """The draft model's candidates after one node, and how far the score of each trails the best."""

    ids: list[int]
    gaps: Floats
    agreement: Agreement | None


class Calibration:
    """A small logistic model: chance = softmax(sharpness * gap + a bonus if prompt lookup agrees).

    The softmax has one more class, a miss, for when the target picks none of the candidates. Each committed token is a
    label, and gives one step of gradient ascent on the likelihood.
    """

    def __init__(self) -> None:
        self._sharpness = _SHARPNESS
        self._miss_logit = _MISS_LOGIT
        self._lookup_bonus = list(_LOOKUP_BONUS)
        # Gives the chance of a guess from prompt lookup that the draft model has not scored.
        self.lookup = MatchHitRates()

    def chances(self, gaps: Floats, agreements: Sequence[Agreement | None]) -> Floats:
        """Returns the chance of each candidate. `gaps` has one row for each node, and `agreements` one entry."""
        weights: Floats = np.exp(self._sharpness * gaps)
        for row, agreement in enumerate(agreements):
            if agreement:
                weights[row, agreement.candidate] *= math.exp(self._lookup_bonus[match_kind(agreement.match)])
        weights /= weights.sum(1, keepdims=True) + math.exp(self._miss_logit)
        return weights

    def learn(self, scores: Scores, token: int) -> Floats:
        """Learns that the target picked `token`. Returns the candidates' chances from before the update."""
        agreement = scores.agreement
        chances: Floats = self.chances(scores.gaps[None], [agreement])[0]
        errors = -chances
        if token in scores.ids:
            errors[scores.ids.index(token)] += 1
        gradient = min(3.0, max(-3.0, float(errors @ scores.gaps)))
        self._sharpness = min(10.0, max(0.05, self._sharpness + _LEARNING_RATE * gradient))
        self._miss_logit -= 4 * _LEARNING_RATE * float(errors.sum())
        if agreement:
            self._lookup_bonus[match_kind(agreement.match)] += 4 * _LEARNING_RATE * float(errors[agreement.candidate])
        return chances
