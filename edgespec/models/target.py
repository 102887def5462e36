"""Runs the verifier's trees on a decoder. Each leaf of a tree has a sequence for one step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from edgespec.core import sampling
from edgespec.core.interfaces import Batch, TokenTree
from edgespec.core.lockstep_rules import RULES
from edgespec.core.messages import Draft, Rule
from edgespec.core.sampling import Floats, History
from edgespec.models.decoder import Decoder


@dataclass(frozen=True)
class Logits:
    """A tree's result, with a row of logits and a hidden state for each node."""

    row: Callable[[int], Floats]
    state: Callable[[int], Floats]
    keep: Callable[[int], None]

    def pick(self, node: int, history: History) -> int:
        return sampling.pick(self.row(node), history)

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        return RULES[rule](draft, lambda node: sampling.distribution(self.row(node), history, draft.tokens[:node]), rng)

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]:
        return sampling.logprobs(self.row(node), token, top)

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        return features(self.row(node), token, pick, self.state(node + 1))


def features(logits: Floats, token: int, pick: int, state: Floats) -> Floats:
    return np.concatenate([[logits[pick] - logits[token], sampling.entropy(sampling.softmax(logits))], state])


class DecoderTarget:
    def __init__(self, decoder: Decoder, sequences: int) -> None:
        self._decoder = decoder
        self._free = list(reversed(range(sequences)))
        self._sequence: dict[int, int] = {}  # by slot

    def run(self, batch: Batch) -> list[Logits]:
        for slot, length in batch.trims:
            self._decoder.remove(self._sequence[slot], length)
            if not length:
                self._free.append(self._sequence.pop(slot))
        for source, slot, length in batch.copies:
            self._sequence[slot] = self._free.pop()
            self._decoder.copy(self._sequence[source], self._sequence[slot], length)
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[list[int]] = []
        outputs: list[bool] = []
        keeps = []
        for tree in batch.trees:
            ends = [tree.start + len(tree.trunk)]  # one past each node's position
            for branch in tree.branches:
                ends.append(ends[branch.parent] + 1)
            leaves = self._leaves(tree)
            tokens += [*tree.trunk, *(branch.token for branch in tree.branches)]
            positions += [*range(tree.start, ends[0] - 1), *(end - 1 for end in ends)]
            sequences += [leaves[0]] * (len(tree.trunk) - 1) + leaves
            outputs += [False] * (len(tree.trunk) - 1) + [tree.sampled] * len(ends)
            keeps.append(partial(self._keep, tree.slot, leaves, ends))
        logits = self._decoder.decode(tokens, positions, sequences, outputs)
        results, row = [], 0
        for tree, keep in zip(batch.trees, keeps, strict=True):
            count = tree.sampled * (1 + len(tree.branches))
            results.append(Logits(logits[row : row + count].__getitem__, partial(self._state, row), keep))
            row += count
        return results

    def _state(self, first_row: int, node: int) -> Floats:
        return self._decoder.state(first_row + node)

    def _leaves(self, tree: TokenTree) -> list[list[int]]:
        """For each node, the sequences of the leaves below it. A first child goes on in its parent's sequence."""
        if tree.slot not in self._sequence:
            self._sequence[tree.slot] = self._free.pop()
        leaves = [[self._sequence[tree.slot]]]
        parents = set()
        for _, parent in tree.branches:
            if parent in parents:
                sequence = self._free.pop()
                self._decoder.copy(leaves[0][0], sequence, tree.start)
                ancestor = parent
                while ancestor:
                    leaves[ancestor].append(sequence)
                    ancestor = tree.branches[ancestor - 1].parent
                leaves[0].append(sequence)
            else:
                sequence = leaves[parent][0]
            parents.add(parent)
            leaves.append([sequence])
        return leaves

    def _keep(self, slot: int, leaves: list[list[int]], ends: list[int], node: int) -> None:
        kept = self._sequence[slot] = leaves[node][0]
        if len(ends) > 1:
            self._decoder.remove(kept, ends[node])
        for sequence in leaves[0]:
            if sequence != kept:
                self._decoder.remove(sequence, 0)
                self._free.append(sequence)
