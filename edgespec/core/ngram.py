"""The `ngram` drafter: guesses that the text goes on as it did the last time that it ended this way."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from edgespec.core.interfaces import Match

_MAX_LENGTH = 32
# How far back a reply looks in itself.
_WINDOW = 1 << 14
# How many places with the same last tokens are compared.
_PLACES = 48
_ID_BITS = 20
# Between two texts. No token has this id.
_BORDER = (1 << _ID_BITS) - 1
# Measured on SmolLM2-1.7B, for matches of 1, 2, 3-4, 5-8, 9-16 and 17-32 tokens: in the reply, and then elsewhere.
_RATES = (0.22, 0.52, 0.66, 0.75, 0.87, 0.95, 0.0, 0.3, 0.4, 0.6, 0.75, 0.9)
_LEARNING_RATE = 0.04


class Corpus:
    """Other texts than the reply's own, sorted by the three tokens before each place."""

    def __init__(self, texts: Iterable[ArrayLike]) -> None:
        border = np.full(_MAX_LENGTH, _BORDER, np.int64)
        parts = (part for text in texts for part in (np.asarray(text, np.int64), border[:1]))
        self._tokens = tokens = np.concatenate([border, *parts])
        places = np.flatnonzero(tokens != _BORDER)
        keys = (tokens[places - 1] << _ID_BITS | tokens[places - 2]) << _ID_BITS | tokens[places - 3]
        order = keys.argsort(kind="stable")
        self._keys, self._places = keys[order], places[order].astype(np.int32)

    def find(self, tail: Sequence[int], shortest: int) -> Match | None:
        """What most often follows the longest end of `tail` that it holds, if that has 2 tokens and `shortest`."""
        if len(tail) < 3:
            return None
        pair = (tail[-1] << _ID_BITS | tail[-2]) << _ID_BITS
        bounds = pair, pair + (1 << _ID_BITS), pair | tail[-3], (pair | tail[-3]) + 1
        start, end, *longer = self._keys.searchsorted(bounds).tolist()
        if longer[0] < longer[1]:
            start, end = longer
        elif start == end or shortest > 2:
            return None
        places = self._places[max(start, end - _PLACES) : end]
        same = self._tokens[places[:, None] - np.arange(1, len(tail) + 1)] == tail[::-1]
        lengths = same.cumprod(1).sum(1)
        if (length := int(lengths.max())) < shortest:
            return None
        followers = Counter(self._tokens[places[lengths == length]][::-1].tolist())
        return Match(followers.most_common(1)[0][0], length, elsewhere=True)


class Ngram:
    """Looks in one reply's prompt and tokens, and in `corpus`. Each call's prefix must extend the last one's."""

    def __init__(self, corpus: Corpus | None = None) -> None:
        self._corpus = corpus
        # A character for each token, since Python searches a string quickly and with no index.
        self._text = ""
        self._read = 0

    def __call__(self, prefix: Sequence[int], path: Sequence[int]) -> Match | None:
        if self._read < len(prefix):
            self._text = (self._text + _spelt(prefix[max(self._read, len(prefix) - _WINDOW) :]))[-_WINDOW:]
            self._read = len(prefix)
        text = self._text
        tail = (text[-_MAX_LENGTH:] + _spelt(path))[-_MAX_LENGTH:]
        match, length, end = None, 0, len(text) - 1
        # Each search goes on backwards from the last match, for a longer one.
        while length < len(tail) and (start := text.rfind(tail[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
            while length < min(len(tail), end) and text[end - length - 1] == tail[-length - 1]:
                length += 1
            match = Match(ord(text[end]), length)
        if self._corpus and length < len(tail):
            return self._corpus.find(list(map(ord, tail)), length + 1) or match
        return match


class MatchOdds:
    """How often a match is right, by its kind, learnt from commits."""

    def __init__(self) -> None:
        self._rates = list(_RATES)

    def chance(self, match: Match) -> float:
        return self._rates[match_kind(match)]

    def learn(self, match: Match, token: int) -> None:
        self._rates[match_kind(match)] += _LEARNING_RATE * ((match.token == token) - self._rates[match_kind(match)])


def match_kind(match: Match) -> int:
    """Its place in a table like that of the starting rates."""
    return (match.length - 1).bit_length() + 6 * match.elsewhere


def _spelt(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
