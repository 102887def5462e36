"""What draft_cache.py is for a transformer, for a draft model with a recurrent state.

Such a state cannot be rolled back, but it can be copied whole. So no sequence is extended while a draft may fail. Each
scored tail gets a sequence of its own, which is forked from the longest tail before it. When the target accepts drafted
tokens, the sequence that ends with them becomes the trunk. A text that does not extend the trunk is prefilled again.
"""

from collections.abc import Sequence

from edgespec.models.decoder import Decoder
from edgespec.models.draft_cache import Row, Tokens


class RecurrentDraftCache:
    """Has the methods of `DraftCache`. It needs more `sequences` than one pass has tails."""

    def __init__(self, decoder: Decoder, sequences: range) -> None:
        self._decoder = decoder
        self._sequences = sequences
        self._trunk: Tokens = ()
        # The sequence of each tail, oldest first. The empty tail is always there, and is the trunk itself.
        self._sequence_of: dict[Tokens, int] = {(): sequences[0]}

    def clear(self) -> None:
        for tail in list(self._sequence_of):
            self._drop(tail)
        self._trunk = ()
        self._sequence_of = {(): self._sequences[0]}

    def move_trunk(self, prefix: Tokens) -> Tokens:
        if prefix[: len(self._trunk)] != self._trunk:
            self.clear()
        new_tokens = prefix[len(self._trunk) :]
        accepted = self._longest_start(new_tokens)
        for tail in list(self._sequence_of):
            if tail != accepted and tail[: len(new_tokens)] != new_tokens:
                self._drop(tail)
        self._sequence_of = {tail[len(accepted) :]: sequence for tail, sequence in self._sequence_of.items()}
        self._trunk += accepted
        return new_tokens[len(accepted) :]

    def extend_trunk(self, tokens: Tokens) -> list[Row]:
        for tail in self._sequence_of.keys() - {()}:
            self._drop(tail)
        sequence = self._sequence_of[()]
        rows = [Row(token, position, [sequence]) for position, token in enumerate(tokens, len(self._trunk))]
        self._trunk += tokens
        return rows

    def add_tails(self, tails: Sequence[Tokens]) -> tuple[list[Row], list[int]]:
        # Logits are not kept, so a tail that is cached already has to run again.
        for tail in self._sequence_of.keys() & set(tails):
            self._drop(tail)
        useful = {self._longest_start(tail) for tail in tails}
        evictable = sorted((tail for tail in self._sequence_of if tail), key=useful.__contains__)
        while len(self._sequence_of) + len(set(tails)) > len(self._sequences):
            self._drop(evictable.pop(0))
        sources = {tail: self._longest_start(tail) for tail in tails}

        rows: list[Row] = []
        last_rows = {}
        for tail, source in sources.items():
            sequence = min(set(self._sequences) - set(self._sequence_of.values()))
            start = len(self._trunk) + len(source)
            self._decoder.copy(self._sequence_of[source], sequence, start)
            self._sequence_of[tail] = sequence
            rows += [Row(token, position, [sequence]) for position, token in enumerate(tail[len(source) :], start)]
            last_rows[tail] = len(rows) - 1
        return rows, [last_rows[tail] for tail in tails]

    def _longest_start(self, tokens: Tokens) -> Tokens:
        return max((tail for tail in self._sequence_of if tokens[: len(tail)] == tail), key=len)

    def _drop(self, tail: Tokens) -> None:
        self._decoder.remove(self._sequence_of.pop(tail), 0)
