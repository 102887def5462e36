"""Where a reply's hints come from, and the one table through which the verifier reads them all.

A hint is one drafted token, with its parent and its probability. The parent is named by a key, which is a hash of the
reply's tokens up to it (see noise.py). So a source of hints is a draft tree that can be asked for any node's children.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from edgespec.core.messages import Source

# One source's children of a node never claim more than this together, so no hint is taken for certain.
_MAX_PROBABILITY = 0.98

# The drafted tokens that lead from the committed text to a node of a draft tree.
Path = tuple[int, ...]


class HintSource(Protocol):
    """One drafter's hints for one reply, as the server holds them. It can change the speed, and never the text."""

    @property
    def name(self) -> Source: ...

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        """Returns the tokens that may follow the node at `path`, each with its chance. `key` is that node's key.

        It is called many times before each step, so it must be quick.
        """

    def commit(self, parent_key: int, token: int) -> float:
        """Learns that `token` followed that parent, and returns the chance that this source had given it, or 0.

        It is called for every committed token, in order.
        """


class HintTable:
    """Merges a reply's hint sources into one draft tree, by their chances. No source can switch another off."""

    def __init__(self, sources: Sequence[HintSource]) -> None:
        self._sources = sources

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        offers = [_capped(chances) for source in self._sources if (chances := source.children(path, key))]
        return offers[0] if len(offers) == 1 else _merged(offers)

    def commit(self, parent_key: int, token: int) -> Source:
        """Returns the source that had been surest of `token`. A lockstep reply has none, since its device drafts."""
        chances = {source.name: source.commit(parent_key, token) for source in self._sources}
        return max(chances, key=chances.__getitem__, default="device")


def _capped(chances: Mapping[int, float]) -> Mapping[int, float]:
    excess = sum(chances.values()) / _MAX_PROBABILITY
    if excess <= 1:
        return chances
    return {token: chance / excess for token, chance in chances.items()}


def _merged(offers: Sequence[Mapping[int, float]]) -> Mapping[int, float]:
    """Combines the chances that several sources give to the children of one node.

    Only one token can come, so a confident source lowers the chances of the tokens that it does not offer. To weigh
    them, each chance becomes its odds against its source being wrong altogether, and the odds are scaled to sum to
    less than 1. Sources that agree have mostly seen the same evidence, so a token takes its best odds and not their
    sum. A source whose chances are near 0 leaves the others as they were.
    """
    odds: dict[int, float] = {}
    for chances in offers:
        miss_chance = 1 - sum(chances.values())
        for token, chance in chances.items():
            odds[token] = max(odds.get(token, 0.0), chance / miss_chance)
    total = 1 + sum(odds.values())
    return {token: token_odds / total for token, token_odds in odds.items()}
