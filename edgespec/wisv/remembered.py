"""Models that compute each prefix once, for many replies to one question. Virtual time is charged as ever."""

from dataclasses import replace

import numpy as np

from edgespec.core.interfaces import Batch, Candidates, DraftBatch, Drafter
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, Tokens
from edgespec.models.target import Logits


class RememberedDrafter:
    """Every batch must ask for the same width."""

    def __init__(self, drafter: Drafter) -> None:
        self.context = drafter.context
        self.known: dict[Tokens, Candidates] = {}
        # How much of this reply it has read. Set it to 0 for the next.
        self.read = 0
        self._drafter = drafter

    def run(self, batch: DraftBatch) -> list[Candidates]:
        """It reads a prompt in parts, as a model does. Or the device would find its one pass too slow, and rest."""
        self.read = batch.prefilled_after(self.read)
        return [] if self.read < len(batch.prefix) else self.score(batch)

    def score(self, batch: DraftBatch) -> list[Candidates]:
        missing = tuple(path for path in batch.paths if batch.prefix + path not in self.known)
        for start in range(0, len(missing), SEQUENCES // 2):
            paths = missing[start : start + SEQUENCES // 2]
            part = replace(batch, paths=paths, prefill_rows=BATCH_ROWS, states=True, prune_vocabulary=False)
            while not (found := self._drafter.run(part)):
                pass
            self.known.update(zip((batch.prefix + path for path in part.paths), found, strict=True))
        return [self.known[batch.prefix + path] for path in batch.paths]


class RememberedTarget:
    """For one reply at a time. `model` gives whole rows of logits. It runs only below nodes that are reached."""

    def __init__(self, model: RememberedDrafter, vocabulary_size: int) -> None:
        self._model, self._size = model, vocabulary_size
        self._tokens: Tokens = ()

    def run(self, batch: Batch) -> list[Logits]:
        (tree,) = batch.trees
        prefix = self._tokens[: tree.start] + tree.trunk
        paths: list[Tokens] = [()]
        for token, parent in tree.branches:
            paths.append((*paths[parent], token))

        def scored(node: int) -> Candidates:
            if prefix + paths[node] not in self._model.known:
                below = tuple(path for path in paths if path[: len(paths[node])] == paths[node])
                self._model.score(DraftBatch(prefix, below, self._size, self._size, BATCH_ROWS))
            return self._model.known[prefix + paths[node]]

        def keep(node: int) -> None:
            self._tokens = prefix + paths[node]

        return [Logits(lambda node: scored(node).logits, lambda node: np.frombuffer(scored(node).state, "<f2"), keep)]
