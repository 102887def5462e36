"""Writes a checkpoint's tensors to a GGUF file, with only a few rows in memory at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import needs_extra
from edgespec.hub import checkpoint
from edgespec.hub.progress import show_progress

with needs_extra("llama"):
    import gguf


@dataclass(frozen=True)
class GgufTensor:
    name: str
    checkpoint_name: str
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType

    @property
    def size_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


def gguf_name(checkpoint_name: str, renames: Mapping[str, str]) -> str:
    """`renames` has each part of a tensor's name in Hugging Face, and what it is called in a GGUF."""
    name = checkpoint_name
    for hf_part, gguf_part in renames.items():
        name = name.replace(hf_part, gguf_part)
    return name


def in_rope_order(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders the rows of whole heads of a Llama's query or key matrix.

    In a head, Hugging Face's RoPE pairs row i with row i + head_size / 2, and llama.cpp's pairs adjacent rows.
    """
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[-1])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def write_gguf(
    writer: gguf.GGUFWriter,
    tensors: Sequence[GgufTensor],
    read_rows: Callable[[str], Iterator[NDArray[np.float32]]],
    out: Path,
    activity: str,
) -> None:
    """`writer` has the metadata. `read_rows` yields the chunks of the tensor with a given name in the checkpoint."""
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.type)
    with closing(writer):
        writer.write_header_to_file(out)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    # The writer would want each tensor whole in memory, so the data is appended here, chunk by chunk.
    total = sum(tensor.size_bytes for tensor in tensors)
    done = 0
    with out.open("ab") as file, show_progress(activity, total, "B") as advance_to:
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            for rows in read_rows(tensor.checkpoint_name):
                data = gguf.quantize(rows, tensor.type).tobytes()
                file.write(data)
                done += len(data)
                advance_to(done)
        writer.write_padding(file, file.tell())


def refusing(model: str) -> AbstractContextManager[None]:
    advice = "use a ready GGUF of it, or make one with llama.cpp's convert_hf_to_gguf.py"
    return checkpoint.refusing(f"convert {model}", advice)
