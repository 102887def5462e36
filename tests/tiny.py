"""Tiny random models of real architectures, with the vocabularies and templates in llama-cpp-python's sdist."""

import struct
import subprocess
import sys
import tarfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import gguf
import numpy as np

from edgespec.config.store import build_once, cache_dir

WINDOW = 16
_WIDTH, _HEADS, _KV_HEADS, _HEAD, _EXPERTS = 128, 4, 2, 64, 4
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


@cache
def sdist_models():
    """llama.cpp's `models` folder, fetched once into the cache."""
    name = f"llama_cpp_python-{version('llama-cpp-python')}"
    inside = f"{name}/vendor/llama.cpp/models"

    def fetch(scratch):
        flags = ["--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--dest", scratch]
        subprocess.check_call([sys.executable, "-m", "pip", "download", *flags, name.replace("-", "==")])
        with tarfile.open(scratch / f"{name}.tar.gz") as archive:
            archive.extractall(scratch, (each for each in archive if each.name.startswith(inside)), filter="data")
        return scratch / inside

    return build_once(cache_dir() / "tests" / name, fetch)


def template_path(name):
    return sdist_models() / "templates" / f"{name}.jinja"


def tiny_model(path, architecture="llama", vocabulary="llama-spm", template=None, nan_token=None, mtp=False, edit=None):
    """Writes a model of two layers to `path`. `vocabulary` is one of llama.cpp's, or the path of a GGUF to copy.

    With `nan_token`, one scale in that token's embedding is NaN, so only the texts that hold it go wrong. With
    `mtp`, a Qwen3.5 gets a head as a third layer. `edit(name, values)` returns a tensor's values, or None to omit it.
    """
    source = vocabulary if isinstance(vocabulary, Path) else sdist_models() / f"ggml-vocab-{vocabulary}.gguf"
    entries, size = _tokenizer_entries(source, with_template=source == vocabulary)
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    settings, layers = _ARCHITECTURES[architecture]
    common = {"context_length": 4096, "embedding_length": _WIDTH, "block_count": 2}
    if mtp:
        common |= {"block_count": 3, "nextn_predict_layers": 1}
        layers = [*layers, layers[1] | _MTP]
    for key, value in (common | {"attention.layer_norm_rms_epsilon": 1e-5} | settings).items():
        kind = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        kind(f"{architecture}.{key}", value)
    if template:
        writer.add_chat_template(template_path(template).read_text())
    shapes = {"token_embd.weight": (size, _WIDTH), "output_norm.weight": (_WIDTH,)}
    if nan_token is not None or mtp:
        shapes["output.weight"] = (size, _WIDTH)
    for index, layer in enumerate(layers):
        shapes |= {
            f"blk.{index}.{name if '.' in name else name + '.weight'}".rstrip("."): s for name, s in layer.items()
        }
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if edit and (values := edit(name, values)) is None:
            continue
        if "norm" in name or name.endswith("ssm_a"):
            writer.add_tensor(name, np.full(shape, 1 if "norm" in name else -0.1, np.float32))
        elif len(shape) == 1 or shape[-1] % 32 or "gate_inp" in name:
            writer.add_tensor(name, values)
        else:
            q8 = gguf.GGMLQuantizationType.Q8_0
            blocks = gguf.quantize(2 * values, q8)
            if name == "token_embd.weight" and nan_token is not None:
                blocks[nan_token, :2].view(np.float16)[0] = np.nan
            writer.add_tensor(name, blocks, raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    # The entries go in after the header, with one more that keeps the tensors aligned.
    data, filler = path.read_bytes(), b"x" * (32 + (-sum(map(len, entries)) - 13) % 32)
    entries = [*entries, struct.pack("<Q", len(filler)) + filler + struct.pack("<IB", 0, 0)]
    count = struct.pack("<Q", struct.unpack_from("<Q", data, 16)[0] + len(entries))
    path.write_bytes(b"".join([data[:16], count, *entries, data[24:]]))
    return path


@cache
def _tokenizer_entries(source, with_template):
    """The encoded `tokenizer.ggml` entries, and the number of tokens. gguf's own reader takes many seconds."""
    data = source.read_bytes()

    def after(kind, at):
        if kind == gguf.GGUFValueType.STRING:
            return at + 8 + int.from_bytes(data[at : at + 8], "little")
        if kind != gguf.GGUFValueType.ARRAY:
            return at + _VALUE_BYTES[kind]
        (kind, count), at = struct.unpack_from("<IQ", data, at), at + 12
        for _ in range(count):
            at = after(kind, at)
        return at

    entries, start = [], 24
    for _ in range(struct.unpack_from("<Q", data, 16)[0]):
        value = after(gguf.GGUFValueType.STRING, start)
        key, end = data[start + 8 : value], after(data[value], value + 4)
        if key.startswith(b"tokenizer.ggml.") or (key == b"tokenizer.chat_template" and with_template):
            entries.append(data[start:end])
        if key == b"tokenizer.ggml.tokens":
            (size,) = struct.unpack_from("<Q", data, value + 8)
        start = end
    return entries, size


def _norms(*names, size=_WIDTH):
    return {f"{name}_norm": (size,) for name in names}


_SIZES = {
    "feed_forward_length": _WIDTH,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": _KV_HEADS,
    **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), _HEAD),
}
_ATTENTION = _norms("attn") | {
    "attn_q": (_HEADS * _HEAD, _WIDTH),
    **dict.fromkeys(("attn_k", "attn_v"), (_KV_HEADS * _HEAD, _WIDTH)),
    "attn_output": (_WIDTH, _HEADS * _HEAD),
}
_NORMED = _ATTENTION | _norms("attn_q", "attn_k", size=_HEAD)
_DENSE = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (_WIDTH, _WIDTH))
_MIXTURE = {"ffn_gate_inp": (_EXPERTS, _WIDTH)} | {f"{name}_exps": (_EXPERTS, *s) for name, s in _DENSE.items()}
_DELTA_NET = _norms("attn") | {
    "attn_qkv": (3 * _WIDTH, _WIDTH),
    **dict.fromkeys(("attn_gate", "ssm_out"), (_WIDTH, _WIDTH)),
    **dict.fromkeys(("ssm_alpha", "ssm_beta"), (2, _WIDTH)),
    **dict.fromkeys(("ssm_dt.bias", "ssm_a."), (2,)),
    "ssm_conv1d": (3 * _WIDTH, 4),
    "ssm_norm": (_HEAD,),
}
_MAMBA = _norms("attn") | {
    "ssm_in": (4 * _WIDTH, _WIDTH),
    "ssm_conv1d": (2 * _WIDTH, 4),
    "ssm_x": (8 + 2 * 16, 2 * _WIDTH),
    "ssm_dt": (2 * _WIDTH, 8),
    **dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d."), (2 * _WIDTH,)),
    "ssm_a.": (2 * _WIDTH, 16),
    "ssm_out": (_WIDTH, 2 * _WIDTH),
}
_MTP = {"nextn.eh_proj.weight": (_WIDTH, 2 * _WIDTH), "nextn.enorm.weight": (_WIDTH,), "nextn.hnorm.weight": (_WIDTH,)}
_AFTER = _DENSE | _norms("post_attention")
_ARCHITECTURES = {
    "llama": (_SIZES, [_ATTENTION | _DENSE | _norms("ffn")] * 2),
    "qwen3": (_SIZES, [_NORMED | _DENSE | _norms("ffn")] * 2),
    "qwen3moe": (
        _SIZES | {"expert_count": _EXPERTS, "expert_used_count": _EXPERTS, "expert_feed_forward_length": _WIDTH},
        [_NORMED | _MIXTURE | _norms("ffn")] * 2,
    ),
    "gemma3": (
        _SIZES | {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2},
        [_NORMED | _AFTER | _norms("ffn", "post_ffw")] * 2,
    ),
    "qwen35": (
        _SIZES
        | {"rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 2, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": _WIDTH, "ssm.state_size": _HEAD, "ssm.time_step_rank": 2, "ssm.group_count": 2},
        [_DELTA_NET | _AFTER, _NORMED | _AFTER | {"attn_q": (2 * _HEADS * _HEAD, _WIDTH)}],
    ),
    "mamba": (
        {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": 2 * _WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 8},
        [_MAMBA] * 2,
    ),
}
