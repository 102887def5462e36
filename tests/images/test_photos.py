"""Photos as phones save them."""

import io
import random
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from edgespec import UsageError
from edgespec.images.photos import read_pixels, shrink
from tests.images.pictures import BLUE, GREEN, RED, WHITE, colours_of_quarters, quarters, saved

MEGAPIXEL = 1 << 20
UPRIGHT = np.array([RED, GREEN, BLUE, WHITE])
# What a camera does to the upright picture for each value of EXIF's orientation.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def assert_upright(data, size=(400, 300)):
    pixels = read_pixels(data, MEGAPIXEL)
    assert pixels.shape == (size[1], size[0], 3)
    assert np.abs(colours_of_quarters(pixels) - UPRIGHT).max() < 12


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Model] = "Secret Phone"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "Secret Place"}
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_photo_is_turned_upright_once(kind, orientation):
    assert_upright(saved(quarters().transpose(STORED_AS[orientation]), kind, exif=exif_with(orientation)))


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "CMYK"), ("PNG", "P"), ("GIF", "P"), ("BMP", "RGB")])
def test_other_colour_modes_give_the_same_picture(kind, mode):
    assert_upright(saved(quarters().convert(mode, palette=Image.Palette.ADAPTIVE), kind))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white_whatever_colour_it_hides(kind):
    image = quarters().convert("RGBA")
    image.paste((0, 0, 0, 0), (200, 150, 400, 300))
    assert_upright(saved(image, kind))


def test_sixteen_bits_of_grey_are_scaled():
    grey = Image.fromarray(np.full((8, 8), 0x4000, np.uint16))
    assert (read_pixels(saved(grey), MEGAPIXEL) == 0x40).all()


def test_48_megapixels_shrink_to_a_small_upload_with_no_metadata():
    stored = quarters((8000, 6000)).transpose(STORED_AS[6])
    original = saved(stored, "JPEG", exif=exif_with(6), comment="Secret Comment", xmp=b"<x>Secret Xmp</x>")
    upload = shrink(original, MEGAPIXEL)
    assert original.count(b"Secret") == 4
    assert b"Secret" not in upload
    assert not Image.open(io.BytesIO(upload)).getexif()
    assert_upright(upload, (1182, 886))


@pytest.mark.long
@pytest.mark.parametrize("size", [(12000, 9000), (16320, 12240)])
def test_the_largest_jpegs_of_phones_are_read_with_no_warning(size):
    assert read_pixels(saved(Image.new("L", size, 64), "JPEG"), MEGAPIXEL).shape == (886, 1182, 3)


def test_a_jpeg_over_its_own_limit_is_refused_by_that_limit():
    small = saved(Image.new("L", (258, 772)), "JPEG")
    huge = small.replace(struct.pack(">HH", 772, 258), struct.pack(">HH", 20000, 20000))
    with pytest.raises(UsageError, match="210 megapixels"):
        read_pixels(huge, MEGAPIXEL)


def test_what_is_no_image_or_too_large_is_refused_by_its_cause():
    for data, cause in [
        (b"", "cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "cannot be read"),
        (saved(quarters(), "JPEG")[:-900], "cut short"),
        (saved(Image.new("1", (9000, 8000))), "64 megapixels"),
    ]:
        with pytest.raises(UsageError, match=cause):
            read_pixels(data, MEGAPIXEL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP"])
def test_a_damaged_file_gives_pixels_or_a_refusal(kind):
    rng = random.Random(kind)
    whole = saved(quarters((40, 30)), kind, exif=exif_with(6))
    refusals = 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(3):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert read_pixels(bytes(data), MEGAPIXEL).shape[2] == 3
        except UsageError:
            refusals += 1
    assert refusals
