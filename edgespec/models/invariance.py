"""Measures whether a decoder is batch-invariant: whether a row gets the same logits in any batch."""

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.models.decoder import Decoder

_STEP_ROWS = (16, 1, 2, 5)
# Tokens of another sequence. Freeing them leaves a hole at the front of the KV cache, which later rows fill.
_DECOY_TOKENS = 4


def batch_gap(decoder: Decoder, max_rollback_tokens: int | None) -> float:
    """Returns the most that any logit differs between one large step and several small ones over the same tokens.

    The small steps imitate speculative decoding. They leave the KV cache out of position order, as a tree does. Each
    also runs one drafted row and rolls it back, if `max_rollback_tokens` allows. The cache is empty afterwards.
    """
    total = sum(_STEP_ROWS)
    tokens = np.random.default_rng(0).integers(min(1000, decoder.vocabulary_size), size=total + 1).tolist()

    def forward(start: int, count: int, sequence: int = 0) -> Floats:
        end = start + count
        return decoder.decode(tokens[start:end], range(start, end), [[sequence]] * count, [True] * count).copy()

    expected = forward(0, total)
    decoder.remove(0, 0)
    forward(0, _DECOY_TOKENS, sequence=1)

    gap = 0.0
    start = 0
    for count in _STEP_ROWS:
        can_roll_back = max_rollback_tokens is None or count <= max_rollback_tokens
        logits = forward(start, count + 1 if can_roll_back else count)
        gap = max(gap, float(np.abs(logits[:count] - expected[start : start + count]).max()))
        start += count
        decoder.remove(0, start)
        decoder.remove(1, 0)
    decoder.remove(0, 0)
    return gap
