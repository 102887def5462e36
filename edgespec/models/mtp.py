"""Drafts on the server with the target's own multi-token-prediction (MTP) head, in place of a draft model.

The head is one more layer. Its row takes a token, and the hidden state of the position before that token. It gives the
logits of the next token, and a hidden state of its own. For committed text, the input states are the target's, which
are noted after every step. For a drafted token, the input is what the head gave for that token's parent.

The head's KV cache keeps only rows that had the target's states. A drafted path is short and the head is small, so each
pass computes its paths again, in sequences that it then frees.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from edgespec.core.hints import Path
from edgespec.core.interfaces import Batch, Candidates, ReplyDraft, TokenTree
from edgespec.core.sampling import Floats
from edgespec.models.decoder import Decoder
from edgespec.models.drafter import BATCH_ROWS, top_candidates
from edgespec.models.target import DecoderTarget, Logits

# The head starts to read a reply this far back at most. A draft's window has at least this many tokens in a row.
_MAX_BACKLOG = 56
# The states that are kept for a slot. The last few may be those of rejected tokens.
_KEPT_STATES = 64


class MtpHead(Decoder, Protocol):
    state_size: int

    def target_states(self, rows: int) -> Floats:
        """Returns the hidden states of all the rows in the target's last pass."""

    def predict(
        self,
        tokens: Sequence[int],
        states: Floats,
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> tuple[Floats, Floats]:
        """Like `decode`, with an input state for each row. Also returns the output state of each row."""


class _Row(NamedTuple):
    token: int
    state: Floats
    position: int
    sequence: int


class _Noted(NamedTuple):
    """The target's hidden states at the positions from `start` on."""

    start: int
    states: Floats


@dataclass
class _Reading:
    """How far the head has read one reply."""

    # The reply's position that is 0 in the head's KV cache, and that of the first token which this lacks.
    origin: int
    end: int
    # The token at `end` is the draft tree's root. This is its input state.
    root_state: Floats
    # The state that the head gave at each path, which is the input of that path's children.
    child_states: dict[Path, Floats] = field(default_factory=dict)


class StateNotingTarget(DecoderTarget):
    """A target that notes the latest hidden states of each slot. It must verify only chains."""

    def __init__(self, decoder: Decoder, sequences: int, head: MtpHead) -> None:
        super().__init__(decoder, sequences)
        self._head = head
        self.noted: dict[int, _Noted] = {}

    def _prepare_cache(self, batch: Batch) -> None:
        super()._prepare_cache(batch)
        for slot, length in batch.trims:
            if length == 0:
                self.noted.pop(slot, None)

    def _run_pass(self, trees: Sequence[TokenTree]) -> list[Logits]:
        results = super()._run_pass(trees)
        states = self._head.target_states(sum(tree.rows for tree in trees))
        for tree in trees:
            tree_states, states = states[: tree.rows], states[tree.rows :]
            earlier = self.noted.get(tree.slot)
            if earlier and earlier.start <= tree.start:
                tree_states = np.concatenate([earlier.states[: tree.start - earlier.start], tree_states])
            kept = tree_states[-_KEPT_STATES:].copy()
            self.noted[tree.slot] = _Noted(tree.start + tree.rows - len(kept), kept)
        return results


class MtpDrafter:
    """Implements `ServerDrafter`. The head has a sequence for each of `slots`, and after those one for each path."""

    def __init__(self, head: MtpHead, target: StateNotingTarget, slots: int, padding: Sequence[int]) -> None:
        self._head = head
        self._target = target
        self._slots = slots
        self._padding = np.array(padding, np.intp)
        self._readings: dict[int, _Reading] = {}

    def run(self, drafts: Sequence[ReplyDraft]) -> list[list[Candidates]]:
        # Several replies get the whole vocabulary, so that one user's text has no effect on another's guesses.
        self._head.prune_vocabulary(drafts[0].batch.prefix if len(drafts) == 1 else ())
        backlog = [row for draft in drafts for row in self._catch_up(draft)]
        for start in range(0, len(backlog), BATCH_ROWS):
            self._predict(backlog[start : start + BATCH_ROWS], outputs=[])

        scored: dict[tuple[int, Path], Candidates] = {}
        # Another source may have drafted a path. The head then has to work its way down it, a token in each round.
        while unscored := [
            (each, path) for each in drafts for path in each.batch.paths if (each.slot, path) not in scored
        ]:
            scored |= self._score(unscored)
        return [[scored[draft.slot, path] for path in draft.batch.paths] for draft in drafts]

    def _catch_up(self, draft: ReplyDraft) -> list[_Row]:
        """Returns the rows of the committed tokens that the head has not read, but for the last, which is the root."""
        root = draft.position - 1
        reading = None if draft.is_new else self._readings[draft.slot]
        if reading and reading.end == root:
            return []
        noted = self._target.noted.get(draft.target_slot)
        if not noted or noted.start >= root:
            # All of the prompt but the root was in the prefix cache. This one guess will be poor.
            noted = _Noted(root - 1, np.zeros((1, self._head.state_size), np.float32))
        earliest = max(noted.start + 1, root - _MAX_BACKLOG)
        if not reading or reading.end < earliest:
            self._head.remove(draft.slot, 0)
            origin = start = earliest
        else:
            origin, start = reading.origin, reading.end
        self._readings[draft.slot] = _Reading(origin, root, noted.states[root - 1 - noted.start])
        return [
            _Row(draft.batch.prefix[at - draft.position], noted.states[at - 1 - noted.start], at - origin, draft.slot)
            for at in range(start, root)
        ]

    def _score(self, wanted: list[tuple[ReplyDraft, Path]]) -> dict[tuple[int, Path], Candidates]:
        """Runs as many paths as fit in a batch, each as far as its states are known. Returns those that are whole."""
        rows: list[_Row] = []
        ends = []
        for sequence, (draft, path) in enumerate(wanted, self._slots):
            if len(rows) + 1 + len(path) > BATCH_ROWS:
                break
            reading = self._readings[draft.slot]
            root = reading.end - reading.origin
            self._head.copy(draft.slot, sequence, root)
            rows.append(_Row(draft.batch.prefix[-1], reading.root_state, root, sequence))
            depth = 0
            while depth < len(path) and path[:depth] in reading.child_states:
                rows.append(_Row(path[depth], reading.child_states[path[:depth]], root + depth + 1, sequence))
                depth += 1
            ends.append((draft, path[:depth], depth == len(path), len(rows) - 1))

        outputs = [row for _, _, is_whole, row in ends if is_whole]
        logits, states = self._predict(rows, outputs)
        scored = {}
        for draft, path, is_whole, row in ends:
            self._head.remove(rows[row].sequence, 0)
            self._readings[draft.slot].child_states[path] = states[row]
            if is_whole:
                scored[draft.slot, path] = top_candidates(logits[outputs.index(row)], self._padding, draft.batch)
        return scored

    def _predict(self, rows: list[_Row], outputs: list[int]) -> tuple[Floats, Floats]:
        return self._head.predict(
            [row.token for row in rows],
            np.stack([row.state for row in rows]),
            [row.position for row in rows],
            [[row.sequence] for row in rows],
            [index in outputs for index in range(len(rows))],
        )
