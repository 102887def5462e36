"""The hint source that drafts on the server by prompt lookup. Its hints cross no link, so they are never late."""

from collections.abc import Mapping, Sequence

from edgespec.core.interfaces import Match
from edgespec.core.messages import Plan
from edgespec.core.ngram import MatchHitRates, Ngram
from edgespec.core.noise import child_key

_MAX_DEPTH = 16
# The chain ends once its path probability is below this.
_PROBABILITY_FLOOR = 0.2


class LookupHints:
    """Drafts one chain before each step, by continuing the longest n-gram match in the prompt and the reply."""

    def __init__(self) -> None:
        self._ngram = Ngram()
        self._hit_rates = MatchHitRates()
        # The chain, by parent key.
        self._matches: dict[int, Match] = {}
        self._enabled = False

    def propose(self, tokens: Sequence[int], key: int, plan: Plan) -> None:
        # A plan that stops the device from drafting stops the server too.
        self._enabled = plan.draft_length > 0
        if not self._enabled:
            return
        self._matches = {}
        path: list[int] = []
        path_probability = 1.0
        while path_probability >= _PROBABILITY_FLOOR and len(path) < _MAX_DEPTH:
            match = self._ngram(tokens, path)
            if not match:
                break
            self._matches[key] = match
            key = child_key(key, match.token)
            path.append(match.token)
            path_probability *= self._hit_rates.chance(match)

    def children(self, position: int, parent_key: int) -> Mapping[int, float]:
        match = self._matches.get(parent_key)
        if not (match and self._enabled):
            return {}
        return {match.token: self._hit_rates.chance(match)}

    def commit(self, parent_key: int, token: int) -> None:
        if match := self._matches.get(parent_key):
            self._hit_rates.learn(match, token)
