"""The hint source that holds what a device has sent, and discounts each of its drafters by its track record."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from edgespec.core.hints import Path
from edgespec.core.messages import HORIZON, MAX_SOURCES, Hint, Source

MAX_HELD = 2048
# A track record fades by this factor with each commit, so it covers about the last 50 tokens.
_FADE = 0.98

# The hints under one parent: the claimed probability, by token and by the device's label for the drafter.
_Siblings = dict[tuple[int, int], float]


class DeviceHints:
    """Holds the hints for the HORIZON positions from `position`, which is that of the reply's next token.

    A device can claim any probability. So each claim is scaled by the drafter's *trust*, which is the ratio of its
    hints that came true to the number that it predicted would. A drafter that overclaims soon stops getting rows.
    """

    name: Source = "device"

    def __init__(self, position: int) -> None:
        self._position = position
        # By position, and then by parent key.
        self._hints: dict[int, dict[int, _Siblings]] = defaultdict(lambda: defaultdict(dict))
        self._held = 0
        self._predicted_hits = [0.0] * MAX_SOURCES
        self._hits = [0.0] * MAX_SOURCES
        self._trust = [1.0] * MAX_SOURCES

    def __len__(self) -> int:
        return self._held

    def add(self, hints: Iterable[Hint]) -> None:
        """Stores hints, or updates their probabilities. It drops those that are late, too far ahead or too many."""
        start = self._position
        end = start + HORIZON
        for position, parent_key, token, probability, source in hints:
            if start <= position < end and self._held < MAX_HELD:
                siblings = self._hints[position][parent_key]
                if (token, source) not in siblings:
                    self._held += 1
                siblings[token, source] = probability

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        """Where two of the device's drafters hint the same token, the higher chance counts."""
        chances: dict[int, float] = {}
        for (token, source), claim in self._hints.get(self._position + len(path), {}).get(key, {}).items():
            chance = claim * self._trust[source]
            if chance >= chances.get(token, 0.0):
                chances[token] = chance
        return chances

    def commit(self, parent_key: int, token: int) -> float:
        """Scores the hints that followed the committed prefix, whether or not they got rows, and drops the position."""
        chance = self.children((), parent_key).get(token, 0.0)
        expired = self._hints.pop(self._position, {})
        self._position += 1
        self._held -= sum(map(len, expired.values()))
        if siblings := expired.get(parent_key):
            self._update_trust(siblings, token)
        return chance

    def _update_trust(self, siblings: _Siblings, committed: int) -> None:
        sources = {source for _, source in siblings}
        for source in sources:
            self._predicted_hits[source] *= _FADE
            self._hits[source] *= _FADE
        for (token, source), claim in siblings.items():
            self._predicted_hits[source] += claim
            if token == committed:
                self._hits[source] += 1
        for source in sources:
            self._trust[source] = min(1.0, (self._hits[source] + 1) / (self._predicted_hits[source] + 1))
