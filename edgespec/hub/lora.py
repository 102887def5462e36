"""Reads a LoRA adapter from a PEFT folder or a GGUF file, and writes it in the form that the daemon loads."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import needs_extra
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import UnusableModel
from edgespec.hub.gguf_length import is_cut_short, is_gguf
from edgespec.hub.gguf_writing import in_rope_order
from edgespec.hub.peft import CONFIG_FILE, WEIGHTS_FILE, Factors, read_peft

with needs_extra("llama"):
    import gguf

MAX_RANK = 1024
# A GGUF of these stores its matrices as transformers does, but for the order of a Llama's query and key rows.
_PEFT_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
_BLOCK = 32
# A small alpha makes `b` large. Its values are often so small that the 16-bit scales of Q8_0 could not hold them.
_SERVED_ALPHA = 1 / 64


class BaseModel(NamedTuple):
    architecture: str
    layers: int
    head_size: int


def refusing(path: Path) -> AbstractContextManager[None]:
    return checkpoint.refusing(f"use the adapter {path}", "give a plain LoRA adapter of this model")


def read_adapter(path: Path, base: BaseModel) -> dict[str, Factors]:
    """Returns the factors by the name of their matrix in the model's GGUF. Call it inside `refusing`."""
    if path.is_dir() or path.name in (CONFIG_FILE, WEIGHTS_FILE):
        adapter = _in_gguf_terms(read_peft(path if path.is_dir() else path.parent), base)
    else:
        adapter = _read_gguf(path, base)
    if not adapter:
        raise UnusableModel("it has no tensors")
    for name, (a, b) in adapter.items():
        if name.startswith("token_embd"):
            raise UnusableModel("it changes the embedding table")
        if a.shape[-2] != b.shape[-1] or a.shape[-2] > MAX_RANK:
            raise UnusableModel(f"the factors of {name} do not have one rank of at most {MAX_RANK}")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise UnusableModel(f"{name} holds a NaN")
    return adapter


def write_for_serving(adapter: Mapping[str, Factors], architecture: str, out: Path) -> None:
    """Writes Q8_0 with the rank padded to whole blocks. The kernel then runs the adapter, so replies stay exact."""
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, _SERVED_ALPHA)
    for name, values in _served_tensors(adapter):
        kind = gguf.GGMLQuantizationType.F32 if values.shape[-1] % _BLOCK else gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _served_tensors(adapter: Mapping[str, Factors]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for name, (a, b) in adapter.items():
        padding = (0, -b.shape[-1] % _BLOCK)
        experts = [(0, 0)] * (a.ndim - 2)
        padded_b = np.pad(b, [*experts, (0, 0), padding])
        yield f"{name}.lora_a", np.pad(a, [*experts, padding, (0, 0)])
        # llama.cpp multiplies by alpha over the rank.
        yield f"{name}.lora_b", padded_b * np.float32(padded_b.shape[-1] / _SERVED_ALPHA)


def _in_gguf_terms(adapter: Mapping[str, Factors], base: BaseModel) -> dict[str, Factors]:
    if base.architecture not in _PEFT_ARCHITECTURES:
        raise UnusableModel(f"the family {base.architecture} takes only GGUF adapters, from llama.cpp's converter")
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == base.architecture)
    names = gguf.get_tensor_name_map(architecture, base.layers)
    renamed = {}
    for module, (a, b) in adapter.items():
        name = names.get_name(module)
        if not name:
            raise UnusableModel(f"the model has no {module}")
        if base.architecture == "llama" and name.endswith(("attn_q", "attn_k")):
            b = in_rope_order(b, base.head_size)
        renamed[f"{name}.weight"] = Factors(a, b)
    return renamed


def _read_gguf(path: Path, base: BaseModel) -> dict[str, Factors]:
    if is_cut_short(path):
        raise UnusableModel("it is cut short")
    if not is_gguf(path):
        raise UnusableModel("it is neither a GGUF file nor a PEFT folder")
    reader = gguf.GGUFReader(path)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("tokenizer")}
    if values.get(gguf.Keys.Adapter.TYPE) != "lora":
        raise UnusableModel("it is a GGUF file, but no LoRA adapter")
    if (architecture := values[gguf.Keys.General.ARCHITECTURE]) != base.architecture:
        raise UnusableModel(f"it is for the family {architecture}, and the model is of {base.architecture}")
    if "adapter.alora.invocation_tokens" in values:
        raise UnusableModel("it is an activated LoRA")
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    alpha = values.get(gguf.Keys.Adapter.LORA_ALPHA)
    adapter = {}
    for tensor_name in tensors:
        name, _, factor = tensor_name.rpartition(".")
        if factor not in ("lora_a", "lora_b"):
            raise UnusableModel(f"its tensor {tensor_name} is no low-rank factor")
        a, b = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
        adapter[name] = Factors(a, b * np.float32(alpha / b.shape[-1] if alpha else 1))
    return adapter
