"""A target model: verifies the token trees of a step in one forward pass of a decoder, or a few (passes.py).

Tree attention is expressed with sequence ids. Each leaf of a tree gets its own sequence for the step, and each row
belongs to the sequences of all the leaves below it. So a row attends to its ancestors and to no other branch. After
the step, the reply keeps one sequence that holds the accepted path, and the others are freed. No KV data is copied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edgespec.core import sampling
from edgespec.core.interfaces import Batch, TokenTree
from edgespec.core.lockstep_rules import RULES
from edgespec.core.messages import Draft, Rule
from edgespec.core.sampling import Floats, History
from edgespec.models.decoder import Decoder
from edgespec.models.image_rows import prefill_through_images
from edgespec.models.passes import plan_passes


@dataclass(frozen=True)
class Logits:
    """The `TreeResult` of one tree. `row` gives a node's logits, and `state` its hidden state."""

    row: Callable[[int], Floats]
    state: Callable[[int], Floats]
    keep: Callable[[int], None]

    def pick(self, node: int, history: History) -> int:
        return sampling.pick(self.row(node), history)

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        def target_distribution(node: int) -> Floats:
            return sampling.distribution(self.row(node), history, draft.tokens[:node])

        return RULES[rule](draft, target_distribution, rng)

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]:
        return sampling.logprobs(self.row(node), token, top)

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        return features(self.row(node), token, pick, self.state(node + 1))


def features(logits: Floats, token: int, pick: int, state: Floats) -> Floats:
    """Returns WISV's input for a drafted `token` that is not the target's `pick`: logit gap, entropy, hidden state."""
    gap = logits[pick] - logits[token]
    entropy = sampling.entropy(sampling.softmax(logits))
    return np.concatenate([[gap, entropy], state])


class DecoderTarget:
    """Implements `Target` on a decoder that has `sequences` sequence ids."""

    def __init__(self, decoder: Decoder, sequences: int) -> None:
        self._decoder = decoder
        self._free = list(reversed(range(sequences)))
        self._sequence_of_slot: dict[int, int] = {}
        # The saved states of a recurrent decoder, by slot and by length.
        self._checkpoints: dict[int, dict[int, bytes]] = {}

    def run(self, batch: Batch) -> list[Logits]:
        self._prepare_cache(batch)
        passes = plan_passes(batch.trees, is_recurrent=self._decoder.is_recurrent)
        by_slot = {}
        for trees in passes:
            for tree, result in zip(trees, self._run_pass(trees), strict=True):
                by_slot[tree.slot] = result if trees is passes[-1] else _copied(result, tree)
        return [by_slot[tree.slot] for tree in batch.trees]

    def _run_pass(self, trees: Sequence[TokenTree]) -> list[Logits]:
        """The results are valid until the next pass."""
        self._decoder.use_lora(trees[0].lora)
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[list[int]] = []
        outputs: list[bool] = []
        keep_functions = []
        for tree in trees:
            leaves = self._assign_sequences(tree)
            ends = _path_ends(tree)
            # The trunk's last row is node 0. The rows before it are prefill, and need no logits.
            prefill_rows = len(tree.trunk) - 1
            tree_positions = [*range(tree.start, tree.start + prefill_rows), *(end - 1 for end in ends)]
            tree_sequences = [leaves[0]] * prefill_rows + leaves
            done = prefill_through_images(self._decoder, tree.trunk, tree.embeddings, tree_positions, tree_sequences)
            tokens += [*tree.trunk[done:], *(branch.token for branch in tree.branches)]
            positions += tree_positions[done:]
            sequences += tree_sequences[done:]
            outputs += ([False] * prefill_rows + [tree.sampled] * len(ends))[done:]
            keep_functions.append(partial(self._keep, tree.slot, leaves, ends))
        logits = self._decoder.decode(tokens, positions, sequences, outputs) if tokens else np.empty(0)
        for tree in trees:
            if tree.checkpoints:
                self._update_checkpoints(tree)

        results = []
        first_row = 0
        for tree, keep in zip(trees, keep_functions, strict=True):
            output_rows = 1 + len(tree.branches) if tree.sampled else 0
            tree_logits = logits[first_row : first_row + output_rows]
            results.append(Logits(tree_logits.__getitem__, partial(self._state, first_row), keep))
            first_row += output_rows
        return results

    def _prepare_cache(self, batch: Batch) -> None:
        """Rolls back or frees the batch's trimmed slots, and then shares cached prefixes with its new ones."""
        for slot, length in batch.trims:
            self._cut(slot, length)
            if length == 0:
                self._free.append(self._sequence_of_slot.pop(slot))
                self._checkpoints.pop(slot, None)
        for source, slot, length in batch.copies:
            self._sequence_of_slot[slot] = self._free.pop()
            self._decoder.copy(self._sequence_of_slot[source], self._sequence_of_slot[slot], length)
            if source in self._checkpoints:
                self._checkpoints[slot] = self._checkpoints[source]
                self._cut(slot, length)

    def _cut(self, slot: int, length: int) -> None:
        sequence = self._sequence_of_slot[slot]
        if saved := self._checkpoints.get(slot):
            self._checkpoints[slot] = {end: state for end, state in saved.items() if end <= length}
            if length in saved:
                self._decoder.restore_checkpoint(sequence, saved[length])
        self._decoder.remove(sequence, length)

    def _update_checkpoints(self, tree: TokenTree) -> None:
        """Forgets the slot's checkpoints that the tree does not list, and saves the one that it has just reached."""
        saved = {end: state for end, state in self._checkpoints.get(tree.slot, {}).items() if end in tree.checkpoints}
        end = tree.start + len(tree.trunk)
        if end in tree.checkpoints:
            saved[end] = self._decoder.save_checkpoint(self._sequence_of_slot[tree.slot])
        self._checkpoints[tree.slot] = saved

    def _assign_sequences(self, tree: TokenTree) -> list[list[int]]:
        """Gives each leaf a sequence. Returns, for each node, the sequences of the leaves at or below it.

        A node's first child continues its parent's sequence. Each later child forks a new one.
        """
        if tree.slot not in self._sequence_of_slot:
            self._sequence_of_slot[tree.slot] = self._free.pop()
        root_sequence = self._sequence_of_slot[tree.slot]
        leaves = [[root_sequence]]
        has_child = set()
        for _, parent in tree.branches:
            if parent in has_child:
                sequence = self._free.pop()
                self._decoder.copy(root_sequence, sequence, tree.start)
                ancestor = parent
                while ancestor != 0:
                    leaves[ancestor].append(sequence)
                    ancestor = tree.branches[ancestor - 1].parent
                leaves[0].append(sequence)
            else:
                sequence = leaves[parent][0]
            has_child.add(parent)
            leaves.append([sequence])
        return leaves

    def _state(self, first_row: int, node: int) -> Floats:
        return self._decoder.state(first_row + node)

    def _keep(self, slot: int, leaves: list[list[int]], ends: list[int], node: int) -> None:
        """Keeps the path to `node` as the slot's sequence, and removes the rejected rows from the KV cache."""
        kept = leaves[node][0]
        self._sequence_of_slot[slot] = kept
        has_drafted_rows = len(ends) > 1
        if has_drafted_rows:
            self._decoder.remove(kept, ends[node])
        for sequence in leaves[0]:
            if sequence != kept:
                self._decoder.remove(sequence, 0)
                self._free.append(sequence)


def _copied(result: Logits, tree: TokenTree) -> Logits:
    nodes = range(1 + len(tree.branches) if tree.sampled else 0)
    rows = [result.row(node).copy() for node in nodes]
    states = [result.state(node).copy() for node in nodes]
    return Logits(rows.__getitem__, states.__getitem__, result.keep)


def _path_ends(tree: TokenTree) -> list[int]:
    """Returns, for each node, the length of the text up to and including it. That is its position plus one."""
    ends = [tree.start + len(tree.trunk)]
    for branch in tree.branches:
        ends.append(ends[branch.parent] + 1)
    return ends
