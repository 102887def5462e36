"""The hint source that drafts the tokens which a reply's grammar leaves no choice about, such as the rest of a key."""

from collections.abc import Mapping, Sequence

from edgespec.core.hints import Path
from edgespec.core.messages import Source


class GrammarHints:
    """Its hints cost nothing to make. The target still runs them, since later tokens attend to them."""

    name: Source = "server_grammar"

    def __init__(self) -> None:
        self._forced: Path = ()

    def expect(self, forced: Sequence[int]) -> None:
        """Takes the tokens that must follow the committed text."""
        self._forced = tuple(forced)

    def children(self, path: Path, key: int) -> Mapping[int, float]:
        depth = len(path)
        return {self._forced[depth]: 1.0} if depth < len(self._forced) and self._forced[:depth] == path else {}

    def commit(self, parent_key: int, token: int) -> float:
        was_forced = self._forced[:1] == (token,)
        self._forced = ()
        return float(was_forced)
