"""Wrappers that compute a model's output for each prefix only once.

An evaluation answers one question under many rules and links, so most prefixes recur. Memoizing them saves real time
only: the simulator still charges virtual time for every forward pass.
"""

from dataclasses import replace

import numpy as np

from edgespec.core.interfaces import Batch, Candidates, DraftBatch, Drafter
from edgespec.core.sampling import Floats
from edgespec.models.draft_cache import Tokens
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES
from edgespec.models.target import Logits

_PATHS_PER_PASS = SEQUENCES // 2


class MemoizedDrafter:
    """Implements `Drafter` on top of another. The memo's key is the tokens alone, so `width` must never change."""

    def __init__(self, drafter: Drafter) -> None:
        self.context = drafter.context
        # The candidates that follow each sequence of tokens.
        self.memo: dict[Tokens, Candidates] = {}
        self._drafter = drafter
        self._prefilled = 0

    def start_reply(self) -> None:
        """Makes the next reply pay for its prefill in virtual time, as it would with an empty KV cache."""
        self._prefilled = 0

    def run(self, batch: DraftBatch) -> list[Candidates]:
        # This takes as many passes over a prompt as a real model does. If it took the prompt in one, the device would
        # count that as one very slow draft pass, and stop drafting.
        self._prefilled = batch.prefilled_after(self._prefilled)
        if self._prefilled < len(batch.prefix):
            return []
        return self.score(batch)

    def score(self, batch: DraftBatch) -> list[Candidates]:
        """Returns the candidates after each path. The real model runs only for paths that are not in the memo."""
        missing = tuple(path for path in batch.paths if batch.prefix + path not in self.memo)
        for start in range(0, len(missing), _PATHS_PER_PASS):
            paths = missing[start : start + _PATHS_PER_PASS]
            # An entry must serve every rule, so it always has the hidden state and covers the whole vocabulary.
            real_batch = replace(batch, paths=paths, prefill_rows=BATCH_ROWS, states=True, prune_vocabulary=False)
            results = self._drafter.run(real_batch)
            # The model returns nothing until it has prefilled the whole prefix.
            while not results:
                results = self._drafter.run(real_batch)
            for path, candidates in zip(paths, results, strict=True):
                self.memo[batch.prefix + path] = candidates
        return [self.memo[batch.prefix + path] for path in batch.paths]


class MemoizedTarget:
    """Implements `Target` for one reply at a time.

    `model` is the target model behind the drafter's interface. Asking it for as many candidates as the vocabulary has
    gives whole rows of logits. It runs only when the verifier reaches a node that is not in its memo.
    """

    def __init__(self, model: MemoizedDrafter, vocabulary_size: int) -> None:
        self._model = model
        self._vocabulary_size = vocabulary_size
        # The tokens that a real target would have in its KV cache.
        self._cached: Tokens = ()

    def run(self, batch: Batch) -> list[Logits]:
        (tree,) = batch.trees
        prefix = self._cached[: tree.start] + tree.trunk
        # The tokens between the end of the trunk and each node.
        paths: list[Tokens] = [()]
        for token, parent in tree.branches:
            paths.append((*paths[parent], token))

        def output(node: int) -> Candidates:
            path = paths[node]
            if prefix + path not in self._model.memo:
                # The verifier may go on to any descendant, and scoring them all in one batch is cheaper.
                subtree = tuple(other for other in paths if other[: len(path)] == path)
                size = self._vocabulary_size
                self._model.score(DraftBatch(prefix, subtree, size, size, BATCH_ROWS))
            return self._model.memo[prefix + path]

        def logits(node: int) -> Floats:
            return output(node).logits

        def hidden_state(node: int) -> Floats:
            return np.frombuffer(output(node).state, "<f2")

        def keep(node: int) -> None:
            self._cached = prefix + paths[node]

        return [Logits(logits, hidden_state, keep)]
