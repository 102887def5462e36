"""One reply's part of a draft model's KV cache, which is reused from pass to pass.

The cache is laid out as a trunk and its tails. Every sequence holds the trunk, which is the start of the committed
text. Each then holds a tail of its own, which is a path that was drafted beyond the trunk. When the target accepts
drafted tokens, they move from the tails into the trunk and are not computed again. Tails that it rejected are dropped.
"""

from collections.abc import Sequence
from typing import NamedTuple

from edgespec.chat.vocabulary import common_length
from edgespec.models.decoder import Decoder

Tokens = tuple[int, ...]


class Row(NamedTuple):
    """One row of a forward pass, as `Decoder.decode` takes it."""

    token: int
    position: int
    sequences: list[int]


class DraftCache:
    """Keeps track of what the `sequences` of a decoder hold. The rows that it returns must run before its next use."""

    def __init__(self, decoder: Decoder, sequences: range) -> None:
        self._decoder = decoder
        self._sequences = sequences
        self._trunk: Tokens = ()
        # The tail of each sequence in use, least recently used first.
        self._tails: dict[int, Tokens] = {sequences[0]: ()}

    def clear(self) -> None:
        self._trunk = ()
        self._keep_only(next(iter(self._tails)), 0)

    def move_trunk(self, prefix: Tokens) -> Tokens:
        """Makes the trunk the longest cached start of `prefix`, and drops the tails that disagree with it.

        Returns the rest of `prefix`, which is not cached.
        """
        shared = common_length(self._trunk, prefix)
        if shared < len(self._trunk):
            self._trunk = self._trunk[:shared]
            self._keep_only(next(iter(self._tails)), 0)

        new_tokens = prefix[shared:]
        matched = {sequence: common_length(tail, new_tokens) for sequence, tail in self._tails.items()}
        best_sequence = max(matched, key=matched.__getitem__)
        accepted = matched[best_sequence]
        if accepted < len(new_tokens):
            self._keep_only(best_sequence, accepted)
        for sequence in list(self._tails):
            if matched[sequence] < accepted:
                self._drop(sequence)
            else:
                self._tails[sequence] = self._tails[sequence][accepted:]
        self._trunk += new_tokens[:accepted]
        return new_tokens[accepted:]

    def extend_trunk(self, tokens: Tokens) -> list[Row]:
        """Returns the rows that append `tokens`, which `move_trunk` found to be uncached, to the trunk."""
        sequences = list(self._tails)
        rows = [Row(token, position, sequences) for position, token in enumerate(tokens, len(self._trunk))]
        self._trunk += tokens
        return rows

    def add_tails(self, tails: Sequence[Tokens]) -> tuple[list[Row], list[int]]:
        """Returns the rows for the uncached tokens of `tails`, and for each tail the index of its last row."""
        # llama.cpp lets sequences share a new row only if they start the pass at the same length. So a row is keyed by
        # its sequences' cached length, as well as by the tail that leads up to it.
        sequences_by_row: dict[tuple[int, Tokens], list[int]] = {}
        last_rows = []
        claimed: dict[int, Tokens] = {}
        for tail in tails:
            sequence, cached = self._claim_sequence(tail, claimed)
            for end in range(cached + 1, len(tail) + 1):
                sequences_by_row.setdefault((cached, tail[:end]), []).append(sequence)
            last_rows.append(list(sequences_by_row).index((cached, tail)))
        self._tails |= claimed
        last_position = len(self._trunk) - 1
        rows = [Row(tail[-1], last_position + len(tail), ids) for (_, tail), ids in sequences_by_row.items()]
        return rows, last_rows

    def _keep_only(self, kept: int, tail_length: int) -> None:
        """Drops every sequence but `kept`, and rolls its tail back to `tail_length`."""
        for sequence in self._tails.keys() - {kept}:
            self._drop(sequence)
        self._tails[kept] = self._tails[kept][:tail_length]
        self._decoder.remove(kept, len(self._trunk) + tail_length)

    def _drop(self, sequence: int) -> None:
        self._decoder.remove(sequence, 0)
        del self._tails[sequence]

    def _claim_sequence(self, tail: Tokens, claimed: dict[int, Tokens]) -> tuple[int, int]:
        """Finds or forks a sequence that holds a start of `tail` and nothing else, and records it in `claimed`.

        Returns the sequence, and how many tokens of `tail` it has cached.
        """
        # The longest match wins. Among equals, a sequence that can simply be extended beats one that must be forked.
        matches = {}
        for sequence, cached_tail in self._tails.items():
            length = common_length(cached_tail, tail[:-1])
            matches[sequence] = (length, length == len(cached_tail) and sequence not in claimed)
        source = max(matches, key=matches.__getitem__)
        length, can_extend = matches[source]
        sequence = source if can_extend else self._fork(source, length, claimed)

        # Inserting it again makes it the most recently used.
        self._tails.pop(sequence, None)
        self._tails[sequence] = tail[:length]
        claimed[sequence] = tail
        return sequence, length

    def _fork(self, source: int, tail_length: int, claimed: dict[int, Tokens]) -> int:
        """Copies a start of `source` into a free sequence, and evicts the least recently used one if none is free."""
        if len(self._tails) == len(self._sequences):
            self._drop(next(other for other in self._tails if other != source and other not in claimed))
        sequence = min(set(self._sequences) - self._tails.keys())
        self._decoder.copy(source, sequence, len(self._trunk) + tail_length)
        return sequence
