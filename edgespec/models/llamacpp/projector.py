"""A vision encoder with its projector, which turn an image into embeddings, through llama.cpp's `mtmd` library."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from edgespec.core.errors import EdgespecError, UsageError, needs_extra
from edgespec.core.images import PLACEHOLDER, ImageLayout, Pixels
from edgespec.core.sampling import Floats
from edgespec.models.llamacpp.llama import Llama, check_gguf_file, last_error, log_errors, quiet

with needs_extra("llama"):
    import gguf
    import llama_cpp.llama_cpp as lib

try:
    import llama_cpp.mtmd_cpp as mtmd
except (OSError, RuntimeError):
    raise UsageError(
        "llama-cpp-python was built without its mtmd library; build it again, with no CMAKE_ARGS=-DLLAVA_BUILD=OFF: "
        "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38"
    ) from None

MAX_TILES = 32
# The encoder reports its progress after every so many ops, which is a few times for each layer.
_OPS_PER_REPORT = 8
# Encoders of one fixed size take no limit on their tokens, and may still cut an image of this size into tiles.
_MIN_USEFUL_PIXELS = 1 << 20


class Projector:
    """The encoder in the GGUF file at `path`, for the language model `llama`.

    An image's tiles may have `max_tokens` tokens in all, besides any overview of the whole image. As in llama-server,
    that binds only a family that can vary them. `layout` is thread-safe, and `encode` is not.

    - `max_pixels` is the size beyond which an image shows the model no more.
    - `on_progress` is called several times for each layer that is computed. It may block, which pauses the encoder.
    """

    def __init__(self, path: Path, llama: Llama, *, threads: int, max_tokens: int, on_gpu: bool = False) -> None:
        check_gguf_file(path)
        self.family, pixels_per_token = _read_header(path)
        self.max_pixels = max(_MIN_USEFUL_PIXELS, max_tokens * pixels_per_token)
        self.on_progress: Callable[[], None] = lambda: None
        self._width = llama.state_size
        self._ops = count(1)

        params = mtmd.mtmd_context_params_default()
        params.device = llama.encoder_device(threads)
        params.use_gpu = on_gpu or bool(params.device)
        params.n_threads = threads
        params.print_timings = False
        params.warmup = False
        params.image_max_tokens = max_tokens
        if not on_gpu:
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        # ctypes frees a callback that nothing refers to.
        self._callback = params.cb_eval = lib.ggml_backend_sched_eval_callback(self._observe_op)
        quiet()
        mtmd.mtmd_log_set(log_errors, ctypes.c_void_p())
        self._context = mtmd.mtmd_init_from_file(os.fsencode(path), llama.model, params)
        if not self._context:
            raise UsageError(f"cannot load {path}: {last_error()}; give the mmproj file that was made for this model")
        if cause := self._why_unusable():
            self.close()
            raise UsageError(
                f"edgespec cannot run a projector of the family {self.family}, since {cause}; pick SmolVLM"
            )

    def layout(self, width: int, height: int) -> ImageLayout:
        """Returns the tokens for an image of that size. It computes nothing that depends on the pixels."""
        tokens: list[int] = []
        placeholders: list[int] = []
        with self._chunks(width, height, None) as chunks:
            if (tiles := sum(map(_is_tile, chunks))) > MAX_TILES:
                raise UsageError(f"an image takes {tiles} tiles, and the limit is {MAX_TILES}; crop it")
            for chunk in chunks:
                length = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                if _is_tile(chunk):
                    placeholders += range(len(tokens), len(tokens) + length)
                    tokens += [PLACEHOLDER] * length
                else:
                    tokens += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:length]
        return ImageLayout(tuple(tokens), tuple(placeholders))

    def encode(self, pixels: Pixels, first_tile: int = 0) -> Iterator[Floats]:
        """Yields the embeddings of each tile."""
        height, width, _ = pixels.shape
        with self._chunks(width, height, np.ctypeslib.as_ctypes(np.array(pixels, order="C").ravel())) as chunks:
            for tile in list(filter(_is_tile, chunks))[first_tile:]:
                if mtmd.mtmd_encode_chunk(self._context, tile):
                    raise EdgespecError(f"encoding an image failed: {last_error()}")
                shape = (mtmd.mtmd_input_chunk_get_n_tokens(tile), self._width)
                yield np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()

    def close(self) -> None:
        mtmd.mtmd_free(self._context)

    def _why_unusable(self) -> str:
        if not mtmd.mtmd_support_vision(self._context):
            return "it is not for images"
        if mtmd.mtmd_decode_use_mrope(self._context):
            return "its tokens have positions in two dimensions (M-RoPE)"
        if mtmd.mtmd_decode_use_non_causal(self._context, None):
            return "an image's tokens attend to those after them"
        return ""

    @contextmanager
    def _chunks(self, width: int, height: int, data: object) -> Iterator[list[int]]:
        """Cuts an image into tiles, and yields those with the separators between them. With no data, they are empty."""
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmap = mtmd.mtmd_bitmap_init(width, height, data)
        chunks = mtmd.mtmd_input_chunks_init()
        try:
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1):
                raise UsageError(f"the model cannot take an image of {width} by {height} pixels; give another")
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _observe_op(self, _op: int, is_question: bool, _: int) -> bool:
        """ggml first asks whether to report an op, and calls again for each such op once that has been computed."""
        if is_question:
            return next(self._ops) % _OPS_PER_REPORT == 0
        self.on_progress()
        return True


def _is_tile(chunk: int) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)


def _read_header(path: Path) -> tuple[str, int]:
    """Returns the projector's family, and the number of pixels that one of its tokens covers."""
    try:
        fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items() if "clip." in name}
    except (IndexError, ValueError):
        raise UsageError(f"{path} is cut short or damaged; fetch it again") from None
    if not fields:
        raise UsageError(f"{path} is not a projector; give the model's mmproj file")
    family = fields.get("clip.vision.projector_type") or fields.get("clip.projector_type", "mlp")
    merged = fields.get("clip.vision.projector.scale_factor") or fields.get("clip.vision.spatial_merge_size", 2)
    return family, (fields.get("clip.vision.patch_size", 16) * merged) ** 2
