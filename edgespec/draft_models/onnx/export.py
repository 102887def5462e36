"""Exports a Hugging Face folder of safetensors as quantised ONNX graphs.

Weights are read and quantised a few rows at a time, so the float model is never in memory.
"""

import math
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import needs_extra
from edgespec.core.messages import HORIZON
from edgespec.draft_models.onnx.layout import (
    CONFIG_FILES,
    DECODE_GRAPH,
    MAX_CONTEXT,
    STATIC_CACHE_TOKENS,
    STATIC_DRAFT_TOKENS,
    STATIC_ROWS,
    TREE_GRAPH,
    WEIGHTS_FILE,
)
from edgespec.draft_models.onnx.tokenizer_json import read_model_tokens
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import EMBEDDING, HEAD, ModelConfig, UnusableModel, Weight
from edgespec.hub.progress import show_progress

with needs_extra("onnx"):
    from onnx import TensorProto, helper

    from edgespec.draft_models.onnx.graph import BLOCK, growing_graph, static_graph

_ALIGN_BYTES = 64


def check(folder: Path, model: str, precision: str) -> int:
    """Checks from the JSON files alone that the model can be exported. Returns roughly its weights' exported bytes."""
    with _refusing(model):
        shapes = _read_config(folder).shapes()
    # The scales add one bit for each weight.
    return sum(math.prod(shape) * (_bits(name, precision) + 1) // 8 for name, shape in shapes.items())


def export(folder: Path, model: str, precision: str, out: Path) -> Path:
    """Writes the graphs of the model in `folder`, their shared weights and its JSON files. Returns `out`."""
    with _refusing(model):
        config = _read_config(folder)
        weights = checkpoint.find_weights(folder, config)
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        progress = show_progress(f"exporting to {precision}", len(weights), " tensors")
        with (out / WEIGHTS_FILE).open("wb") as file, progress as advance_to:
            tensors = _write_rope_tables(file, config)
            for done, weight in enumerate(weights.values(), 1):
                tensors += _write_weight(file, weight, _bits(weight.name, precision))
                advance_to(done)
    _write_graphs(out, config, {tensor.name: tensor for tensor in tensors})
    for name in CONFIG_FILES:
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
    return out


def _refusing(model: str) -> AbstractContextManager[None]:
    return checkpoint.refusing(f"export {model}", "use a ready ONNX export of it, or a GGUF")


def _read_config(folder: Path) -> ModelConfig:
    """Reads the model's configuration. Raises UnusableModel if its architecture or its tokenizer cannot be exported."""
    architectures = [checkpoint.LLAMA, checkpoint.QWEN2, checkpoint.QWEN3]
    config = checkpoint.parse_config(checkpoint.read_json(folder / "config.json"), architectures, ["llama3"])
    for shape in config.shapes().values():
        if len(shape) == 2 and shape[1] % BLOCK:
            raise UnusableModel(f"rows of {shape[1]} weights do not fill whole blocks of {BLOCK}")
    # GroupQueryAttention requires this.
    if config.head_size % 8:
        raise UnusableModel(f"its head size, {config.head_size}, is not a multiple of 8")
    read_model_tokens(folder, config.vocabulary_size)
    return config


def _write_graphs(out: Path, config: ModelConfig, tensors: dict[str, TensorProto]) -> None:
    (out / TREE_GRAPH).write_bytes(growing_graph(config, tensors).SerializeToString())
    cache_tokens = min(STATIC_CACHE_TOKENS, config.context + STATIC_DRAFT_TOKENS)
    for name, rows in STATIC_ROWS.items():
        graph = static_graph(config, tensors, rows, cache_tokens, logits=name == DECODE_GRAPH)
        (out / name).write_bytes(graph.SerializeToString())


def _bits(name: str, precision: str) -> int:
    """Returns the bits of a weight. The embedding and the output head keep 8 at any precision."""
    return 4 if precision == "int4" and name not in (EMBEDDING, HEAD) else 8


def _write_rope_tables(file: BinaryIO, config: ModelConfig) -> list[TensorProto]:
    """Writes RoPE's cosines and sines as tables, because an NPU's float16 is too coarse to hold the angles."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if config.llama3_scaling:
        # Llama 3 divides the low frequencies by `factor`, keeps the high ones, and blends those between.
        factor, low, high, trained_context = config.llama3_scaling
        blend = np.clip((trained_context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies *= blend + (1 - blend) / factor
    angles = np.outer(np.arange(min(config.context, MAX_CONTEXT + HORIZON)), frequencies)
    return [
        _write_tensor(file, "cos", [np.cos(angles).astype(np.float32)]),
        _write_tensor(file, "sin", [np.sin(angles).astype(np.float32)]),
    ]


def _write_weight(file: BinaryIO, weight: Weight, bits: int) -> list[TensorProto]:
    """Writes a vector as floats, or a matrix as quantised codes and their scales."""
    if len(weight.shape) == 1:
        return [_write_tensor(file, weight.name, (rows[0] for rows in weight.chunks()))]
    codes, scales = zip(*(_quantise(rows, bits) for rows in weight.chunks()), strict=True)
    return [_write_tensor(file, weight.name, codes), _write_tensor(file, f"{weight.name}.scales", scales)]


def _quantise(rows: NDArray[np.float32], bits: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the codes, and a scale for each block, such that weight = scale * (code - zero point)."""
    blocks = rows.reshape(len(rows), -1, BLOCK)
    zero_point = 1 << (bits - 1)
    # The weight of largest magnitude gets code 0, whatever its sign, because that end reaches one step further.
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
    scales = extremes / -zero_point
    divisors = np.where(scales, scales, 1)
    codes = (np.rint(blocks / divisors) + zero_point).clip(0, 2 * zero_point - 1).astype(np.uint8)
    if bits == 4:
        # Two codes share a byte, with the first in its low nibble.
        return codes[..., ::2] | (codes[..., 1::2] << 4), scales[..., 0]
    return codes, scales[..., 0]


def _write_tensor(file: BinaryIO, name: str, chunks: Iterable[NDArray[Any]]) -> TensorProto:
    """Appends a tensor to the weights file, chunk by chunk. Returns a reference to it as ONNX external data."""
    file.write(bytes(-file.tell() % _ALIGN_BYTES))
    offset = file.tell()
    rows = 0
    for chunk in chunks:
        file.write(chunk.tobytes())
        rows += len(chunk)
    tensor = TensorProto(name=name, dims=[rows, *chunk.shape[1:]], data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(chunk.dtype)
    for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": file.tell() - offset}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
