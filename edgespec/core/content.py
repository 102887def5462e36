"""Reads the parts of a message's content, in the shapes of OpenAI's APIs and of the Python API.

No part makes edgespec fetch a URL. None that JSON can express makes it read a file, since a path must be a `Path`.
"""

import base64
import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.core.errors import UsageError
from edgespec.core.prompt import MAX_IMAGE_BYTES, ImagePart, TextPart

_DATA_URL_START = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
# This form names an image that the same user has sent before.
_DIGEST_URL = re.compile(r"sha256:([0-9a-fA-F]{64})")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/")


class ImageFile(NamedTuple):
    """An image's bytes. A request names it by an `ImagePart`, and carries the bytes among its uploads."""

    data: bytes

    @property
    def part(self) -> ImagePart:
        return ImagePart(hashlib.sha256(self.data).digest())


GivenPart = TextPart | ImagePart | ImageFile


def read_part(part: Any) -> GivenPart:
    match part:
        case TextPart() | ImagePart() | ImageFile():
            return part
        # A client that serialises a whole struct sends the fields of the other kinds too, empty. So the type decides.
        case {"type": "image", "image": image}:
            return read_image(image)
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)} if part.get("type") not in _TEXT_TYPES:
            return read_image_url(url)
        case {"text": str(text)} | {"refusal": str(text)}:
            return TextPart(text)
    raise UsageError("a message's content has a part that is not text or an image's data; send only those")


def read_image_url(url: str) -> ImagePart | ImageFile:
    if named := _DIGEST_URL.fullmatch(url):
        return ImagePart(bytes.fromhex(named[1]))
    if not _DATA_URL_START.match(url):
        raise UsageError(
            "an image's URL is not a data URL, and edgespec never fetches one; send data:image/jpeg;base64,DATA"
        )
    return read_base64_image(url)


def image_url_error() -> UsageError:
    return UsageError("an image is given by its address, and edgespec never fetches one; send its data in base64")


def read_base64_image(text: Any) -> ImageFile:
    """Takes a data URL too, and line breaks, either alphabet, and any padding."""
    if isinstance(text, str) and text.startswith(("http://", "https://")):
        raise image_url_error()
    try:
        start = _DATA_URL_START.match(text)
        encoded = text[start.end() if start else 0 :]
        return read_image(base64.b64decode(encoded.translate(_URL_SAFE_TO_STANDARD) + "=="))
    except (TypeError, ValueError):
        raise UsageError("an image's data is not base64; encode the bytes of its file") from None


def read_image(image: Any) -> ImageFile:
    if isinstance(image, os.PathLike):
        try:
            with Path(image).expanduser().open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, RuntimeError) as error:
            raise UsageError(f"cannot read the image {image}: {error}; check its path") from None
    if not isinstance(image, bytes | bytearray):
        raise UsageError(f"an image is a {type(image).__name__}; give a pathlib.Path, or the bytes of its file")
    if len(image) > MAX_IMAGE_BYTES:
        raise UsageError(f"an image is over the limit of {MAX_IMAGE_BYTES >> 20} MB; shrink it")
    return ImageFile(bytes(image))
