"""Runs the rows of a prefill that has images in it. llama.cpp takes either tokens or embeddings in one batch."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.models.decoder import Decoder


def prefill_through_images(
    decoder: Decoder,
    tokens: Sequence[int],
    embeddings: Mapping[int, Floats],
    positions: Sequence[int],
    sequences: Sequence[Sequence[int]],
) -> int:
    """Runs the rows up to the last that has an embedding, and returns their number. `embeddings` is by row."""
    count = max(embeddings, default=-1) + 1
    for is_image, group in groupby(range(count), embeddings.__contains__):
        rows = list(group)
        run = slice(rows[0], rows[-1] + 1)
        if is_image:
            decoder.prefill_embeddings(np.stack([embeddings[row] for row in rows]), positions[run], sequences[run])
        else:
            decoder.decode(tokens[run], positions[run], sequences[run], [False] * len(rows))
    return count
