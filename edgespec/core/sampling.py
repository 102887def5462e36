"""From logits to a token: grammar, penalties, temperature, top-k, top-p, min-p, then shared noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import check_range
from edgespec.core.noise import Ids, gumbel, hash32, high_hashes

Floats = NDArray[np.floating]

# One hash in 400 gives more noise than this.
_LUCK = 6
_LUCKY_HASH = int(math.exp(-math.exp(-_LUCK)) * 2**32)


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_range("seed", self.seed, 0, 2**64 - 1, whole=True)
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 0, 2**32 - 1, whole=True)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.1, 10)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("presence_penalty", self.presence_penalty, -2, 2)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6

    @property
    def filtered(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


@dataclass
class History:
    """All that a token depends on, besides its logits. `tokens` is the prompt and then the reply."""

    sampling: Sampling
    prompt_length: int
    tokens: list[int]
    # A grammar's mask over the whole vocabulary, for the next token.
    allowed: NDArray[np.bool_] | None = None


def pick(logits: Floats, history: History, ids: Ids | None = None) -> int:
    """The token that follows `history`: argmax(logit / T + noise) over those that survive the filters.

    `ids` names the logits if they are only a few.
    """
    sampling, position, whole = history.sampling, len(history.tokens), ids is None and history.allowed is None
    ids = _all_ids(len(logits)) if ids is None else ids
    if history.allowed is not None:
        kept = history.allowed[ids].nonzero()[0]
        ids, logits = ids[kept], logits[kept]
    logits = apply_penalties(ids, logits, history)
    if sampling.greedy:
        return int(ids[logits.argmax()])

    def noisy(places: NDArray[np.intp]) -> Floats:
        return apply_temperature(logits[places], sampling) + gumbel(hash32(sampling.seed, position, ids[places]))

    if sampling.filtered:
        kept = filtered_indices(logits, sampling)
    elif whole:
        # The leader and the lucky set a score to beat. Only a token that trails it by under _LUCK can do so.
        contenders, leader = high_hashes(sampling.seed, position, len(logits), _LUCKY_HASH), logits.argmax()
        contenders[leader] = True
        gap = float(noisy(np.flatnonzero(contenders)).max()) - _LUCK
        kept = np.flatnonzero(contenders | (logits >= float(logits[leader]) + gap * sampling.temperature))
    else:
        kept = np.arange(len(logits))
    return int(ids[kept[noisy(kept).argmax()]])


def distribution(logits: Floats, history: History, path: Sequence[int] = (), ids: Ids | None = None) -> Floats:
    """The chance that `pick` gives each token after `history` and `path`."""
    sampling = history.sampling
    logits = apply_penalties(_all_ids(len(logits)) if ids is None else ids, logits, history, path)
    chances = np.zeros(len(logits))
    if sampling.greedy:
        chances[logits.argmax()] = 1
        return chances
    kept = filtered_indices(logits, sampling) if sampling.filtered else slice(None)
    chances[kept] = np.exp(apply_temperature(logits[kept], sampling))
    chances /= chances.sum()
    return chances


def apply_penalties(ids: Ids, logits: Floats, history: History, path: Sequence[int] = ()) -> Floats:
    """The logits of the ascending `ids` after the penalties, at the end of `history` and `path`."""
    sampling = history.sampling
    if sampling.repetition_penalty == 1 and not sampling.frequency_penalty and not sampling.presence_penalty:
        return logits
    logits = logits.astype(np.float64)
    tokens = np.array([*history.tokens, *path], np.uint32)
    places = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
    present = ids[places] == tokens
    seen = np.unique(places[present])
    logits[seen] *= np.where(logits[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    present[: history.prompt_length] = False
    said, counts = np.unique(places[present], return_counts=True)
    logits[said] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    return logits


def apply_temperature(logits: Floats, sampling: Sampling) -> Floats:
    """(logit - the best logit) / T."""
    scores = logits.astype(np.float64)
    scores -= logits.max()
    scores /= sampling.temperature
    return scores


def filtered_indices(logits: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """The places that pass top-k, top-p and min-p, ascending. Each filter keeps so many of the highest logits."""
    count = min(sampling.top_k or len(logits), len(logits))
    if sampling.top_p == 1 and not sampling.min_p:
        return top_indices(logits, count)
    scores = apply_temperature(logits[top_indices(logits, count)] if count < len(logits) else logits, sampling)
    if sampling.min_p:
        count = int(np.count_nonzero(scores >= math.log(sampling.min_p)))
    if sampling.top_p < 1:
        weights = np.exp(scores, out=scores)
        total = weights.sum()
        # Tokens below this hold less than 1 - top_p together, so they are cut without being sorted.
        likely = np.sort(weights[weights >= (1 - sampling.top_p) * total / len(weights) / 2])[::-1]
        count = min(count, len(likely), int(np.searchsorted(likely.cumsum(), sampling.top_p * total)) + 1)
    return top_indices(logits, count)


def top_indices(scores: Floats, count: int) -> NDArray[np.intp]:
    """The places of the `count` highest scores, ascending. Ties go to the first."""
    if count >= len(scores):
        return np.arange(len(scores))
    # The count-th best of the maxima of a few groups is a cheap and close lower bound on that of the whole.
    groups = min(len(scores), max(512, 16 * count))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(0)
    places = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    values = scores[places]
    least = np.partition(values, -count)[-count]
    kept = values > least
    kept[np.flatnonzero(values == least)[: count - np.count_nonzero(kept)]] = True
    return places.compress(kept)


def softmax(logits: Floats) -> Floats:
    chances: Floats = np.exp(logits - logits.max())
    chances /= chances.sum()
    return chances


def entropy(chances: Floats) -> float:
    """In nats."""
    return max(0.0, -float(chances @ np.log(chances + 1e-30)))


def logprobs(logits: Floats, token: int, top: int) -> list[tuple[int, float]]:
    """(id, log-probability) of `token`, and then of the `top` most likely tokens, best first."""
    peak = float(logits.max())
    total = peak + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    likeliest = sorted(top_indices(logits, top).tolist(), key=lambda each: -logits[each]) if top else []
    return [(each, float(logits[each]) - total) for each in [token, *likeliest]]


@cache
def _all_ids(count: int) -> Ids:
    return np.arange(count, dtype=np.uint32)
