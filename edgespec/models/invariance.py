"""Measures whether a decoder's logits depend on the batch."""

import numpy as np

from edgespec.models.decoder import Decoder

_STEPS = (16, 1, 2, 5)
_DECOYS = 4


def batch_gap(decoder: Decoder, max_rollback_tokens: int | None) -> float:
    """The most that a logit moves between one large step and several small ones. Leaves the cache empty.

    The small steps' cells lie out of order, as a tree leaves them. Each also drafts a row and takes it back, if the
    decoder can `max_rollback_tokens` one.
    """
    tokens = np.random.default_rng(0).integers(min(1000, decoder.vocabulary_size), size=sum(_STEPS) + 1).tolist()

    def read(start: int, count: int, sequence: int = 0) -> np.ndarray:
        end = start + count
        return decoder.decode(tokens[start:end], range(start, end), [[sequence]] * count, [True] * count).copy()

    whole = read(0, sum(_STEPS))
    decoder.remove(0, 0)
    read(0, _DECOYS, sequence=1)
    gap, start = 0.0, 0
    for count in _STEPS:
        drafts = max_rollback_tokens is None or count <= max_rollback_tokens
        gap = max(gap, float(np.abs(read(start, count + drafts)[:count] - whole[start : start + count]).max()))
        start += count
        decoder.remove(0, start)
        decoder.remove(1, 0)
    decoder.remove(0, 0)
    return gap
