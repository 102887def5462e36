"""Prompt lookup, the `ngram` drafter. It finds the last few tokens earlier in the text, and predicts what followed."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from edgespec.core.interfaces import Match

# The longest n-gram that is matched.
_MAX_LENGTH = 32
# Lookup searches this many of the latest tokens of the prompt and the reply.
_WINDOW_TOKENS = 1 << 14
# In a corpus, at most this many occurrences of the same ending are compared.
_MAX_OCCURRENCES = 48
_ID_BITS = 20
# This separates the texts of a corpus. No token has this id.
_SEPARATOR = (1 << _ID_BITS) - 1
# The share of predictions that were right on SmolLM2-1.7B, for matches of 1, 2, 3-4, 5-8, 9-16 and 17-32 tokens.
_OWN_TEXT_HIT_RATES = (0.22, 0.52, 0.66, 0.75, 0.87, 0.95)
_CORPUS_HIT_RATES = (0.0, 0.3, 0.4, 0.6, 0.75, 0.9)
_LEARNING_RATE = 0.04


class Corpus:
    """An index of other texts than the reply's own. Every position is sorted by the three tokens before it."""

    def __init__(self, texts: Iterable[ArrayLike]) -> None:
        # The padding at the start lets a comparison look _MAX_LENGTH tokens back from any position.
        parts = [np.full(_MAX_LENGTH, _SEPARATOR, np.int64)]
        for text in texts:
            parts += [np.asarray(text, np.int64), np.array([_SEPARATOR], np.int64)]
        tokens = np.concatenate(parts)
        positions = np.flatnonzero(tokens != _SEPARATOR)
        # The nearest token is the most significant, so all positions that follow one bigram are next to each other.
        keys = (tokens[positions - 1] << _ID_BITS | tokens[positions - 2]) << _ID_BITS | tokens[positions - 3]
        order = keys.argsort(kind="stable")
        self._tokens = tokens
        self._keys = keys[order]
        self._positions = positions[order].astype(np.int32)

    def find(self, tail: Sequence[int], min_length: int) -> Match | None:
        """Predicts the token that most often follows the longest ending of `tail` that the corpus holds.

        That ending must have at least two tokens, and at least `min_length`.
        """
        if len(tail) < 3:
            return None
        bigram_key = (tail[-1] << _ID_BITS | tail[-2]) << _ID_BITS
        trigram_key = bigram_key | tail[-3]
        bounds = (bigram_key, bigram_key + (1 << _ID_BITS), trigram_key, trigram_key + 1)
        bigram_start, bigram_end, trigram_start, trigram_end = self._keys.searchsorted(bounds).tolist()
        if trigram_start < trigram_end:
            start, end = trigram_start, trigram_end
        elif bigram_start < bigram_end and min_length <= 2:
            start, end = bigram_start, bigram_end
        else:
            return None

        positions = self._positions[max(start, end - _MAX_OCCURRENCES) : end]
        agrees = self._tokens[positions[:, None] - np.arange(1, len(tail) + 1)] == tail[::-1]
        lengths = agrees.cumprod(1).sum(1)
        longest = int(lengths.max())
        if longest < min_length:
            return None
        # The order is reversed so that a tie goes to the last occurrence.
        followers = Counter(self._tokens[positions[lengths == longest]][::-1].tolist())
        return Match(followers.most_common(1)[0][0], longest, from_corpus=True)


class Ngram:
    """Prompt lookup for one reply: in its prompt and its tokens so far, and then in `corpus` for a longer match."""

    def __init__(self, corpus: Corpus | None = None) -> None:
        self._corpus = corpus
        # The tokens are kept as a string of one character each, because Python searches that quickly with no index.
        self._text = ""
        self._prefix_length = 0

    def __call__(self, prefix: Sequence[int], path: Sequence[int]) -> Match | None:
        """Predicts the token after the committed `prefix` and the drafted `path`. `prefix` may only ever grow."""
        if self._prefix_length < len(prefix):
            new_tokens = prefix[max(self._prefix_length, len(prefix) - _WINDOW_TOKENS) :]
            self._text = (self._text + _as_string(new_tokens))[-_WINDOW_TOKENS:]
            self._prefix_length = len(prefix)
        tail = (self._text[-_MAX_LENGTH:] + _as_string(path))[-_MAX_LENGTH:]
        match = _longest_match(self._text, tail)
        length = match.length if match else 0
        if self._corpus and length < len(tail):
            return self._corpus.find(list(map(ord, tail)), length + 1) or match
        return match


class MatchHitRates:
    """Estimates how often each kind of match predicts the target's token, and learns that from commits."""

    def __init__(self) -> None:
        self._hit_rates = [*_OWN_TEXT_HIT_RATES, *_CORPUS_HIT_RATES]

    def chance(self, match: Match) -> float:
        return self._hit_rates[match_kind(match)]

    def learn(self, match: Match, token: int) -> None:
        kind = match_kind(match)
        hit = match.token == token
        self._hit_rates[kind] += _LEARNING_RATE * (hit - self._hit_rates[kind])


def match_kind(match: Match) -> int:
    """Sorts a match into one of 12 kinds: six ranges of length in the reply's text, and the same six in a corpus."""
    length_range = (match.length - 1).bit_length()
    return length_range + len(_OWN_TEXT_HIT_RATES) if match.from_corpus else length_range


def _longest_match(text: str, tail: str) -> Match | None:
    """Finds the latest occurrence in `text` of the longest ending of `tail`, and predicts the token that follows it."""
    match = None
    length = 0
    end = len(text) - 1
    while length < len(tail):
        # Each search goes on backwards from the last match, and looks for a longer one.
        start = text.rfind(tail[-length - 1 :], 0, end)
        if start < 0:
            break
        length += 1
        end = start + length
        while length < min(len(tail), end) and text[end - length - 1] == tail[-length - 1]:
            length += 1
        match = Match(ord(text[end]), length)
    return match


def _as_string(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
