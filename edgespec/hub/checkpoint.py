"""Reads a Hugging Face folder: its settings, its tokens, and its safetensors a few rows at a time."""

import json
import math
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import UsageError

LLAMA, QWEN2, QWEN3 = "LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_STORED = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_CHUNK_WEIGHTS = 1 << 18
_LARGEST_F16 = 65504
# llama.cpp aborts on a model with more.
_MAX_LAYERS = 512
_MAX_JSON_BYTES = 128 << 20
_PLAIN = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
}
_LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

Json = dict[str, Any]


class Unfit(Exception):
    """Why a model cannot be read correctly."""


@contextmanager
def refusing(action: str, advice: str) -> Iterator[None]:
    """Words whatever is wrong with a model's files as "cannot ACTION: CAUSE; ADVICE"."""
    try:
        yield
    except Unfit as error:
        raise UsageError(f"cannot {action}: {error}; {advice}") from None
    except KeyError as error:
        raise UsageError(f"cannot {action}: its files do not give {error}; {advice}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError, struct.error) as error:
        raise UsageError(f"cannot {action}: its files hold a malformed value ({error}); {advice}") from error


def read_json(path: Path, *, required: bool = True) -> Json:
    if not path.exists():
        if required:
            raise Unfit(f"it has no {path.name}")
        return {}
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise Unfit(f"{path.name} is over the limit of {_MAX_JSON_BYTES >> 20} MB")
    return _parse_json(path.read_bytes(), path.name)


def _parse_json(text: bytes, name: str) -> Json:
    try:
        # Given bytes, json detects a byte-order mark and UTF-16.
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unfit(f"{name} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise Unfit(f"{name} is not a JSON object")
    return value


def count(config: Json, key: str, default: int | None = None, highest: int = 1 << 24, file: str = "config.json") -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= highest:
        raise Unfit(f"{file} gives {key} as {config.get(key)!r}, not as an integer from 1 to {highest}")
    return value


def _positive(config: Json, key: str, default: float | None = None) -> float:
    value: Any = config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Unfit(f"config.json gives {key} as {value!r}, not as a positive number")
    return float(value)


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    context: int
    tied: bool
    norm_epsilon: float
    rope_theta: float
    # The values of _LLAMA3_SCALING, or none.
    llama3_scaling: tuple[float, ...]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, in the order of use."""
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (width,),
            "self_attn.q_proj.weight": (queries, width),
            "self_attn.k_proj.weight": (keys, width),
            "self_attn.v_proj.weight": (keys, width),
            "self_attn.o_proj.weight": (width, queries),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (self.hidden, width),
            "mlp.up_proj.weight": (self.hidden, width),
            "mlp.down_proj.weight": (width, self.hidden),
        }
        if self.architecture == QWEN2:
            layer |= {f"self_attn.{part}_proj.bias": (queries if part == "q" else keys,) for part in "qkv"}
        if self.architecture == QWEN3:
            layer |= {f"self_attn.{part}_norm.weight": (self.head_size,) for part in "qk"}
        return {
            EMBEDDING: (self.vocabulary_size, width),
            **{f"model.layers.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()},
            "model.norm.weight": (width,),
            **({} if self.tied else {HEAD: (self.vocabulary_size, width)}),
        }


def read_network(config: Json, architectures: Collection[str], scalings: Collection[str] = ()) -> ModelConfig:
    """`architectures` and `scalings`, the kinds of RoPE scaling, are those that the caller can handle."""
    if (architecture := (config.get("architectures") or ["not stated"])[0]) not in architectures:
        raise Unfit(f"its architecture is {architecture}, not {' or '.join(architectures)}")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ("default", *scalings):
        raise Unfit(f"it uses RoPE scaling ({scaling})")
    for key, value in _PLAIN.items():
        if (found := (config | rope).get(key)) not in (value, None):
            raise Unfit(f"its {key} is {found}")
    if config.get("quantization_config"):
        raise Unfit("its weights are already quantised (quantization_config)")
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads, head_size = count(config, "num_key_value_heads", heads), count(config, "head_dim", width // heads)
    if heads % kv_heads:
        raise Unfit(f"its {heads} heads do not divide among {kv_heads} key-value heads")
    if head_size % 2:
        raise Unfit(f"its head size, {head_size}, is odd")
    if (tied := config.get("tie_word_embeddings")) not in (True, False, None):
        raise Unfit(f"config.json gives tie_word_embeddings as {tied!r}, not as true or false")
    return ModelConfig(
        architecture,
        count(config, "num_hidden_layers", highest=_MAX_LAYERS),
        width,
        count(config, "intermediate_size"),
        heads,
        kv_heads,
        head_size,
        count(config, "vocab_size"),
        count(config, "max_position_embeddings"),
        bool(tied),
        _positive(config, "rms_norm_eps", 1e-6),
        _positive(config | rope, "rope_theta", 10_000),
        tuple(_positive(rope, key) for key in _LLAMA3_SCALING if scaling == "llama3"),
    )


class Token(NamedTuple):
    text: str
    kind: Literal["ordinary", "added", "control"]


def read_tokens(tokenizer: Json, size: int) -> dict[int, Token]:
    """The tokens of a BPE tokenizer.json by id, each below `size`. Ids that it leaves out are padding."""
    listed = [(token, Token(text, "ordinary")) for text, token in tokenizer["model"]["vocab"].items()]
    for added in tokenizer.get("added_tokens") or []:
        listed.append((added["id"], Token(added["content"], "control" if added.get("special") else "added")))
    tokens = dict(listed)
    for token, (text, _) in listed:
        if type(token) is not int or not 0 <= token < size:
            raise Unfit(f"tokenizer.json gives {text!r} the id {token!r}, not an integer from 0 to {size - 1}")
        if tokens[token].text != text:
            raise Unfit(f"tokenizer.json gives {text!r} and {tokens[token].text!r} the same id")
    return tokens


def special_ids(folder: Path, tokens: Mapping[int, Token], role: Literal["bos", "eos"]) -> list[int]:
    """Every id that any of the files gives to `role`, the tokenizer's own first."""
    named = read_json(folder / "tokenizer_config.json", required=False).get(f"{role}_token")
    text = named["content"] if isinstance(named, dict) else named
    found: list[Any] = [token for token, entry in tokens.items() if entry.text == text]
    for name in ("generation_config.json", "config.json"):
        value = read_json(folder / name, required=False).get(f"{role}_token_id")
        found += value if isinstance(value, list) else [value]
    if odd := [token for token in found if token is not None and type(token) is not int]:
        raise Unfit(f"its {role}_token_id is {odd[0]!r}, not an integer")
    return [token for token in dict.fromkeys(found) if token in tokens]


def steps(stage: Json | None, key: str) -> list[Json]:
    """The steps of one stage of a tokenizer.json, which is null, one step, or a sequence under `key`."""
    return list(stage.get(key, [stage])) if stage else []


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    stored: str

    def chunks(self, rows: int = 0) -> Iterator[NDArray[np.float32]]:
        """Yields `rows` rows at a time, or by default about a megabyte."""
        width = self.shape[-1]
        total, step = math.prod(self.shape) // width, rows or max(1, _CHUNK_WEIGHTS // width)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, total, step):
                raw = np.fromfile(file, _STORED[self.stored], min(step, total - done) * width).reshape(-1, width)
                # A bfloat16 is the upper half of a float32.
                bfloat = self.stored == "BF16"
                values = (raw.astype(np.uint32) << 16).view(np.float32) if bfloat else raw.astype(np.float32)
                if not np.abs(values).max() <= _LARGEST_F16:
                    raise Unfit(f"{self.name} holds a NaN, or a weight beyond the range of float16")
                yield values


def find_weights(folder: Path, network: ModelConfig) -> dict[str, Weight]:
    """A safetensors file is a length, a JSON index, then data."""
    shapes, weights = network.shapes(), {}
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(path.stat().st_size, _MAX_JSON_BYTES):
                raise Unfit(f"{path.name} is truncated, or is not a safetensors file")
            index = _parse_json(file.read(start - 8), f"the index of {path.name}")
        for name, entry in index.items():
            if name not in shapes:
                # Some checkpoints store a copy of the tied head, or the rotary table that follows from rope_theta.
                if name in ("__metadata__", HEAD) or name.endswith("rotary_emb.inv_freq"):
                    continue
                raise Unfit(f"its tensor {name} is no part of a plain {network.architecture}")
            if entry["dtype"] not in _STORED:
                raise Unfit(f"{name} is stored as {entry['dtype']}, not as one of {', '.join(_STORED)}")
            if tuple(entry["shape"]) != shapes[name]:
                raise Unfit(f"{name} has shape {tuple(entry['shape'])}, but config.json implies {shapes[name]}")
            first, end = entry["data_offsets"]
            if first < 0 or end - first != math.prod(shapes[name]) * np.dtype(_STORED[entry["dtype"]]).itemsize:
                raise Unfit(f"the offsets of {name} in {path.name} do not fit its shape")
            if start + end > path.stat().st_size:
                raise Unfit(f"{path.name} is truncated")
            weights[name] = Weight(name, shapes[name], path, start + first, entry["dtype"])
    if missing := shapes.keys() - weights.keys():
        raise Unfit(f"its weights lack {min(missing)}")
    return {name: weights[name] for name in shapes}
