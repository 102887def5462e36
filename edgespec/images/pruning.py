"""CoVSpec's choice of the visual tokens that a draft model sees. It needs no training.

This is our reading of the paper's abstract, which names three criteria and gives no formula:

    query relevance       how close a visual token's direction is to that of the nearest token of the question
    token activity        how far it lies from the image's mean token, which stands for its background
    low-rank dependency   how much of it the tokens that are kept already span

The first two weigh each token. Tokens are then kept one at a time, each time that with the most weighted novelty.
"""

import numpy as np
from numpy.typing import NDArray

from edgespec.core.sampling import Floats

_TINY = 1e-12
# Even the dullest token is worth more than a copy of one that is kept.
_MIN_WEIGHT = 0.1


def choose_visual_tokens(visual: Floats, query: Floats, count: int) -> NDArray[np.intp]:
    """Returns the indices of `count` rows of `visual`, in ascending order. `query` has the question's embeddings."""
    centred = visual - visual.mean(axis=0)
    activity = np.linalg.norm(centred, axis=1)
    directions = _unit(centred)
    relevance = (directions @ _unit(query).T).max(axis=1, initial=-1)
    weights = _MIN_WEIGHT + _scaled(activity) + _scaled(relevance)

    # This is a pivoted Cholesky factorisation of the tokens' cosines. `novelty` is the squared length of the part of
    # each token's direction that lies outside the span of those that are kept.
    cosines = (directions @ directions.T).astype(np.float64)
    novelty = cosines.diagonal().copy()
    factors = np.zeros((count, len(visual)))
    is_kept = np.zeros(len(visual), bool)
    for step in range(count):
        best = np.where(is_kept, -np.inf, weights * np.sqrt(novelty.clip(_TINY))).argmax()
        is_kept[best] = True
        if novelty[best] > 1e-6:
            factors[step] = (cosines[best] - factors[:step, best] @ factors[:step]) / np.sqrt(novelty[best])
            novelty -= factors[step] ** 2
    return np.flatnonzero(is_kept)


def _unit(vectors: Floats) -> Floats:
    units: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(_TINY)
    return units


def _scaled(values: Floats) -> Floats:
    """Maps the values onto [0, 1], so that criteria of different scales can be added."""
    scaled: Floats = (values - values.min()) / max(np.ptp(values), 1e-6)
    return scaled
