"""Decodes an image file with Pillow into what a model is shown: upright, opaque, and no larger than it can use."""

import io
import math
import struct
import threading
from contextlib import nullcontext

import numpy as np

from edgespec.core.errors import UsageError, needs_extra
from edgespec.core.images import Pixels

with needs_extra("images"):
    from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError
    from pillow_heif import register_heif_opener

register_heif_opener()

# These are the formats besides JPEG. Pillow knows many more, some of which it reads by running another program.
_FORMATS = ("PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP")
MAX_DECODED_PIXELS = 64_000_000
# A JPEG may have more, because it can be decoded at a fraction of its size. Some phones save 200 million.
MAX_JPEG_PIXELS = 210_000_000
_JPEG_START = b"\xff\xd8\xff"
# Decoding takes up to 8 bytes a pixel, so only two images of over this size are decoded at once.
_LARGE_PIXELS = 4_000_000
_decoding_large = threading.Semaphore(2)
_UPLOAD_QUALITY = 90


def read_pixels(data: bytes, max_pixels: int, name: str = "an image") -> Pixels:
    """Raises a UsageError that cites `name` if `data` is no image, is damaged, or is too large."""
    is_jpeg = data.startswith(_JPEG_START)
    limit = MAX_JPEG_PIXELS if is_jpeg else MAX_DECODED_PIXELS
    try:
        # `Image.open` would warn of a JPEG of 108 megapixels, and refuse one of 200.
        file = io.BytesIO(data)
        image = JpegImagePlugin.JpegImageFile(file) if is_jpeg else Image.open(file, formats=_FORMATS)
        if image.width * image.height > limit:
            raise Image.DecompressionBombError
        return np.asarray(_decode(image, max_pixels))
    except UnidentifiedImageError:
        raise UsageError(f"{name} cannot be read; give a JPEG, PNG, WebP, HEIC, AVIF, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise UsageError(f"{name} is over the limit of {limit // 10**6} megapixels; shrink it") from None
    except (OSError, EOFError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error):
        raise UsageError(f"{name} is damaged or cut short; save it again, or give another") from None


def shrink(data: bytes, max_pixels: int, name: str = "an image") -> bytes:
    """Returns the image as a JPEG file to upload. It has none of the original's metadata, such as its location."""
    # An image that is made from bare pixels inherits no comment or profile.
    image = Image.fromarray(read_pixels(data, max_pixels, name))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_UPLOAD_QUALITY, optimize=True)
    return file.getvalue()


def _decode(image: Image.Image, max_pixels: int) -> Image.Image:
    image.draft("RGB", _size_within(image.size, max_pixels))
    with _decoding_large if image.width * image.height > _LARGE_PIXELS else nullcontext():
        ImageOps.exif_transpose(image, in_place=True)
        size = _size_within(image.size, max_pixels)
        return _on_white(image).resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


def _size_within(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    width, height = size
    scale = min(1.0, math.sqrt(max_pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _on_white(image: Image.Image) -> Image.Image:
    """Returns the image in RGB, as it looks on a white page."""
    if image.mode == "I;16":
        # Pillow's own conversion would clip these values, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    with_alpha = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page
