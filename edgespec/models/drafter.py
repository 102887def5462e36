"""A draft model: scores the paths of a draft tree on a decoder, and reuses the KV cache between passes.

The cache is laid out as a trunk and its tails. Every sequence holds the trunk, which is the start of the committed
text. Each then holds a tail of its own, which is a path that was drafted beyond the trunk. When the target accepts
drafted tokens, they move from the tails into the trunk and are not computed again. Tails that it rejected are dropped.
"""

from collections.abc import Sequence

import numpy as np

from edgespec.chat.vocabulary import common_length
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import HORIZON
from edgespec.core.sampling import Floats, top_indices
from edgespec.models.decoder import Decoder

SEQUENCES = 24
BATCH_ROWS = 128
# The KV cache that is needed beyond the context, in tokens, for every sequence to hold a tail of the greatest depth.
TREE_CACHE_TOKENS = SEQUENCES * (HORIZON + 1)

# Up to this many uncached tokens of the prefix ride along in the pass that scores the paths. More get their own pass.
_MAX_CATCH_UP_ROWS = 8
_MASKED_LOGIT = -1e6
# Hidden states are sent as float16, so they are clipped to its range.
_MAX_STATE = 6e4

Tokens = tuple[int, ...]


class DecoderDrafter:
    """Implements `Drafter` on any decoder. The token ids in `padding` are never drafted.

    Without `may_prune`, it scores the whole vocabulary even for a batch that allows pruning.
    """

    def __init__(self, decoder: Decoder, context: int, padding: Sequence[int] = (), *, may_prune: bool = True) -> None:
        self.context = context
        self._decoder = decoder
        self._padding = np.array(padding, np.intp)
        self._may_prune = may_prune
        self._pruned_for: Tokens = ()
        self._trunk: Tokens = ()
        # The tail of each sequence in use, least recently used first.
        self._tails: dict[int, Tokens] = {0: ()}

    def run(self, batch: DraftBatch) -> list[Candidates]:
        if batch.states:
            self._decoder.keep_states()
        self._prune_vocabulary(batch)

        # The prefix's last token stays out of the trunk, because its row may have to run again for its logits.
        uncached = self._move_trunk(batch.prefix[:-1])
        if len(uncached) >= batch.prefill_rows:
            self._prefill(uncached[: batch.prefill_rows])
            return []
        if len(uncached) > _MAX_CATCH_UP_ROWS:
            self._prefill(uncached)
            uncached = ()

        tails = [(*uncached, batch.prefix[-1], *path) for path in batch.paths]
        if sum(map(len, tails)) <= BATCH_ROWS:
            return self._score(tails, batch)
        # Together they might overflow a batch, so each gets its own pass.
        return [self._score([tail], batch)[0] for tail in tails]

    def _prune_vocabulary(self, batch: DraftBatch) -> None:
        prefix = batch.prefix if batch.prune_vocabulary and self._may_prune else ()
        if prefix != self._pruned_for:
            self._pruned_for = prefix
            self._decoder.prune_vocabulary(prefix)

    def _move_trunk(self, prefix: Tokens) -> Tokens:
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

    def _keep_only(self, kept: int, tail_length: int) -> None:
        """Drops every sequence but `kept`, and rolls its tail back to `tail_length`."""
        for sequence in self._tails.keys() - {kept}:
            self._drop(sequence)
        self._tails[kept] = self._tails[kept][:tail_length]
        self._decoder.remove(kept, len(self._trunk) + tail_length)

    def _drop(self, sequence: int) -> None:
        self._decoder.remove(sequence, 0)
        del self._tails[sequence]

    def _prefill(self, tokens: Tokens) -> None:
        """Appends `tokens` to the trunk, and computes no logits."""
        start = len(self._trunk)
        count = len(tokens)
        sequences = [list(self._tails)] * count
        self._decoder.decode(self._in_vocabulary(tokens), range(start, start + count), sequences, [False] * count)
        self._trunk += tokens

    def _score(self, tails: list[Tokens], batch: DraftBatch) -> list[Candidates]:
        """Runs the uncached tokens of `tails` in one pass, and returns the candidates that follow each tail."""
        # llama.cpp lets sequences share a new row only if they start the pass at the same length. So a row is keyed by
        # its sequences' cached length, as well as by the tail that leads up to it.
        rows: dict[tuple[int, Tokens], list[int]] = {}
        last_rows = []
        claimed: dict[int, Tokens] = {}
        for tail in tails:
            sequence, cached = self._claim_sequence(tail, claimed)
            for end in range(cached + 1, len(tail) + 1):
                rows.setdefault((cached, tail[:end]), []).append(sequence)
            last_rows.append((cached, tail))
        self._tails |= claimed

        logits = self._decoder.decode(
            self._in_vocabulary([tail[-1] for _, tail in rows]),
            [len(self._trunk) + len(tail) - 1 for _, tail in rows],
            list(rows.values()),
            [row in last_rows for row in rows],
        )
        logits[:, self._padding] = _MASKED_LOGIT
        output_rows = [row for row in rows if row in last_rows]
        return [self._candidates(logits, output_rows.index(row), batch) for row in last_rows]

    def _candidates(self, logits: Floats, output: int, batch: DraftBatch) -> Candidates:
        scores = logits[output, : batch.vocabulary_size]
        ids = top_indices(scores, batch.width)
        state = b""
        if batch.states:
            state = self._decoder.state(output).clip(-_MAX_STATE, _MAX_STATE).astype("<f2").tobytes()
        return Candidates(ids.astype(np.uint32), scores[ids], state)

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
        if len(self._tails) == SEQUENCES:
            self._drop(next(other for other in self._tails if other != source and other not in claimed))
        sequence = min(set(range(SEQUENCES)) - self._tails.keys())
        self._decoder.copy(source, sequence, len(self._trunk) + tail_length)
        return sequence

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """Replaces the target's added tokens, which the draft model lacks, with token 0. That only costs accuracy."""
        return [token if token < self._decoder.vocabulary_size else 0 for token in tokens]
