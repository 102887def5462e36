"""Shrinks a request's images before they leave the device, and remembers which of them the server has."""

import asyncio
from dataclasses import dataclass, replace

from edgespec.core.content import ImageFile
from edgespec.core.errors import IMAGE_NOT_FOUND, UsageError
from edgespec.core.messages import ModelInfo, Open
from edgespec.core.prompt import ChatPrompt, ImagePart, Part, image_digests, name_image, no_images_error

# Beyond this size, the image that has gone unused longest is forgotten, and is shrunk and uploaded again if need be.
MAX_BYTES = 32 << 20
# This is for a device that has not heard from a server yet.
_USUAL_PIXELS = 1 << 20


@dataclass
class Upload:
    """An image as the server gets it."""

    data: bytes
    digest: bytes
    is_on_server: bool = False


class ImageUploads:
    def __init__(self) -> None:
        # By credential and by the digest of the user's own file, with the one that was used last at the end.
        self._uploads: dict[tuple[bytes, bytes], Upload] = {}

    async def shrink(self, request: Open, target: ModelInfo | None) -> tuple[Open, list[Upload]]:
        """Returns the request with the shrunk images' digests and no uploads, and those images."""
        prompt = request.prompt
        if not (isinstance(prompt, ChatPrompt) and image_digests(prompt)):
            return request, []
        if target and not target.image_pixels:
            raise no_images_error()
        max_pixels = target.image_pixels if target else _USUAL_PIXELS
        files = await asyncio.to_thread(lambda: {ImageFile(data).part.digest: data for data in request.uploads})
        uploads = {}
        for digest in image_digests(prompt):
            key = (request.credential, digest)
            upload = self._uploads.get(key) or await asyncio.to_thread(
                _make_upload, files.get(digest), max_pixels, name_image(prompt, digest)
            )
            uploads[digest] = self._keep(key, upload)

        def renamed(part: Part) -> Part:
            return ImagePart(uploads[part.digest].digest) if isinstance(part, ImagePart) else part

        messages = tuple(message._replace(parts=tuple(map(renamed, message.parts))) for message in prompt.messages)
        return request.copy_unchecked(prompt=replace(prompt, messages=messages), uploads=()), list(uploads.values())

    def _keep(self, key: tuple[bytes, bytes], upload: Upload) -> Upload:
        """Another request may have shrunk the same image meanwhile, and its result is then returned."""
        upload = self._uploads[key] = self._uploads.pop(key, upload)
        while sum(len(kept.data) for kept in self._uploads.values()) > MAX_BYTES:
            del self._uploads[next(iter(self._uploads))]
        return upload


def _make_upload(data: bytes | None, max_pixels: int, name: str) -> Upload:
    from edgespec.images.photos import shrink  # Pillow is an optional extra.

    if data is None:
        raise UsageError("the request names an image that has not been sent; send its data", code=IMAGE_NOT_FOUND)
    shrunk = ImageFile(shrink(data, max_pixels, name))
    return Upload(shrunk.data, shrunk.part.digest)
