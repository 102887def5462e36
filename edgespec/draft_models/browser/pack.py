"""Packs a GGUF draft model of the Llama or Qwen architectures into the file that model.h describes.

Weights of type Q4_0 and Q8_0 keep their values. Any others are quantised to Q8_0, and if the file would then be too
large for a phone's browser, all are quantised to Q4_0.
"""

import hashlib
import struct
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import UsageError
from edgespec.core.messages import HORIZON
from edgespec.hub.split import parts

MAX_BYTES = 300_000_000
# It changes with model.h, so that neither this cache nor a browser's is read in the wrong layout.
FORMAT = 1
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_BLOCK = 32
_PANEL = 8
_ALIGN_BYTES = 16
_TYPES = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}
# The page's KV cache holds a window of at most this many tokens, and fewer if those would take over this many bytes.
_MAX_WINDOW_TOKENS = 512
_MIN_WINDOW_TOKENS = 192
_MAX_CACHE_BYTES = 32 << 20
_ROWS_AT_ONCE = 4096

# These follow the order of the structs in model.h.
_HEADER = struct.Struct("<9If")
_TENSOR = struct.Struct("<4I")
_MODEL_TENSORS = ("token_embd.weight", "output.weight", "output_norm.weight", "rope")
_LAYER_TENSORS = (
    *("attn_norm.weight", "attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_output.weight"),
    *("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_q_norm.weight", "attn_k_norm.weight"),
    *("ffn_norm.weight", "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
)


def pack_once(source: Path) -> Path:
    """Returns the packed file from the cache. The name of its folder changes whenever its content may."""
    status = source.stat()
    identity = f"{FORMAT} {source.resolve()} {status.st_size} {status.st_mtime_ns}"
    folder = cache_dir() / "browser" / hashlib.sha256(identity.encode()).hexdigest()[:16]

    def build(scratch: Path) -> Path:
        result = scratch / folder.name
        result.mkdir(exist_ok=True)
        pack(source, result / "model.bin")
        return result

    return build_once(folder, build) / "model.bin"


def pack(source: Path, out: Path, max_bytes: int = MAX_BYTES) -> None:
    model = _SourceModel(source)
    bits = _choose_bits(model, max_bytes)
    with out.open("wb") as file:
        file.write(bytes(_HEADER.size + _TENSOR.size * len(model.names)))
        entries = {"rope": _write_floats(file, model.rope_table())}
        for name, tensor in model.tensors.items():
            if name in bits:
                entries[name] = _write_matrix(file, tensor, bits[name])
            else:
                entries[name] = _write_floats(file, gguf.dequantize(tensor.data, tensor.tensor_type))
        # A model with tied embeddings has no head of its own.
        entries.setdefault("output.weight", entries["token_embd.weight"])
        file.seek(0)
        file.write(model.header())
        file.write(b"".join(entries.get(name, bytes(_TENSOR.size)) for name in model.names))


class _SourceModel:
    """The constructor raises a UsageError for a model that the page's forward pass would get wrong."""

    def __init__(self, path: Path) -> None:
        self.path = path
        readers = [gguf.GGUFReader(part) for part in parts(path)]
        self._fields = readers[0].fields
        self._architecture = self._fields["general.architecture"].contents()
        if self._architecture not in _ARCHITECTURES:
            raise self.refusal(f"its architecture is {self._architecture}")
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._rope_factors = self.tensors.pop("rope_freqs.weight", None)
        self._layers = self._setting("block_count")
        self._heads = self._setting("attention.head_count")
        self._kv_heads = self._setting("attention.head_count_kv", self._heads)
        self._width = self._setting("embedding_length")
        self._head_size = self._setting("attention.key_length", self._width // self._heads)
        layer_names = [f"blk.{layer}.{name}" for layer in range(self._layers) for name in _LAYER_TENSORS]
        self.names = [*_MODEL_TENSORS, *layer_names]
        token_bytes = 2 * 4 * self._layers * self._kv_heads * self._head_size
        self._window = min(_MAX_WINDOW_TOKENS, max(_MIN_WINDOW_TOKENS, _MAX_CACHE_BYTES // token_bytes))
        self._check()

    def refusal(self, cause: str) -> UsageError:
        advice = "give --drafter a small Llama, Qwen2 or Qwen3 model"
        return UsageError(f"{self.path.name} cannot run in a page, since {cause}; {advice}")

    def header(self) -> bytes:
        return _HEADER.pack(
            self._width,
            self._layers,
            self._heads,
            self._kv_heads,
            self._head_size,
            self._setting("feed_forward_length"),
            int(self.tensors["token_embd.weight"].shape[1]),
            self._window,
            self._architecture == "llama",
            self._setting("attention.layer_norm_rms_epsilon"),
        )

    def rope_table(self) -> NDArray[Any]:
        """Returns the cosine and the sine for each position and frequency. WebAssembly has no such functions."""
        frequencies = self._setting("rope.freq_base", 10000.0) ** -(np.arange(0, self._head_size, 2) / self._head_size)
        if self._rope_factors:
            frequencies /= self._rope_factors.data
        angles = np.outer(np.arange(self._window + HORIZON), frequencies)
        return np.stack([np.cos(angles), np.sin(angles)], axis=2)

    def _setting(self, key: str, default: Any = None) -> Any:
        if field := self._fields.get(f"{self._architecture}.{key}"):
            return field.contents()
        if default is None:
            raise self.refusal(f"it does not give its {key}")
        return default

    def _check(self) -> None:
        if unknown := self.tensors.keys() - set(self.names):
            raise self.refusal(f"it has the tensor {min(unknown)}")
        if self._setting("rope.scaling.type", "none") != "none":
            raise self.refusal("it scales its positions")
        if self._head_size % _PANEL or self._setting("rope.dimension_count", self._head_size) != self._head_size:
            raise self.refusal(f"its heads are not rotated whole, or their size is not a multiple of {_PANEL}")
        for tensor in self.tensors.values():
            if len(tensor.shape) == 2 and tensor.shape[0] % _BLOCK:
                raise self.refusal(f"rows of {tensor.shape[0]} weights do not fill whole blocks of {_BLOCK}")


def _choose_bits(model: _SourceModel, max_bytes: int) -> dict[str, int]:
    """Returns the bits of each matrix."""
    matrices = {name: tensor for name, tensor in model.tensors.items() if len(tensor.shape) == 2}
    faithful = {name: 4 if tensor.tensor_type == _TYPES[4] else 8 for name, tensor in matrices.items()}
    for bits in (faithful, dict.fromkeys(matrices, 4)):
        # The scales add half a bit for each weight.
        size = sum(tensor.n_elements * (bits[name] + 0.5) / 8 for name, tensor in matrices.items())
        if size <= max_bytes:
            return bits
    raise model.refusal(f"it would take {size / 1e6:.0f} MB, and the limit is {max_bytes / 1e6:.0f} MB")


def _begin_tensor(file: BinaryIO) -> int:
    file.write(bytes(-file.tell() % _ALIGN_BYTES))
    return file.tell()


def _write_floats(file: BinaryIO, values: NDArray[Any]) -> bytes:
    offset = _begin_tensor(file)
    file.write(values.astype("<f4").tobytes())
    return _TENSOR.pack(offset, 32, values.size, 1)


def _write_matrix(file: BinaryIO, tensor: gguf.ReaderTensor, bits: int) -> bytes:
    offset = _begin_tensor(file)
    inputs, outputs = map(int, tensor.shape)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        rows = tensor.data[start : start + _ROWS_AT_ONCE]
        if tensor.tensor_type != _TYPES[bits]:
            rows = gguf.quantize(gguf.dequantize(rows, tensor.tensor_type), _TYPES[bits])
        rows = np.pad(rows, ((0, -len(rows) % _PANEL), (0, 0)))
        file.write(_to_panels(rows.reshape(-1, _PANEL, inputs // _BLOCK, 2 + 4 * bits), bits).tobytes())
    return _TENSOR.pack(offset, bits, inputs, outputs + -outputs % _PANEL)


def _to_panels(blocks: NDArray[Any], bits: int) -> NDArray[Any]:
    """`blocks` holds the bytes of GGUF's blocks, by panel, output and block. A block is a scale, then its weights."""
    blocks = blocks.transpose(0, 2, 1, 3)
    panels_and_blocks = blocks.shape[:2]
    scales = blocks[..., :2]
    weights = blocks[..., 2:]
    if bits == 4:
        # GGUF has the first 16 weights in the low nibbles. Here weight 8g + 2n + h is nibble n of half h of group g.
        values = np.concatenate([weights & 15, weights >> 4], axis=3).reshape(*panels_and_blocks, _PANEL, 4, 4, 2)
        by_half = values.swapaxes(4, 5)
        groups = by_half[..., ::2] | by_half[..., 1::2] << 4
    else:
        groups = weights.reshape(*panels_and_blocks, _PANEL, _BLOCK // 2, 2)
    by_group = groups.swapaxes(2, 3)
    return np.concatenate([scales.reshape(*panels_and_blocks, -1), by_group.reshape(*panels_and_blocks, -1)], axis=2)
