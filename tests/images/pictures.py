"""Pictures in the forms that phones save, and a tiny vision model that starts at once."""

import base64
import io
from functools import cache

import numpy as np
from PIL import Image, ImageDraw
from pillow_heif import register_heif_opener

from edgespec.config.store import build_once, cache_dir
from edgespec.hub.pull import pull
from tests import tiny
from tests.hub.mock_hub import safetensors, save

register_heif_opener()

SMALL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
RED, GREEN, BLUE, WHITE = (220, 20, 20), (20, 180, 20), (20, 20, 220), (255, 255, 255)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def disc(colour, size=(320, 240)):
    """Returns a PNG file of a disc on white."""
    image = Image.new("RGB", size, WHITE)
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return saved(image)


def quarters(size=(400, 300)):
    """Returns an image whose quarters are red, green, blue and white, in reading order."""
    return Image.fromarray(np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)).resize(size, Image.Resampling.NEAREST)


def colours_of_quarters(pixels):
    height, width, _ = pixels.shape
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2].reshape(4, 3).astype(int)


def in_base64(data):
    return base64.b64encode(data).decode()


def image_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(data)}"}}


@cache
def tiny_vision_flags():
    """Returns the flags of `serve` for a random model with SmolVLM's tokenizer and template. A tile has 4 tokens."""
    folder = build_once(cache_dir() / "tests" / "tiny-vision-1", _build_tiny_vision)
    return ["--target", str(folder / "model.gguf"), "--mmproj", str(folder / "mmproj.gguf")]


def _build_tiny_vision(scratch):
    from edgespec.hub import convert_projector

    result = scratch / "result"
    result.mkdir(exist_ok=True)
    tiny.tiny_model(result / "model.gguf", vocabulary=pull(SMALL_VLM, ""))
    write_vision_checkpoint(scratch)
    convert_projector.convert(scratch, "tiny", result / "mmproj.gguf")
    return result


def write_vision_checkpoint(folder):
    from edgespec.hub.convert_projector import _shapes

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 1}
    sizes |= {"image_size": 64, "patch_size": 16}
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "scale_factor": 2, "vision_config": sizes}
    preprocessor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 128}}
    rng = np.random.default_rng(0)
    weights = {
        name: np.ones(shape) if "norm" in name and name.endswith("weight") else rng.normal(0, 0.1, shape)
        for name, shape in _shapes(sizes, 2, 128).items()
    }
    files = {
        "config.json": config | {"text_config": {"hidden_size": 128}},
        "preprocessor_config.json": preprocessor,
        "model.safetensors": safetensors(weights, "F32"),
    }
    save(files, folder)
