"""The images that users have uploaded, by digest, so that each is uploaded and encoded only once for a chat.

As in the prefix cache, an image is found only by requests with the credential that brought it. It is kept in memory
alone, and once it has been encoded, only its embeddings are.
"""

import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

from edgespec.core.content import ImageFile
from edgespec.core.errors import IMAGE_NOT_FOUND, Refusal
from edgespec.core.images import HeldImage, ImageLayout
from edgespec.core.messages import Open
from edgespec.core.prompt import TokensPrompt, image_digests, name_image

# Beyond these sizes, the image that has gone unused longest is forgotten, and must be uploaded again.
MAX_BYTES = 512 << 20
MAX_BYTES_PER_DEVICE = 128 << 20
# An open request holds on to an image that the store has forgotten. These count such images that await the encoder.
MAX_WAITING = 256
MAX_WAITING_PER_DEVICE = 64

_Key = tuple[str, bytes, bytes]


class ImageStore:
    """`lay_out` takes an image's width and height. Requests are prepared on several threads at once."""

    def __init__(self, lay_out: Callable[[int, int], ImageLayout], max_pixels: int) -> None:
        from edgespec.images.photos import read_pixels  # Pillow is an optional extra.

        self._read_pixels = read_pixels
        self._lay_out = lay_out
        self._max_pixels = max_pixels
        # By device, credential and digest, with the one that was used last at the end.
        self._kept: dict[_Key, HeldImage] = {}
        # The device of every image that is in memory, whether this store or a reply holds it.
        self._devices: WeakKeyDictionary[HeldImage, str] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def attach(self, request: Open) -> Open:
        """Returns the request with its images in place of its uploads. Raises a Refusal if it lacks one."""
        uploads = {ImageFile(data).part.digest: data for data in request.uploads}
        found = {digest: self._find(request, digest) for digest in image_digests(request.prompt)}
        if any(not image and digest not in uploads for digest, image in found.items()):
            raise Refusal(
                "the server does not have an image that the request names; send its data", code=IMAGE_NOT_FOUND
            )
        held = {digest: image or self._add(request, digest, uploads[digest]) for digest, image in found.items()}
        if isinstance(request.prompt, TokensPrompt):
            _check_places(request.prompt, held)
        return request.copy_unchecked(held_images=held, uploads=())

    def _find(self, request: Open, digest: bytes) -> HeldImage | None:
        key = (request.device, request.credential, digest)
        with self._lock:
            image = self._kept.pop(key, None)
            if not image or image.failure:
                return None
            self._kept[key] = image
            return image

    def _add(self, request: Open, digest: bytes, data: bytes) -> HeldImage:
        self._check_waiting(request.device)
        pixels = self._read_pixels(data, self._max_pixels, name_image(request.prompt, digest))
        height, width, _ = pixels.shape
        image = HeldImage(self._lay_out(width, height), pixels)
        with self._lock:
            # No later request could find an image that came with no credential.
            if request.credential:
                # Another choice of the same request may have added it meanwhile.
                image = self._kept.setdefault((request.device, request.credential, digest), image)
                self._trim([key for key in self._kept if key[0] == request.device], MAX_BYTES_PER_DEVICE)
                self._trim(list(self._kept), MAX_BYTES)
            self._devices[image] = request.device
        return image

    def _check_waiting(self, device: str) -> None:
        with self._lock:
            kept = set(self._kept.values())
            waiting = [owner for image, owner in self._devices.items() if image.is_waiting and image not in kept]
        if len(waiting) >= MAX_WAITING or waiting.count(device) >= MAX_WAITING_PER_DEVICE:
            raise Refusal("too many images are waiting to be encoded; try again in 5 s", "RESOURCE_EXHAUSTED", 5)

    def _trim(self, keys: list[_Key], max_bytes: int) -> None:
        sizes = {key: _size_bytes(self._kept[key]) for key in keys}
        excess = sum(sizes.values()) - max_bytes
        for key in keys:
            if excess > 0:
                excess -= sizes[key]
                del self._kept[key]


def _size_bytes(image: HeldImage) -> int:
    """A tiny image counts as what its embeddings will take, which is at least a few kilobytes for each."""
    arrays = [array for array in (image.pixels, image.embeddings) if array is not None]
    return max(sum(array.nbytes for array in arrays), 4096 * len(image.layout.placeholders))


def _check_places(prompt: TokensPrompt, held: dict[bytes, HeldImage]) -> None:
    for image in prompt.images:
        if prompt.token_ids[image.start : image.end] != held[image.digest].layout.tokens:
            raise Refusal(
                "the prompt's tokens do not fit its image; resume on a server with the same --image-max-tokens",
                "FAILED_PRECONDITION",
            )
