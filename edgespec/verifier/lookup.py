"""The server's own hints for one reply, by lookup in its prompt and tokens. They cross no link, so are never late."""

from collections.abc import Sequence

from edgespec.core.interfaces import Match
from edgespec.core.ngram import MatchOdds, Ngram
from edgespec.core.noise import child_key

_MAX_DEPTH = 16
_FLOOR = 0.2


class OwnHints:
    def __init__(self) -> None:
        self._ngram, self._odds = Ngram(), MatchOdds()
        self._matches: dict[int, Match] = {}  # by parent key

    def guess(self, tokens: Sequence[int], key: int) -> dict[int, dict[int, float]]:
        """One chain after `tokens`, whose key is `key`: by parent key, a token and its chance."""
        self._matches, probability = {}, 1.0
        path: list[int] = []
        while probability >= _FLOOR and len(path) < _MAX_DEPTH and (match := self._ngram(tokens, path)):
            self._matches[key], key = match, child_key(key, match.token)
            probability *= self._odds.chance(match)
            path.append(match.token)
        return {key: {match.token: self._odds.chance(match)} for key, match in self._matches.items()}

    def commit(self, parent_key: int, token: int) -> None:
        if match := self._matches.get(parent_key):
            self._odds.learn(match, token)
