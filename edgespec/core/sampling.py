"""The sampler. It applies a grammar, penalties, temperature, top-k, top-p and min-p, and then the shared noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import SERVER_FAULT, EdgespecError, check_range
from edgespec.core.noise import Ids, gumbel, hash32, high_hashes

Floats = NDArray[np.floating]

# One token in 400 gets more Gumbel noise than this, and those are the tokens whose hash is above _LARGE_NOISE_HASH.
_LARGE_NOISE = 6
_LARGE_NOISE_HASH = int(math.exp(-math.exp(-_LARGE_NOISE)) * 2**32)


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters."""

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
        """Whether top-k, top-p or min-p is on."""
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


@dataclass
class History:
    """Everything that the next token depends on, besides its logits. `tokens` is the prompt and then the reply."""

    sampling: Sampling
    prompt_length: int
    tokens: list[int]
    # A grammar's mask over the whole vocabulary, for the next token.
    allowed: NDArray[np.bool_] | None = None


def pick(logits: Floats, history: History, ids: Ids | None = None) -> int:
    """Samples the token that follows `history`: the argmax of logit / T + noise, among those that pass the filters.

    `logits` covers the whole vocabulary, unless `ids` says which tokens it is for. It raises an EdgespecError if they
    hold a NaN or +inf, or if all that are allowed are -inf.
    """
    _check_finite(logits)
    sampling = history.sampling
    position = len(history.tokens)
    whole_vocabulary = ids is None and history.allowed is None
    token_ids = _all_ids(len(logits)) if ids is None else ids
    if history.allowed is not None:
        allowed = history.allowed[token_ids].nonzero()[0]
        token_ids = token_ids[allowed]
        logits = logits[allowed]
        _check_finite(logits)
    logits = apply_penalties(token_ids, logits, history)
    if sampling.greedy:
        return int(token_ids[logits.argmax()])

    def noisy_scores(indices: NDArray[np.intp]) -> Floats:
        noise = gumbel(hash32(sampling.seed, position, token_ids[indices]))
        return apply_temperature(logits[indices], sampling) + noise

    if sampling.filtered:
        contenders = filtered_indices(logits, sampling)
    elif whole_vocabulary:
        # Noise for every token would be slow. The top logit and the few tokens with large noise set a score to beat.
        # Any other token has less noise than _LARGE_NOISE, so it can win only if it trails that score by less.
        top = logits.argmax()
        favourites = high_hashes(sampling.seed, position, len(logits), _LARGE_NOISE_HASH)
        favourites[top] = True
        min_score = float(noisy_scores(np.flatnonzero(favourites)).max()) - _LARGE_NOISE
        min_logit = float(logits[top]) + min_score * sampling.temperature
        contenders = np.flatnonzero(favourites | (logits >= min_logit))
    else:
        contenders = np.arange(len(logits))
    return int(token_ids[contenders[noisy_scores(contenders).argmax()]])


def distribution(logits: Floats, history: History, path: Sequence[int] = (), ids: Ids | None = None) -> Floats:
    """Returns the probability with which `pick` gives each token, after `history` and then `path`."""
    _check_finite(logits)
    sampling = history.sampling
    token_ids = _all_ids(len(logits)) if ids is None else ids
    logits = apply_penalties(token_ids, logits, history, path)
    probabilities = np.zeros(len(logits))
    if sampling.greedy:
        probabilities[logits.argmax()] = 1
        return probabilities
    kept = filtered_indices(logits, sampling) if sampling.filtered else slice(None)
    probabilities[kept] = np.exp(apply_temperature(logits[kept], sampling))
    probabilities /= probabilities.sum()
    return probabilities


def apply_penalties(ids: Ids, logits: Floats, history: History, path: Sequence[int] = ()) -> Floats:
    """Returns the logits of the ascending `ids` with the penalties that hold after `history` and then `path`.

    The repetition penalty counts the prompt too. The frequency and presence penalties count only the reply.
    """
    sampling = history.sampling
    if sampling.repetition_penalty == 1 and not sampling.frequency_penalty and not sampling.presence_penalty:
        return logits
    logits = logits.astype(np.float64)
    tokens = np.array([*history.tokens, *path], np.uint32)
    indices = np.searchsorted(ids, tokens).clip(max=len(ids) - 1)
    has_logit = ids[indices] == tokens

    repeated = np.unique(indices[has_logit])
    logits[repeated] *= np.where(logits[repeated] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)

    has_logit[: history.prompt_length] = False
    generated, counts = np.unique(indices[has_logit], return_counts=True)
    logits[generated] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    return logits


def apply_temperature(logits: Floats, sampling: Sampling) -> Floats:
    """Returns (logit - the highest logit) / T, in float64."""
    scores = logits.astype(np.float64)
    scores -= logits.max()
    scores /= sampling.temperature
    return scores


def filtered_indices(logits: Floats, sampling: Sampling) -> NDArray[np.intp]:
    """Returns the indices that pass top-k, top-p and min-p, ascending.

    Each filter keeps some number of the highest logits, so it is enough to find the smallest of those numbers.
    """
    count = min(sampling.top_k or len(logits), len(logits))
    if sampling.top_p == 1 and not sampling.min_p:
        return top_indices(logits, count)
    top_k_logits = logits[top_indices(logits, count)] if count < len(logits) else logits
    scores = apply_temperature(top_k_logits, sampling)
    if sampling.min_p:
        count = int(np.count_nonzero(scores >= math.log(sampling.min_p)))
    if sampling.top_p < 1:
        weights = np.exp(scores, out=scores)
        total = weights.sum()
        # The tokens below this weight hold less than 1 - top_p together, so they can be cut without being sorted.
        negligible = (1 - sampling.top_p) * total / len(weights) / 2
        descending = np.sort(weights[weights >= negligible])[::-1]
        nucleus_size = int(np.searchsorted(descending.cumsum(), sampling.top_p * total)) + 1
        count = min(count, len(descending), nucleus_size)
    return top_indices(logits, count)


def top_indices(scores: Floats, count: int) -> NDArray[np.intp]:
    """Returns the indices of the `count` highest scores, ascending. A tie goes to the lowest index."""
    if count >= len(scores):
        return np.arange(len(scores))
    # Partitioning the whole vocabulary is slow. Among the maxima of a few groups, the count-th highest is a cheap and
    # close lower bound on the count-th highest score, so only the scores above it need to be partitioned.
    groups = min(len(scores), max(512, 16 * count))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(0)
    indices = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    values = scores[indices]
    threshold = np.partition(values, -count)[-count]
    kept = values > threshold
    ties = np.flatnonzero(values == threshold)
    kept[ties[: count - np.count_nonzero(kept)]] = True
    return indices.compress(kept)


def softmax(logits: Floats) -> Floats:
    probabilities: Floats = np.exp(logits - logits.max())
    probabilities /= probabilities.sum()
    return probabilities


def entropy(probabilities: Floats) -> float:
    """Returns the entropy in nats."""
    return max(0.0, -float(probabilities @ np.log(probabilities + 1e-30)))


def logprobs(logits: Floats, token: int, top: int) -> list[tuple[int, float]]:
    """Returns the id and log-probability of `token`, and then those of the `top` likeliest tokens, best first."""
    peak = float(logits.max())
    log_total = peak + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    likeliest = sorted(top_indices(logits, top).tolist(), key=lambda token_id: -logits[token_id]) if top else []
    return [(token_id, float(logits[token_id]) - log_total) for token_id in [token, *likeliest]]


def _check_finite(logits: Floats) -> None:
    """Some models rule a token out with -inf, so only the highest logit must be finite. A NaN counts as the highest."""
    if not math.isfinite(logits[logits.argmax()]):
        raise EdgespecError(
            "the model's logits are not finite, so its file is damaged or it overflows on this text; "
            "fetch the file again, or use another quantization",
            code=SERVER_FAULT,
        )


@cache
def _all_ids(count: int) -> Ids:
    return np.arange(count, dtype=np.uint32)
