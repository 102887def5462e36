"""The images in one prompt, as its prefill meets them. It cannot go past one that has not been encoded."""

from edgespec.core.images import HeldImage
from edgespec.core.messages import Open
from edgespec.core.prompt import PlacedImage
from edgespec.core.sampling import Floats


class PromptImages:
    def __init__(self, request: Open) -> None:
        self._images = [(placed, request.held_images[placed.digest]) for placed in request.placed_images]

    @property
    def encoded_count(self) -> int:
        return sum(held.embeddings is not None for _, held in self._images)

    def next_to_encode(self, cached: int) -> HeldImage | None:
        """Returns the first image that a prefill from `cached` tokens on needs, and that has no embeddings."""
        return next((held for _, held in self._lacking(cached)), None)

    def ready_tokens(self, cached: int, length: int) -> int:
        """Returns how many of the tokens from `cached` to `length` can be prefilled now."""
        end = min((placed.start for placed, _ in self._lacking(cached)), default=length)
        return max(0, end - cached)

    def embeddings(self, start: int, rows: int) -> dict[int, Floats]:
        """Returns the embeddings that a chunk of prefill has, by their index in it."""
        found: dict[int, Floats] = {}
        for placed, held in self._images:
            if placed.start < start + rows and placed.end > start:
                assert held.embeddings is not None
                indices = (placed.start + offset - start for offset in held.layout.placeholders)
                found |= {index: row for index, row in zip(indices, held.embeddings, strict=True) if 0 <= index < rows}
        return found

    def _lacking(self, cached: int) -> list[tuple[PlacedImage, HeldImage]]:
        return [(placed, held) for placed, held in self._images if placed.end > cached and held.embeddings is None]
