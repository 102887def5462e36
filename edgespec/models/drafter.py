"""Draft models on a decoder: they score the paths of draft trees, for one reply on a device or many on a server."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.core.interfaces import Candidates, DraftBatch, ReplyDraft
from edgespec.core.messages import HORIZON
from edgespec.core.sampling import Floats, top_indices
from edgespec.models.decoder import Decoder
from edgespec.models.draft_cache import DraftCache, Row, Tokens
from edgespec.models.image_rows import prefill_through_images
from edgespec.models.recurrent_draft_cache import RecurrentDraftCache

SEQUENCES = 24
BATCH_ROWS = 128
# The KV cache that is needed beyond the context, in tokens, for every sequence to hold a tail of the greatest depth.
TREE_CACHE_TOKENS = SEQUENCES * (HORIZON + 1)
MASKED_LOGIT = -1e6

# Up to this many uncached tokens of the prefix ride along in the pass that scores the paths. More get their own pass.
_MAX_CATCH_UP_ROWS = 8
# Hidden states are sent as float16, so they are clipped to its range.
_MAX_STATE = 6e4

_Cache = DraftCache | RecurrentDraftCache


class DecoderDrafter:
    """Implements `Drafter` on any decoder. The token ids in `padding` are never drafted.

    Without `may_prune`, it scores the whole vocabulary even for a batch that allows pruning. A negative id in a prefix
    stands for the embedding that `image_rows` has for it at that time.

    `loras` names the adapters that the decoder has. A batch that names any other runs with none.
    """

    def __init__(
        self,
        decoder: Decoder,
        context: int,
        padding: Sequence[int] = (),
        *,
        may_prune: bool = True,
        image_rows: Mapping[int, Floats] | None = None,
        loras: Collection[str] = (),
    ) -> None:
        self.context = context
        self._scorer = _Scorer(decoder, padding, {} if image_rows is None else image_rows, may_prune=may_prune)
        self._cache = _make_cache(decoder, range(SEQUENCES))
        self._decoder = decoder
        self._loras = loras
        # The adapter with which the KV cache was computed. It is None before the first pass.
        self._lora: str | None = None

    def run(self, batch: DraftBatch) -> list[Candidates]:
        lora = batch.lora if batch.lora in self._loras else ""
        if lora != self._lora:
            self._cache.clear()
            self._decoder.use_lora(lora)
            self._lora = lora
        return self._scorer.run({self._cache: batch})[0]


class DecoderServerDrafter:
    """Implements `ServerDrafter` on a decoder. Each of its `slots` gets an equal share of the decoder's `sequences`."""

    def __init__(
        self, decoder: Decoder, slots: int, sequences: int, padding: Sequence[int] = (), *, may_prune: bool = True
    ) -> None:
        self._scorer = _Scorer(decoder, padding, {}, may_prune=may_prune)
        share = sequences // slots
        self._caches = [_make_cache(decoder, range(slot * share, (slot + 1) * share)) for slot in range(slots)]

    def run(self, drafts: Sequence[ReplyDraft]) -> list[list[Candidates]]:
        for draft in drafts:
            # To reuse a prefix from the slot's last reply would let timing reveal one user's prompt to another.
            if draft.is_new:
                self._caches[draft.slot].clear()
        return self._scorer.run({self._caches[draft.slot]: draft.batch for draft in drafts})


def _make_cache(decoder: Decoder, sequences: range) -> _Cache:
    return RecurrentDraftCache(decoder, sequences) if decoder.is_recurrent else DraftCache(decoder, sequences)


class _Scorer:
    """Runs the batches of any number of replies together, each on its own part of the KV cache."""

    def __init__(
        self, decoder: Decoder, padding: Sequence[int], image_rows: Mapping[int, Floats], *, may_prune: bool
    ) -> None:
        self._image_rows = image_rows
        self._decoder = decoder
        self._padding = np.array(padding, np.intp)
        self._may_prune = may_prune

    def run(self, batches: dict[_Cache, DraftBatch]) -> list[list[Candidates]]:
        """Returns each batch's candidates, in order."""
        if any(batch.states for batch in batches.values()):
            self._decoder.keep_states()
        self._prune_vocabulary(list(batches.values()))

        tails = {cache: self._catch_up(cache, batch) for cache, batch in batches.items()}
        results: dict[_Cache, list[Candidates]] = {cache: [] for cache in batches}
        for group in _in_groups_that_fit(tails):
            rows: list[Row] = []
            last_rows: list[tuple[_Cache, int]] = []
            for cache, cache_tails in group.items():
                new_rows, new_last_rows = cache.add_tails(cache_tails)
                last_rows += [(cache, len(rows) + index) for index in new_last_rows]
                rows += new_rows
            outputs = sorted({index for _, index in last_rows})
            logits = self._decode(rows, outputs)
            for cache, index in last_rows:
                results[cache].append(self._candidates(logits, outputs.index(index), batches[cache]))
        return list(results.values())

    def _prune_vocabulary(self, batches: list[DraftBatch]) -> None:
        # Several replies get the whole vocabulary, so that one user's text has no effect on another's guesses.
        prunes = self._may_prune and len(batches) == 1 and batches[0].prune_vocabulary
        self._decoder.prune_vocabulary(batches[0].prefix if prunes else ())

    def _catch_up(self, cache: _Cache, batch: DraftBatch) -> list[Tokens]:
        """Prefills what it must of the prefix. Returns the tails to score, or none if the prefill is not complete."""
        # The prefix's last token stays out of the trunk, because its row may have to run again for its logits.
        uncached = cache.move_trunk(batch.prefix[:-1])
        if len(uncached) >= batch.prefill_rows:
            self._prefill(cache, uncached[: batch.prefill_rows])
            return []
        if len(uncached) > _MAX_CATCH_UP_ROWS:
            self._prefill(cache, uncached)
            uncached = ()
        return [(*uncached, batch.prefix[-1], *path) for path in batch.paths]

    def _prefill(self, cache: _Cache, tokens: Tokens) -> None:
        for start in range(0, len(tokens), BATCH_ROWS):
            self._decode(cache.extend_trunk(tokens[start : start + BATCH_ROWS]), outputs=[])

    def _decode(self, rows: list[Row], outputs: list[int]) -> Floats:
        """Returns the logits of the rows whose indices are in `outputs`."""
        # The target's added tokens, which the draft model lacks, become token 0. That only costs accuracy.
        tokens = [row.token if row.token < self._decoder.vocabulary_size else 0 for row in rows]
        positions = [row.position for row in rows]
        sequences = [row.sequences for row in rows]
        embeddings = {index: self._image_rows[token] for index, token in enumerate(tokens) if token < 0}
        done = prefill_through_images(self._decoder, tokens, embeddings, positions, sequences)
        if done == len(rows):
            return np.empty(0)
        flags = [index in outputs for index in range(done, len(rows))]
        return self._decoder.decode(tokens[done:], positions[done:], sequences[done:], flags)

    def _candidates(self, logits: Floats, output: int, batch: DraftBatch) -> Candidates:
        candidates = top_candidates(logits[output], self._padding, batch)
        if not batch.states:
            return candidates
        state = self._decoder.state(output).clip(-_MAX_STATE, _MAX_STATE)
        return candidates._replace(state=state.astype("<f2").tobytes())


def top_candidates(logits: Floats, padding: NDArray[np.intp], batch: DraftBatch) -> Candidates:
    """Returns the likeliest tokens of one row. It overwrites the logits of the ids in `padding`."""
    logits[padding] = MASKED_LOGIT
    scores = logits[: batch.vocabulary_size]
    if not np.isfinite(scores.max()):
        # A draft model that overflows on some text only makes useless guesses there.
        scores = np.zeros_like(scores)
    ids = top_indices(scores, batch.width)
    return Candidates(ids.astype(np.uint32), scores[ids])


def _in_groups_that_fit(tails: dict[_Cache, list[Tokens]]) -> Iterator[dict[_Cache, list[Tokens]]]:
    """Splits the tails into groups that each fit in one batch, even if none of their tokens is cached."""
    group: dict[_Cache, list[Tokens]] = {}
    rows = 0
    for cache, cache_tails in tails.items():
        for tail in cache_tails:
            if group and rows + len(tail) > BATCH_ROWS:
                yield group
                group = {}
                rows = 0
            group.setdefault(cache, []).append(tail)
            rows += len(tail)
    if group:
        yield group
