"""Lets a device's draft model see a prompt's images, as in CoVSpec: with its own encoder, and only in part.

The draft model's prefix gets a negative id for each visual token that is kept, and `rows` has the embedding of each
such id. So its KV cache tells images apart as it does texts. Nothing here can change the reply, which the target writes
from the whole image.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import gguf

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.images import HeldImage, replace_images, without_images
from edgespec.core.interfaces import DraftBatch
from edgespec.core.prompt import MAX_IMAGES
from edgespec.core.sampling import Floats
from edgespec.draft_models.backend import Look
from edgespec.hub.split import parts
from edgespec.images.photos import read_pixels
from edgespec.images.pruning import choose_visual_tokens
from edgespec.models.image_encoder import SlicedEncoder
from edgespec.models.llamacpp.projector import Projector

# Each call encodes for this long, so that the process never looks hung and a reply that has ended is soon dropped.
_SLICE_S = 0.1
# The question is taken to be this many of the prompt's last tokens.
_QUERY_TOKENS = 32


class _SeenImage(NamedTuple):
    held: HeldImage
    # The ids of its visual tokens count down from this one.
    first_id: int


class PrunedSight:
    """Implements `Sight`. `path` is the language model's file, from which the question's embeddings are read."""

    def __init__(self, projector: Projector, path: Path, vocabulary: Vocabulary) -> None:
        self.rows: dict[int, Floats] = {}
        self._projector = projector
        self._encoder = SlicedEncoder(projector)
        self._ordinary = vocabulary.ordinary
        tensors = (tensor for part in parts(path) for tensor in gguf.GGUFReader(part).tensors)
        self._token_embeddings = next(tensor for tensor in tensors if tensor.name == "token_embd.weight")
        self._images: dict[bytes, _SeenImage] = {}
        self._first_ids = count(-1, -(1 << 16))
        # What the draft model reads in place of each image of the last prompt, by digest.
        self._views: Mapping[bytes, Sequence[int]] = {}

    def look(self, look: Look) -> bool:
        images = {digest: self._image(digest, data) for digest, data in look.files.items()}
        self._views = {}
        self.rows.clear()
        if waiting := [image.held for image in images.values() if image.held.is_waiting]:
            self._encoder.work_on(waiting[0], _SLICE_S)
            return False
        query = self._embed_question(without_images(look.prompt, look.images))
        self._views = {digest: self._prune(image, query, look.share) for digest, image in images.items()}
        return True

    def view(self, batch: DraftBatch) -> DraftBatch:
        views = [self._views.get(image.digest, ()) for image in batch.images]
        return replace(batch, prefix=replace_images(batch.prefix, batch.images, views), images=())

    def _image(self, digest: bytes, data: bytes) -> _SeenImage:
        image = self._images.pop(digest, None)
        if not image:
            pixels = read_pixels(data, self._projector.max_pixels)
            height, width, _ = pixels.shape
            image = _SeenImage(HeldImage(self._projector.layout(width, height), pixels), next(self._first_ids))
        self._images[digest] = image
        if len(self._images) > MAX_IMAGES:
            del self._images[next(iter(self._images))]
        return image

    def _embed_question(self, text: Sequence[int]) -> Floats:
        ordinary = [token for token in text if token < len(self._ordinary) and self._ordinary[token]]
        table = self._token_embeddings
        embeddings: Floats = gguf.dequantize(table.data[ordinary[-_QUERY_TOKENS:] or [0]], table.tensor_type)
        return embeddings

    def _prune(self, image: _SeenImage, query: Floats, share: float) -> list[int]:
        """Returns the image's separators, with the ids of the visual tokens that are kept between them."""
        layout = image.held.layout
        embeddings = image.held.embeddings
        if embeddings is None:
            return []
        tokens = dict(enumerate(layout.tokens))
        kept = set(choose_visual_tokens(embeddings, query, math.ceil(share * len(embeddings))).tolist())
        for row, offset in enumerate(layout.placeholders):
            if row in kept:
                tokens[offset] = image.first_id - row
                self.rows[image.first_id - row] = embeddings[row]
            else:
                del tokens[offset]
        return list(tokens.values())
