"""Turns a drafter's scores into the chance that the target picks each token, and learns that from commits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec.core.interfaces import Match
from edgespec.core.ngram import MatchOdds, match_kind
from edgespec.core.sampling import Floats

# Starting values, fitted on SmolLM2-135M drafting for SmolLM2-1.7B. The bonus is by the kind of match.
_SHARPNESS = 1.05
_ELSEWHERE = -2.95
_LOOKUP_BONUS = (0.43, 0.84, 0.13, 0.29, 0.02, 0.5, 0.0, 0.4, 0.5, 1.0, 2.0, 3.0)
_LEARNING_RATE = 0.02

# The place among a node's candidates of the token that lookup found, and its match.
Agreement = tuple[int, Match]


class Scores(NamedTuple):
    """A node's candidates, with how far each one's score trails the best."""

    ids: list[int]
    gaps: Floats
    match: Agreement | None


class Calibration:
    """chance = softmax(sharpness * gap + bonus if lookup agrees), with one more class for "none of these".

    Each commit is a label, and gives one step of gradient ascent on the likelihood.
    """

    def __init__(self) -> None:
        self._sharpness = _SHARPNESS
        self._elsewhere = _ELSEWHERE
        self._bonus = list(_LOOKUP_BONUS)
        # For a match that no model has looked at.
        self.lookup = MatchOdds()

    def chances(self, gaps: Floats, matches: Sequence[Agreement | None]) -> Floats:
        """`gaps` has a row for each of `matches`."""
        weights: Floats = np.exp(self._sharpness * gaps)
        for row, match in enumerate(matches):
            if match:
                weights[row, match[0]] *= math.exp(self._bonus[match_kind(match[1])])
        weights /= weights.sum(1, keepdims=True) + math.exp(self._elsewhere)
        return weights

    def learn(self, scores: Scores, token: int) -> Floats:
        """Returns the chances as they were."""
        chances: Floats = self.chances(scores.gaps[None], [scores.match])[0]
        errors = -chances
        if token in scores.ids:
            errors[scores.ids.index(token)] += 1
        slope = min(3.0, max(-3.0, float(errors @ scores.gaps)))
        self._sharpness = min(10.0, max(0.05, self._sharpness + _LEARNING_RATE * slope))
        self._elsewhere -= 4 * _LEARNING_RATE * float(errors.sum())
        if scores.match:
            place, match = scores.match
            self._bonus[match_kind(match)] += 4 * _LEARNING_RATE * float(errors[place])
        return chances
