"""An image on its way through a model.

A vision encoder cuts an image into *tiles*, and turns each into a fixed number of embeddings. In the prompt's token
ids, each embedding has a placeholder, and the model's own separators stand between the tiles. So a position is still an
index into the tokens, and only the forward pass and the prefix cache need to know that some tokens are not what they
seem.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.prompt import PlacedImage
from edgespec.core.sampling import Floats

# Rows of RGB values.
Pixels = NDArray[np.uint8]
# Any valid id would do, since the model never looks it up.
PLACEHOLDER = 0


class ImageLayout(NamedTuple):
    """The tokens that stand for an image in a prompt, and the offsets of the placeholders among them."""

    tokens: tuple[int, ...]
    placeholders: tuple[int, ...]


@dataclass(eq=False)
class HeldImage:
    """An image in memory. It has its `pixels` until it has been encoded, and its `embeddings` from then on."""

    layout: ImageLayout
    pixels: Pixels | None
    # The embeddings of the tiles that are done, while the others are not.
    tiles: list[Floats] = field(default_factory=list)
    # A row for each placeholder.
    embeddings: Floats | None = None
    failure: Exception | None = None

    @property
    def is_waiting(self) -> bool:
        return self.embeddings is None and self.failure is None


def first_difference(first: Sequence[PlacedImage], second: Sequence[PlacedImage]) -> float:
    """Returns the position at which two prompts first differ in an image, or infinity if they never do."""
    return min((image.start for image in set(first) ^ set(second)), default=np.inf)


def replace_images(
    tokens: Sequence[int], images: Sequence[PlacedImage], replacements: Iterable[Sequence[int]]
) -> tuple[int, ...]:
    """Returns the tokens with a replacement in place of each image's."""
    result: list[int] = []
    end = 0
    for image, replacement in zip(images, replacements, strict=True):
        result += tokens[end : image.start]
        result += replacement
        end = image.end
    return (*result, *tokens[end:])


def without_images(tokens: Sequence[int], images: Sequence[PlacedImage]) -> tuple[int, ...]:
    """Returns what a *blind* draft model reads, which is the text alone."""
    return replace_images(tokens, images, [()] * len(images))
