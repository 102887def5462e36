"""The interface to a transformer's forward pass and its KV cache, modelled on llama.cpp's.

The KV cache is one pool, shared by numbered sequences. A cached token may belong to several sequences, and a row
attends to the earlier tokens of its own. That is how the branches of a token tree, and replies with a common prefix,
share their cache.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edgespec.core.prompt import no_images_error
from edgespec.core.sampling import Floats


class Decoder(Protocol):
    vocabulary_size: int
    # Whether it keeps a recurrent state, which `copy` takes whole and `remove` can roll back by a few tokens at most.
    is_recurrent: bool = False

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[Sequence[int]],
        outputs: Sequence[bool],
    ) -> Floats:
        """Runs one forward pass, for prefill or decode, and adds its rows to the KV cache.

        Each argument has one item for each row. A row that lies on several branches of a tree lists all their
        sequences. Returns the logits of the rows flagged in `outputs`, in order. They are valid until the next pass.
        """

    def prefill_embeddings(
        self, embeddings: Floats, positions: Sequence[int], sequences: Sequence[Sequence[int]]
    ) -> None:
        """Like `decode` with no outputs, for rows that have an image's embeddings in place of tokens."""
        raise no_images_error()

    def copy(self, source: int, destination: int, end: int) -> None:
        """Lets the empty sequence `destination` share the cached positions of `source` below `end`."""

    def remove(self, sequence: int, start: int) -> None:
        """Rolls `sequence` back, by dropping its cached positions from `start` on."""

    def save_checkpoint(self, sequence: int) -> bytes:
        """Returns the recurrent state of `sequence`, without its KV cache. Only a recurrent decoder needs this."""
        raise TypeError("this decoder has no recurrent state")

    def restore_checkpoint(self, sequence: int, checkpoint: bytes) -> None:
        """Replaces the recurrent state of `sequence`. After this, `remove` can cut its KV cache to the same length."""
        raise TypeError("this decoder has no recurrent state")

    def use_lora(self, name: str) -> None:
        """Applies that LoRA adapter to later passes, or none if `name` is empty."""
        assert not name

    def keep_states(self) -> None:
        """Makes later passes keep their final hidden states. A decoder that cannot do so ignores this."""
        return

    def state(self, output: int) -> Floats:
        """Returns the hidden state behind row `output` of the last logits, or an empty array if none are kept."""
        return np.empty(0)

    def prune_vocabulary(self, prefix: Sequence[int]) -> None:
        """Lets later passes compute logits only for the pruned vocabulary of `prefix` (see vocab_pruning.py).

        An empty prefix restores the whole vocabulary. A decoder that cannot prune ignores this.
        """
        return
