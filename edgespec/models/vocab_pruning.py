"""A drafter's working vocabulary: the tokens that are worth scoring, in blocks of neighbouring ids."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# As many as the kernel computes together.
BLOCK = 32
# Tokenizers number their tokens by frequency, near enough.
_FREQUENT_SHARE = 1 / 3
_WINDOW = 2048
_RECENT = 128
# Text with more misses than this, as in a script that the tokenizer numbers late, needs the whole vocabulary.
_MAX_MISSES = 0.15


def working_blocks(prefix: Sequence[int], vocabulary_size: int) -> NDArray[np.bool_] | None:
    """Marks the frequent blocks and those that the prefix has used, or gives None for all."""
    count = -(-vocabulary_size // BLOCK)
    blocks, frequent = np.array(prefix[-_WINDOW:]).clip(max=vocabulary_size - 1) // BLOCK, int(count * _FREQUENT_SHARE)
    used, firsts = np.unique(blocks, return_index=True)
    if ((used >= frequent) & (firsts >= len(blocks) - _RECENT)).sum() > _MAX_MISSES * min(_RECENT, len(blocks)):
        return None
    wanted = np.arange(count) < frequent
    wanted[used] = True
    return wanted
