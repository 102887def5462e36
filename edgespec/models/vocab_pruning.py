"""Vocabulary pruning for a draft model, whose output head is a large share of its weights.

The head computes logits only for a pruned vocabulary: the most frequent tokens, and those that the text has used.
A pruned token can only be missed as a guess. The target model always scores the whole vocabulary.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Tokens are kept or pruned in blocks of consecutive ids. It must equal VOCAB_BLOCK in the kernel's matmul.c.
BLOCK = 32
# Tokenizers number their tokens roughly by frequency, so this share of the lowest ids is always kept.
_FREQUENT_SHARE = 1 / 3
# The blocks of this many of the latest tokens are kept too.
_WINDOW_TOKENS = 2048
# A miss is a token whose block was pruned when it appeared. Too many recent misses turn pruning off. That happens in a
# writing system whose tokens have high ids, for example.
_RECENT_TOKENS = 128
_MAX_MISS_RATE = 0.15


def working_blocks(prefix: Sequence[int], vocabulary_size: int) -> NDArray[np.bool_] | None:
    """Returns a mask of the blocks to compute after `prefix`, or None if the whole vocabulary is needed."""
    block_count = (vocabulary_size + BLOCK - 1) // BLOCK
    frequent_count = int(block_count * _FREQUENT_SHARE)
    window = np.array(prefix[-_WINDOW_TOKENS:]).clip(0, vocabulary_size - 1) // BLOCK
    used_blocks, first_uses = np.unique(window, return_index=True)

    is_recent_miss = (used_blocks >= frequent_count) & (first_uses >= len(window) - _RECENT_TOKENS)
    if is_recent_miss.sum() > _MAX_MISS_RATE * min(_RECENT_TOKENS, len(window)):
        return None
    mask = np.arange(block_count) < frequent_count
    mask[used_blocks] = True
    return mask
