"""Runs a device's paths on a decoder, reusing what its cache holds of them."""

from collections.abc import Sequence

import numpy as np

from edgespec.chat.vocabulary import common_length
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import HORIZON
from edgespec.core.sampling import top_indices
from edgespec.models.decoder import Decoder

SEQUENCES = 24
BATCH_ROWS = 128
# Cells beyond the context, for every sequence to hold a path of its own.
TREE_CELLS = SEQUENCES * (HORIZON + 1)

_NEVER = -1e6

Tokens = tuple[int, ...]


class DecoderDrafter:
    """Every sequence holds the same trunk, and then a tail of its own. `padding` ids are never drafted."""

    def __init__(self, decoder: Decoder, context: int, padding: Sequence[int] = ()) -> None:
        self.context = context
        self._decoder = decoder
        self._padding = np.array(padding, np.intp)
        self._focus: Tokens = ()
        self._trunk: Tokens = ()
        self._tails: dict[int, Tokens] = {0: ()}  # by sequence, least recently used first

    def run(self, batch: DraftBatch) -> list[Candidates]:
        if batch.states:
            self._decoder.keep_states()
        if (focus := batch.prefix if batch.prune_vocabulary else ()) != self._focus:
            self._focus = focus
            self._decoder.focus(focus)
        # The prefix's last token stays out of the trunk, since its row may be needed again for its logits.
        unread = self._follow(batch.prefix[:-1])
        if len(unread) >= batch.prefill_rows:
            self._read(unread[: batch.prefill_rows])
            return []
        if len(unread) > 8:
            self._read(unread)
            unread = ()
        tails = [(*unread, batch.prefix[-1], *path) for path in batch.paths]
        together = sum(map(len, tails)) <= BATCH_ROWS
        return [each for group in ([tails] if together else [[t] for t in tails]) for each in self._score(group, batch)]

    def _follow(self, prefix: Tokens) -> Tokens:
        """Makes the trunk as much of `prefix` as the cache holds, drops dead branches, and returns what is left."""
        shared = common_length(self._trunk, prefix)
        if shared < len(self._trunk):
            self._trunk = self._trunk[:shared]
            self._only(next(iter(self._tails)), 0)
        rest = prefix[shared:]
        held = {sequence: common_length(tail, rest) for sequence, tail in self._tails.items()}
        longest = max(held, key=held.__getitem__)
        count = held[longest]
        if count < len(rest):
            self._only(longest, count)
        for sequence in list(self._tails):
            if held[sequence] < count:
                self._drop(sequence)
            else:
                self._tails[sequence] = self._tails[sequence][count:]
        self._trunk += rest[:count]
        return rest[count:]

    def _only(self, kept: int, length: int) -> None:
        for sequence in self._tails.keys() - {kept}:
            self._drop(sequence)
        self._tails[kept] = self._tails[kept][:length]
        self._decoder.remove(kept, len(self._trunk) + length)

    def _drop(self, sequence: int) -> None:
        self._decoder.remove(sequence, 0)
        del self._tails[sequence]

    def _read(self, tokens: Tokens) -> None:
        start, count = len(self._trunk), len(tokens)
        self._decoder.decode(
            self._known(tokens), range(start, start + count), [[*self._tails]] * count, [False] * count
        )
        self._trunk += tokens

    def _score(self, tails: list[Tokens], batch: DraftBatch) -> list[Candidates]:
        # Sequences share a new row only if they start the step level, which llama.cpp insists on.
        rows: dict[tuple[int, Tokens], list[int]] = {}  # (cached length, tail up to the row) -> sequences
        claimed: dict[int, Tokens] = {}
        wanted = []
        for tail in tails:
            sequence, held = self._claim(tail, claimed)
            for end in range(held + 1, len(tail) + 1):
                rows.setdefault((held, tail[:end]), []).append(sequence)
            wanted.append((held, tail))
        self._tails |= claimed
        flagged = [row for row in rows if row in wanted]
        logits = self._decoder.decode(
            self._known([tail[-1] for _, tail in rows]),
            [len(self._trunk) + len(tail) - 1 for _, tail in rows],
            list(rows.values()),
            [row in wanted for row in rows],
        )
        logits[:, self._padding] = _NEVER
        candidates = []
        for row in map(flagged.index, wanted):
            scores = logits[row, : batch.vocabulary_size]
            ids = top_indices(scores, batch.width)
            state = self._decoder.state(row).clip(-6e4, 6e4).astype("<f2").tobytes() if batch.states else b""
            candidates.append(Candidates(ids.astype(np.uint32), scores[ids], state))
        return candidates

    def _claim(self, tail: Tokens, claimed: dict[int, Tokens]) -> tuple[int, int]:
        """A sequence that holds the start of `tail` and nothing more, and how much of it."""
        fit = {
            sequence: (length := common_length(held, tail[:-1]), length == len(held) and sequence not in claimed)
            for sequence, held in self._tails.items()
        }
        source = sequence = max(fit, key=fit.__getitem__)
        length, extends = fit[source]
        if not extends:
            if len(self._tails) == SEQUENCES:
                self._drop(next(each for each in self._tails if each != source and each not in claimed))
            sequence = min(set(range(SEQUENCES)) - self._tails.keys())
            self._decoder.copy(source, sequence, len(self._trunk) + length)
        self._tails.pop(sequence, None)
        self._tails[sequence], claimed[sequence] = tail[:length], tail
        return sequence, length

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target may have added tokens that the drafter lacks. Any stand-in only costs a guess."""
        return [token if token < self._decoder.vocabulary_size else 0 for token in tokens]
