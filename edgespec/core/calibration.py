"""Turns a draft model's scores into the chance that the target picks each token, and learns that from commits."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgespec.core.hints import Path
from edgespec.core.interfaces import Candidates, Match
from edgespec.core.ngram import MatchHitRates, match_kind
from edgespec.core.noise import Ids, gumbel, hash32
from edgespec.core.sampling import Floats, History, apply_penalties, filtered_indices

# How many candidates to score where both sides share their noise. Noise rarely promotes one that ranks lower.
SHARED_NOISE_WIDTH = 48
# A candidate with a lower chance gets no node. The server would not give it a row even if its parent were certain.
MIN_CHANCE = 0.03
# A token that top-k, top-p or min-p cuts from the draft model's distribution may still pass the target's filters. So it
# stays a candidate, and trails by this many more logits.
_FILTERED_GAP = 1.5
# The counts behind a hit rate fade by this factor with each committed token.
_FADE = 0.995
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


def score_gaps(history: History, candidates: Mapping[Path, Candidates], ids: Ids) -> Floats:
    """Scores candidates as the target's sampler will, and returns how far each trails the best one of its path.

    `ids` is the ids of `candidates` as one array, with a row for each path.
    """
    sampling = history.sampling
    penalised = [apply_penalties(row.ids, row.logits, history, path) for path, row in candidates.items()]
    scores = np.array(penalised, np.float64)
    if not sampling.greedy:
        if sampling.filtered:
            for row in scores:
                row[filtered_indices(row, sampling)] += _FILTERED_GAP
        positions = np.array([[len(history.tokens) + len(path)] for path in candidates], np.uint32)
        scores += sampling.temperature * gumbel(hash32(sampling.seed, positions, ids))
    scores -= scores.max(1, keepdims=True)
    return scores


def find_agreement(tokens: list[int], match: Match | None) -> Agreement | None:
    if match and match.token in tokens:
        return Agreement(tokens.index(match.token), match)
    return None


class HitRate:
    """How often a drafter's best guess has lately been right. While it makes no guesses, the prior comes back."""

    def __init__(self) -> None:
        self._hits = 0.0
        self._guesses = 0.0

    def count(self, tokens: int, guesses: int, hits: int) -> None:
        """Counts `tokens` committed tokens. The drafter had a guess at `guesses` of them, and `hits` were right."""
        fade = _FADE**tokens
        self._guesses = fade * self._guesses + guesses
        self._hits = fade * self._hits + hits

    def estimate(self, prior: float, prior_guesses: int) -> float:
        return (self._hits + prior_guesses * prior) / (self._guesses + prior_guesses)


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
