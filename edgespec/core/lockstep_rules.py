"""The acceptance rules of speculative sampling, for lockstep mode.

Each turns a draft into tokens that have exactly the target's distribution.

x_i is the i-th drafted token, q_i the distribution that it was drawn from, and p_i the target's at the same place.
`target(i)` gives p_i over the whole vocabulary, for i up to and including the draft's length.
"""

from collections.abc import Callable

import numpy as np

from edgespec.core.messages import Draft, Weights
from edgespec.core.sampling import Floats

Distributions = Callable[[int], Floats]


def rejection(draft: Draft, target: Distributions, rng: np.random.Generator) -> list[int]:
    """Standard speculative sampling, which accepts x_i with probability min(1, p_i(x_i) / q_i(x_i)).

    The first rejected token is replaced by one drawn from the residual, max(p_i - q_i, 0).
    """
    for index, (token, weights) in enumerate(zip(draft.tokens, draft.weights, strict=True)):
        p = target(index)
        if rng.random() * _draft_probability(weights, token) >= p[token]:
            return [*draft.tokens[:index], draw(_residual(p, weights), rng)]
    return [*draft.tokens, draw(target(len(draft.tokens)), rng)]


def block(draft: Draft, target: Distributions, rng: np.random.Generator) -> list[int]:
    """Block verification (Sun et al.), which can accept a token after one that `rejection` would have rejected.

    With w_0 = 1, w_(i+1) = min(1, w_i p_i(x_i) / q_i(x_i)) and r_i = max(w_i p_i - q_i, 0), the first i tokens pass
    with probability |r_i| / (|r_i| + 1 - w_i). The longest prefix that passes is accepted, and the next token is
    drawn from its r_i. Past the draft's end, q is 0.
    """
    accepted = 0
    next_distribution = None
    w = 1.0
    for index in range(len(draft.tokens) + 1):
        p = target(index)
        drafted = index < len(draft.tokens)
        residual = _residual(w * p, draft.weights[index]) if drafted else w * p
        mass = float(residual.sum())
        if next_distribution is None or rng.random() * (mass + 1 - w) < mass:
            accepted = index
            next_distribution = residual if mass else p
        if drafted:
            token = draft.tokens[index]
            w = min(1.0, w * float(p[token]) / _draft_probability(draft.weights[index], token))
            if not w:
                break
    assert next_distribution is not None
    return [*draft.tokens[:accepted], draw(next_distribution, rng)]


RULES = {"rejection": rejection, "block": block}


def draw(weights: Floats, rng: np.random.Generator) -> int:
    """Draws an index, with probability in proportion to its weight."""
    totals = weights.cumsum()
    return int(np.searchsorted(totals, (1 - rng.random()) * totals[-1]))


def _draft_probability(weights: Weights, token: int) -> float:
    return weights.weights[weights.tokens.index(token)] / sum(weights.weights)


def _residual(p: Floats, weights: Weights) -> Floats:
    residual = p.copy()
    residual[list(weights.tokens)] -= np.array(weights.weights) / sum(weights.weights)
    return residual.clip(min=0)
