"""Turns a Hugging Face folder of safetensors into quantised ONNX graphs, a few rows at a time."""

import math
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from edgespec.core.errors import needs_extra
from edgespec.core.messages import HORIZON
from edgespec.draft_models.onnx.layout import (
    MAX_CONTEXT,
    PROMPT,
    SETTINGS,
    SPARE_CELLS,
    STATIC_CELLS,
    STATIC_ROWS,
    STEP,
    TREE,
    WEIGHTS,
)
from edgespec.draft_models.onnx.tokenizer_json import read_vocabulary
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import EMBEDDING, HEAD, ModelConfig, Unfit, Weight

with needs_extra("onnx"):
    from onnx import TensorProto, helper

    from edgespec.draft_models.onnx.graph import BLOCK, growing_graph, static_graph

_ALIGN_BYTES = 64


def check(folder: Path, model: str, precision: str) -> int:
    """Refuses what `export` would, as far as the small files tell, and returns about the bytes of the weights."""
    with _refusing(model):
        shapes = _describe(folder).shapes()
    return sum(math.prod(shape) * (_bits(name, precision) + 1) // 8 for name, shape in shapes.items())


def export(folder: Path, model: str, precision: str, out: Path) -> Path:
    """Writes the graphs of the model in `folder`, their shared weights and its settings. Returns the folder `out`."""
    with _refusing(model):
        network = _describe(folder)
        weights = checkpoint.find_weights(folder, network)
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        with (out / WEIGHTS).open("wb") as file:
            tensors = _write_rotation(file, network)
            for weight in tqdm(weights.values(), f"exporting to {precision}", unit=" tensors"):
                tensors += _write_weight(file, weight, _bits(weight.name, precision))
    named = {tensor.name: tensor for tensor in tensors}
    cells = min(STATIC_CELLS, network.context + SPARE_CELLS)
    (out / TREE).write_bytes(growing_graph(network, named).SerializeToString())
    for name in (STEP, PROMPT):
        graph = static_graph(network, named, STATIC_ROWS[name], cells, logits=name == STEP)
        (out / name).write_bytes(graph.SerializeToString())
    for name in SETTINGS:
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
    return out


def _refusing(model: str) -> AbstractContextManager[None]:
    return checkpoint.refusing(f"export {model}", "use a ready ONNX export of it, or a GGUF")


def _describe(folder: Path) -> ModelConfig:
    architectures = [checkpoint.LLAMA, checkpoint.QWEN2, checkpoint.QWEN3]
    network = checkpoint.read_network(checkpoint.read_json(folder / "config.json"), architectures, ["llama3"])
    for shape in network.shapes().values():
        if len(shape) == 2 and shape[1] % BLOCK:
            raise Unfit(f"rows of {shape[1]} weights do not fill whole blocks of {BLOCK}")
    # GroupQueryAttention insists.
    if network.head_size % 8:
        raise Unfit(f"its head size, {network.head_size}, is not a multiple of 8")
    read_vocabulary(folder, network.vocabulary_size)
    return network


def _bits(name: str, precision: str) -> int:
    return 4 if precision == "int4" and name not in (EMBEDDING, HEAD) else 8


def _write_rotation(file: BinaryIO, network: ModelConfig) -> list[TensorProto]:
    """Tables, since an NPU's float16 could not hold the angles."""
    radians = network.rope_theta ** -(np.arange(0, network.head_size, 2) / network.head_size)
    if network.llama3_scaling:
        # Slow rotations are slowed by `factor`, quick ones are kept, and those between are blended.
        factor, low, high, trained = network.llama3_scaling
        kept = np.clip((trained * radians / (2 * np.pi) - low) / (high - low), 0, 1)
        radians *= kept + (1 - kept) / factor
    angles = np.outer(np.arange(min(network.context, MAX_CONTEXT + HORIZON)), radians)
    return [_write(file, each.__name__, [each(angles).astype(np.float32)]) for each in (np.cos, np.sin)]


def _write_weight(file: BinaryIO, weight: Weight, bits: int) -> list[TensorProto]:
    if len(weight.shape) == 1:
        return [_write(file, weight.name, (rows[0] for rows in weight.chunks()))]
    codes, scales = zip(*(_quantise(rows, bits) for rows in weight.chunks()), strict=True)
    return [_write(file, weight.name, codes), _write(file, f"{weight.name}.scales", scales)]


def _quantise(rows: NDArray[np.float32], bits: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """weight = scale * (code - middle), with a scale for each block. Two 4-bit codes share a byte, the first low."""
    blocks, middle = rows.reshape(len(rows), -1, BLOCK), 1 << (bits - 1)
    # The largest weight takes code 0, whatever its sign, since that end reaches one step further.
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -middle
    codes = (np.rint(blocks / np.where(scales, scales, 1)) + middle).clip(0, 2 * middle - 1).astype(np.uint8)
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


def _write(file: BinaryIO, name: str, chunks: Iterable[NDArray[Any]]) -> TensorProto:
    file.write(bytes(-file.tell() % _ALIGN_BYTES))
    offset, rows = file.tell(), 0
    for chunk in chunks:
        file.write(chunk.tobytes())
        rows += len(chunk)
    tensor = TensorProto(name=name, dims=[rows, *chunk.shape[1:]], data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(chunk.dtype)
    for key, value in {"location": WEIGHTS, "offset": offset, "length": file.tell() - offset}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
