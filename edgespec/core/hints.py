"""Where a reply's hints come from, and the one table through which the verifier reads them all.

A hint is one drafted token, with its parent and its probability. The parent is named by a key, which is a hash of the
reply's tokens up to it (see noise.py). So a source of hints is a draft tree that can be asked for any node's children.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from edgespec.core.messages import Plan

# The children of one node never claim more than this together, so no hint is taken for certain.
_MAX_PROBABILITY = 0.98


class HintSource(Protocol):
    """One drafter's hints for one reply, as the server holds them. It can change the speed, and never the text."""

    def propose(self, tokens: Sequence[int], key: int, plan: Plan) -> None:
        """Drafts from the end of `tokens`, whose key is `key`. This is called before each step, so it must be quick."""

    def children(self, position: int, parent_key: int) -> Mapping[int, float]:
        """Returns the tokens that may come at `position` after that parent, each with its chance of being accepted."""

    def commit(self, parent_key: int, token: int) -> None:
        """Learns that `token` followed that parent. This is called for every committed token, in order."""


class HintTable:
    """Merges a reply's hint sources into one draft tree. At each node, the first source that has any children wins."""

    def __init__(self, sources: Sequence[HintSource]) -> None:
        self._sources = sources

    def propose(self, tokens: Sequence[int], key: int, plan: Plan) -> None:
        for source in self._sources:
            source.propose(tokens, key, plan)

    def children(self, position: int, parent_key: int) -> Mapping[int, float]:
        for source in self._sources:
            if chances := source.children(position, parent_key):
                return _capped(chances)
        return {}

    def commit(self, parent_key: int, token: int) -> None:
        for source in self._sources:
            source.commit(parent_key, token)


def _capped(chances: Mapping[int, float]) -> Mapping[int, float]:
    excess = sum(chances.values()) / _MAX_PROBABILITY
    if excess <= 1:
        return chances
    return {token: chance / excess for token, chance in chances.items()}
