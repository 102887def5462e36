"""A loaded draft model, as every runtime's `load` function returns it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple, Protocol

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.interfaces import Candidates, DraftBatch, Drafter
from edgespec.core.messages import Open
from edgespec.core.prompt import PlacedImage
from edgespec.models.drafter import MASKED_LOGIT


class Look(NamedTuple):
    """Asks a draft model to see `share` of the visual tokens of a prompt's images. `files` is by digest."""

    prompt: tuple[int, ...]
    images: tuple[PlacedImage, ...]
    files: Mapping[bytes, bytes]
    share: float


class Sight(Protocol):
    def look(self, look: Look) -> bool:
        """Works on the images for a moment, and returns whether they are done."""

    def view(self, batch: DraftBatch) -> DraftBatch:
        """Returns the batch with what the model has seen of each image in place of the target's tokens for it."""


@dataclass(frozen=True)
class Backend:
    drafter: Drafter
    vocabulary: Vocabulary
    # The runtime and the hardware, for people to read, such as "ONNX Runtime, CPU".
    runs_on: str
    close: Callable[[], None]
    # False if a pass can score only one path, so that it should draft chains.
    trees: bool = True
    # Tokenizes a request's prompt on the device, for replies with no server. None if the runtime has no tokenizer.
    encode: Callable[[Open], Open] | None = None
    # None if the model is blind, so that it reads only the text around images.
    sight: Sight | None = None
    # The tokens that the model wants before any text: its BOS, or none.
    start: tuple[int, ...] = ()


def full_candidates(logits: Mapping[int, float], width: int) -> Candidates:
    """Every path must get `width` candidates, so masked ids make up for any that `logits` lacks."""
    unused_ids = (token for token in count() if token not in logits)
    ids = sorted([*logits, *islice(unused_ids, max(0, width - len(logits)))])
    return Candidates(np.array(ids, np.uint32), np.array([logits.get(token, MASKED_LOGIT) for token in ids]))
