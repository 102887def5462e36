"""The hint source that drafts on the server by prompt lookup. Its hints cross no link, so they are never late."""

from collections.abc import Mapping, Sequence

from edgespec.core.hints import Path
from edgespec.core.interfaces import Match
from edgespec.core.messages import Source
from edgespec.core.ngram import MatchHitRates, Ngram


class LookupHints:
    """Continues any node by the longest n-gram match in `tokens`, which is the reply's own list of its text so far.

    A node is looked up only when it is asked for. So a chain goes on for as long as its rows are worth their time, and
    it can start from the hints of any other source.
    """

    name: Source = "server_lookup"

    def __init__(self, tokens: Sequence[int]) -> None:
        # Whether the reply's plan lets the server draft.
        self.enabled = False
        self._tokens = tokens
        self._ngram = Ngram()
        self._hit_rates = MatchHitRates()
        # What follows each node that has been asked for, by its key, since the text had `_matched_length` tokens.
        self._matches: dict[int, Match | None] = {}
        self._matched_length = 0

    def match(self, path: Path, key: int) -> Match | None:
        if self._matched_length != len(self._tokens):
            self._matched_length = len(self._tokens)
            self._matches = {}
        if key not in self._matches:
            self._matches[key] = self._ngram(self._tokens, path)
        return self._matches[key]

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        match = self.match(path, key) if self.enabled else None
        return {match.token: self._hit_rates.chance(match)} if match else {}

    def commit(self, parent_key: int, token: int) -> float:
        match = self._matches.get(parent_key)
        if not match:
            return 0.0
        chance = self._hit_rates.chance(match)
        self._hit_rates.learn(match, token)
        return chance if match.token == token else 0.0
