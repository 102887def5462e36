"""Reads a Hugging Face checkpoint: its config.json, its tokenizer.json and its safetensors.

The GGUF converter (convert.py) and the ONNX exporter (draft_models/onnx/) both read a checkpoint through this module.
It refuses any feature that they would otherwise silently ignore, since the result would load but compute nonsense.
"""

import json
import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.core.errors import UsageError

Json = dict[str, Any]

LLAMA = "LlamaForCausalLM"
QWEN2 = "Qwen2ForCausalLM"
QWEN3 = "Qwen3ForCausalLM"
# These vision models have a Llama inside, whose settings are under `text_config`.
IDEFICS3 = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# NumPy has no bfloat16, so those weights are read as integers.
_NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_WEIGHTS_PER_CHUNK = 1 << 18
_LARGEST_F16 = 65504
# llama.cpp aborts on a model with more.
MAX_LAYERS = 512
_MAX_JSON_BYTES = 128 << 20
_REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
}
# A nested config leaves out the values that are the defaults in transformers.
_LLAMA_DEFAULTS = {"num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA3_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class UnusableModel(Exception):
    """The checkpoint is damaged or unsupported. The message is a clause, such as "it has no config.json"."""


@contextmanager
def refusing(action: str, advice: str) -> Iterator[None]:
    """Turns any fault in a checkpoint into a UsageError that reads "cannot ACTION: CAUSE; ADVICE".

    Code inside may index and compute with the checkpoint's values without checking that each is present and well typed.
    """
    try:
        yield
    except UnusableModel as error:
        raise UsageError(f"cannot {action}: {error}; {advice}") from None
    except KeyError as error:
        raise UsageError(f"cannot {action}: its files do not give {error}; {advice}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError, struct.error) as error:
        raise UsageError(f"cannot {action}: its files hold a malformed value ({error}); {advice}") from error


def read_json(path: Path, *, required: bool = True) -> Json:
    """Returns the JSON object in a file. A missing file that is not `required` counts as an empty object."""
    if not path.exists():
        if required:
            raise UnusableModel(f"it has no {path.name}")
        return {}
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise UnusableModel(f"{path.name} is over the limit of {_MAX_JSON_BYTES >> 20} MB")
    return _parse_json(path.read_bytes(), path.name)


def _parse_json(data: bytes, name: str) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UnusableModel(f"{name} is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise UnusableModel(f"{name} is not a JSON object")
    return value


# config.json


@dataclass(frozen=True)
class ModelConfig:
    """The hyperparameters of a Llama-like model."""

    architecture: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    # The context length that the model was trained for.
    context: int
    # Whether the output head shares its weights with the embedding.
    tied: bool
    norm_epsilon: float
    rope_theta: float
    # The parameters of Llama 3's RoPE scaling, in the order of _LLAMA3_SCALING_KEYS. Empty if RoPE is not scaled.
    llama3_scaling: tuple[float, ...]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the name and shape of every tensor that the checkpoint must have, from the embedding to the head."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary_size, self.hidden_size)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._layer_shapes().items()}
        shapes["model.norm.weight"] = (self.hidden_size,)
        if not self.tied:
            shapes[HEAD] = (self.vocabulary_size, self.hidden_size)
        return shapes

    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        query_size = self.heads * self.head_size
        kv_size = self.kv_heads * self.head_size
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden_size,),
            "self_attn.q_proj.weight": (query_size, self.hidden_size),
            "self_attn.k_proj.weight": (kv_size, self.hidden_size),
            "self_attn.v_proj.weight": (kv_size, self.hidden_size),
            "self_attn.o_proj.weight": (self.hidden_size, query_size),
            "post_attention_layernorm.weight": (self.hidden_size,),
            "mlp.gate_proj.weight": (self.intermediate_size, self.hidden_size),
            "mlp.up_proj.weight": (self.intermediate_size, self.hidden_size),
            "mlp.down_proj.weight": (self.hidden_size, self.intermediate_size),
        }
        if self.architecture == QWEN2:
            shapes["self_attn.q_proj.bias"] = (query_size,)
            shapes["self_attn.k_proj.bias"] = (kv_size,)
            shapes["self_attn.v_proj.bias"] = (kv_size,)
        if self.architecture == QWEN3:
            shapes["self_attn.q_norm.weight"] = (self.head_size,)
            shapes["self_attn.k_norm.weight"] = (self.head_size,)
        return shapes


def read_architecture(config: Json, architectures: Collection[str]) -> str:
    """Returns the architecture that config.json names, which must be one of `architectures`."""
    architecture: str = (config.get("architectures") or ["not stated"])[0]
    if architecture not in architectures:
        raise UnusableModel(f"its architecture is {architecture}, not {' or '.join(architectures)}")
    return architecture


def parse_config(config: Json, architectures: Collection[str], rope_scalings: Collection[str] = ()) -> ModelConfig:
    """Parses config.json. `architectures` and `rope_scalings` list the kinds that the caller supports."""
    architecture = read_architecture(config, architectures)
    if architecture in IDEFICS3:
        # As in transformers, the outer config alone says whether the head is tied.
        config = _LLAMA_DEFAULTS | config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings")}
    # Newer versions of transformers write `rope_parameters`, and put `rope_theta` inside it.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling not in ("default", *rope_scalings):
        raise UnusableModel(f"it uses RoPE scaling ({scaling})")
    config_with_rope = config | rope
    require_values(config_with_rope, _REQUIRED_VALUES)

    hidden_size = positive_int(config, "hidden_size")
    heads = positive_int(config, "num_attention_heads")
    kv_heads = positive_int(config, "num_key_value_heads", default=heads)
    head_size = positive_int(config, "head_dim", default=hidden_size // heads)
    if heads % kv_heads:
        raise UnusableModel(f"its {heads} heads do not divide among {kv_heads} key-value heads")
    if head_size % 2:
        raise UnusableModel(f"its head size, {head_size}, is odd")
    tied = config.get("tie_word_embeddings")
    if tied not in (True, False, None):
        raise UnusableModel(f"config.json gives tie_word_embeddings as {tied!r}, not as true or false")
    scaling_keys = _LLAMA3_SCALING_KEYS if scaling == "llama3" else ()
    return ModelConfig(
        architecture=architecture,
        layers=positive_int(config, "num_hidden_layers", highest=MAX_LAYERS),
        hidden_size=hidden_size,
        intermediate_size=positive_int(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary_size=positive_int(config, "vocab_size"),
        context=positive_int(config, "max_position_embeddings"),
        tied=bool(tied),
        norm_epsilon=positive_float(config, "rms_norm_eps", default=1e-6),
        rope_theta=positive_float(config_with_rope, "rope_theta", default=10_000),
        llama3_scaling=tuple(positive_float(rope, key) for key in scaling_keys),
    )


def require_values(config: Json, required_values: Json) -> None:
    """Refuses a config that gives another value for one of these keys, or whose weights are not plain floats."""
    for key, required in required_values.items():
        if config.get(key) not in (required, None):
            raise UnusableModel(f"its {key} is {config[key]}")
    if config.get("quantization_config"):
        raise UnusableModel("its weights are already quantised (quantization_config)")


def positive_int(
    config: Json, key: str, default: int | None = None, highest: int = 1 << 24, file: str = "config.json"
) -> int:
    """Returns `config[key]`, or `default` if that is missing or null. Errors say that the key is in `file`."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= highest:
        raise UnusableModel(f"{file} gives {key} as {config.get(key)!r}, not as an integer from 1 to {highest}")
    return value


def positive_float(config: Json, key: str, default: float | None = None) -> float:
    value: Any = config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise UnusableModel(f"config.json gives {key} as {value!r}, not as a positive number")
    return float(value)


# tokenizer.json


class Token(NamedTuple):
    text: str
    kind: Literal["ordinary", "added", "control"]


def read_tokens(tokenizer: Json, vocabulary_size: int) -> dict[int, Token]:
    """Returns the tokens of a BPE tokenizer.json, by id. Any id that it leaves out is padding."""
    listed = [(token_id, Token(text, "ordinary")) for text, token_id in tokenizer["model"]["vocab"].items()]
    for added in tokenizer.get("added_tokens") or []:
        listed.append((added["id"], Token(added["content"], "control" if added.get("special") else "added")))
    # A token may be listed as both ordinary and added, and then it counts as added.
    tokens = dict(listed)
    for token_id, token in listed:
        if type(token_id) is not int or not 0 <= token_id < vocabulary_size:
            raise UnusableModel(
                f"tokenizer.json gives {token.text!r} the id {token_id!r}, "
                f"not an integer from 0 to {vocabulary_size - 1}"
            )
        if tokens[token_id].text != token.text:
            raise UnusableModel(f"tokenizer.json gives {token.text!r} and {tokens[token_id].text!r} the same id")
    return tokens


def special_ids(folder: Path, tokens: Mapping[int, Token], role: Literal["bos", "eos"]) -> list[int]:
    """Returns every id that any config file names as BOS, or as EOS. That of tokenizer_config.json comes first."""
    named = read_json(folder / "tokenizer_config.json", required=False).get(f"{role}_token")
    text = named["content"] if isinstance(named, dict) else named
    ids: list[Any] = [token_id for token_id, token in tokens.items() if token.text == text]
    for file_name in ("generation_config.json", "config.json"):
        value = read_json(folder / file_name, required=False).get(f"{role}_token_id")
        ids += value if isinstance(value, list) else [value]
    for token_id in ids:
        if token_id is not None and type(token_id) is not int:
            raise UnusableModel(f"its {role}_token_id is {token_id!r}, not an integer")
    return [token_id for token_id in dict.fromkeys(ids) if token_id in tokens]


def adds_special_token(tokenizer: Json, role: Literal["bos", "eos"]) -> bool:
    """Returns whether the tokenizer starts every text with BOS, or ends it with EOS."""
    # A post-processor's `single` lists what a tokenized text consists of, such as a special token and then the text.
    processors = stage_steps(tokenizer.get("post_processor"), "processors")
    layouts = [processor["single"] for processor in processors if "single" in processor]
    return any("SpecialToken" in layout[0 if role == "bos" else -1] for layout in layouts)


def stage_steps(stage: Json | None, key: str) -> list[Json]:
    """Lists the steps of one stage of a tokenizer, such as its normalizer.

    In tokenizer.json a stage is null, or one step, or a sequence whose steps are under `key`.
    """
    return list(stage.get(key, [stage])) if stage else []


# safetensors


@dataclass(frozen=True)
class Weight:
    """One tensor in a safetensors file. It is read in chunks, so that converting a model takes little memory."""

    name: str
    shape: tuple[int, ...]
    path: Path
    # Where the data starts, in bytes from the start of the file.
    offset: int
    # A key of _NUMPY_DTYPES.
    dtype: str

    def chunks(self, rows: int = 0) -> Iterator[NDArray[np.float32]]:
        """Yields the tensor as matrices of `rows` rows, or by default of about a megabyte. A vector is one row."""
        columns = self.shape[-1]
        total_rows = math.prod(self.shape) // columns
        rows = rows or max(1, _WEIGHTS_PER_CHUNK // columns)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first_row in range(0, total_rows, rows):
                count = min(rows, total_rows - first_row) * columns
                stored = np.fromfile(file, _NUMPY_DTYPES[self.dtype], count).reshape(-1, columns)
                values = self._to_float32(stored)
                # The comparison is false for a NaN too.
                if not np.abs(values).max() <= _LARGEST_F16:
                    raise UnusableModel(f"{self.name} holds a NaN, or a weight beyond the range of float16")
                yield values

    def _to_float32(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            # A bfloat16 is the upper half of a float32.
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)


def find_weights(folder: Path, config: ModelConfig) -> dict[str, Weight]:
    """Locates each tensor of `config.shapes()` in the folder's safetensors, and refuses a model that has others."""
    if config.architecture not in IDEFICS3:
        return locate_weights(folder, config.shapes(), config.architecture, lambda name: True)
    stored_names = {name: name.replace("model.", "model.text_model.", 1) for name in config.shapes()}
    shapes = {stored_names[name]: shape for name, shape in config.shapes().items()}
    weights = locate_weights(folder, shapes, config.architecture, lambda name: not is_vision_tensor(name))
    return {name: weights[stored_name] for name, stored_name in stored_names.items()}


def is_vision_tensor(name: str) -> bool:
    return name.startswith(("model.vision_model.", "model.connector."))


def locate_weights(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], kind: str, belongs: Callable[[str], bool]
) -> dict[str, Weight]:
    """Locates the tensors of `shapes`. Any other that `belongs` to the same part of the model is refused."""
    weights = {}
    for path in sorted(folder.glob("*.safetensors")):
        index, data_start = _read_index(path)
        for name, entry in index.items():
            if name in shapes:
                weights[name] = _locate_weight(name, shapes[name], entry, path, data_start)
            elif belongs(name) and not _is_redundant(name):
                raise UnusableModel(f"its tensor {name} is no part of a plain {kind}")
    if missing := shapes.keys() - weights.keys():
        raise UnusableModel(f"its weights lack {min(missing)}")
    return {name: weights[name] for name in shapes}


def all_weights(path: Path) -> list[Weight]:
    """Locates every tensor of one safetensors file."""
    index, data_start = _read_index(path)
    index.pop("__metadata__", None)
    return [_locate_weight(name, tuple(entry["shape"]), entry, path, data_start) for name, entry in index.items()]


def tensor_names(folder: Path) -> list[str]:
    return [name for path in folder.glob("*.safetensors") for name in _read_index(path)[0]]


def _read_index(path: Path) -> tuple[Json, int]:
    """A safetensors file is an 8-byte length, a JSON index of that length, and data. Also returns where that starts."""
    with path.open("rb") as file:
        index_bytes = int.from_bytes(file.read(8), "little")
        data_start = 8 + index_bytes
        if data_start > min(path.stat().st_size, _MAX_JSON_BYTES):
            raise UnusableModel(f"{path.name} is truncated, or is not a safetensors file")
        return _parse_json(file.read(index_bytes), f"the index of {path.name}"), data_start


def _locate_weight(name: str, shape: tuple[int, ...], entry: Json, path: Path, data_start: int) -> Weight:
    """Checks a tensor's `entry` in the index against the `shape` that it should have, and against the file's size."""
    dtype = entry["dtype"]
    if dtype not in _NUMPY_DTYPES:
        raise UnusableModel(f"{name} is stored as {dtype}, not as one of {', '.join(_NUMPY_DTYPES)}")
    if tuple(entry["shape"]) != shape:
        raise UnusableModel(f"{name} has shape {tuple(entry['shape'])}, but config.json implies {shape}")
    start, end = entry["data_offsets"]
    size_bytes = math.prod(shape) * np.dtype(_NUMPY_DTYPES[dtype]).itemsize
    if start < 0 or end - start != size_bytes:
        raise UnusableModel(f"the offsets of {name} in {path.name} do not fit its shape")
    if data_start + end > path.stat().st_size:
        raise UnusableModel(f"{path.name} is truncated")
    return Weight(name, shape, path, data_start + start, dtype)


def _is_redundant(name: str) -> bool:
    """Some checkpoints store a copy of the tied head, or the RoPE frequencies that follow from `rope_theta`."""
    return name in ("__metadata__", HEAD) or name.endswith("rotary_emb.inv_freq")
