"""Converts a Hugging Face checkpoint of the Llama or GPT-2 architecture to one GGUF file.

Of an Idefics3 vision model, it converts the language model. convert_projector.py does the rest.

It does the job of llama.cpp's convert_hf_to_gguf.py without PyTorch, and holds only a few rows in memory at a time.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.config.files import read_text
from edgespec.core.errors import UsageError, needs_extra
from edgespec.hub import checkpoint, gpt2
from edgespec.hub.checkpoint import Json, ModelConfig, Token, UnusableModel, Weight, read_json, stage_steps
from edgespec.hub.gguf_writing import GgufTensor, gguf_name, in_rope_order, refusing, write_gguf

with needs_extra("llama"):
    import gguf
    from gguf import GGMLQuantizationType as GgmlType


class _MatrixTypes(NamedTuple):
    layers: GgmlType
    embedding_and_head: GgmlType


QUANTS = {
    "Q4_0": _MatrixTypes(layers=GgmlType.Q4_0, embedding_and_head=GgmlType.Q8_0),
    "Q8_0": _MatrixTypes(layers=GgmlType.Q8_0, embedding_and_head=GgmlType.Q8_0),
    "F16": _MatrixTypes(layers=GgmlType.F16, embedding_and_head=GgmlType.F16),
}

_LLAMAS = (checkpoint.LLAMA, *checkpoint.IDEFICS3)
# Each part of a tensor's name in Hugging Face, and what it is called in a GGUF.
_GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_TOKEN_TYPES = {
    "ordinary": gguf.TokenType.NORMAL,
    "added": gguf.TokenType.USER_DEFINED,
    "control": gguf.TokenType.CONTROL,
}

_LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}


class _PreTokenizer(NamedTuple):
    steps: list[Json]
    ignore_merges: bool


# A GGUF holds only the name of its pre-tokenizer. This is what llama.cpp means by each name, in tokenizer.json's terms.
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer([_BYTE_LEVEL | {"use_regex": True}], ignore_merges=False),
    "smollm": _PreTokenizer(
        [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL | {"use_regex": True}], ignore_merges=False
    ),
    "llama-bpe": _PreTokenizer(
        [
            {"type": "Split", "pattern": {"Regex": _LLAMA3_REGEX}, "behavior": "Isolated", "invert": False},
            _BYTE_LEVEL | {"use_regex": False},
        ],
        ignore_merges=True,
    ),
}


class Architecture(Protocol):
    """The part of a conversion that depends on the model's architecture. `name` is llama.cpp's name for that."""

    name: str
    vocabulary_size: int

    @property
    def gguf_names(self) -> Mapping[str, str]: ...

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each tensor's name in the checkpoint, and its shape in the GGUF."""

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None: ...

    def find_weights(self, folder: Path) -> dict[str, Weight]:
        """Locates each tensor of `shapes`, and refuses a model that has others."""

    def rows(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        """Yields the tensor in chunks, laid out as llama.cpp expects."""


class _Llama:
    """Implements `Architecture`."""

    name = "llama"
    gguf_names = _GGUF_NAMES

    def __init__(self, config: ModelConfig) -> None:
        self.vocabulary_size = config.vocabulary_size
        self._config = config

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._config.shapes()

    def add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_block_count(config.layers)
        writer.add_context_length(config.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.heads)
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_rope_dimension_count(config.head_size)
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_layer_norm_rms_eps(config.norm_epsilon)
        writer.add_vocab_size(config.vocabulary_size)

    def find_weights(self, folder: Path) -> dict[str, Weight]:
        return checkpoint.find_weights(folder, self._config)

    def rows(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        if not weight.name.endswith(("q_proj.weight", "k_proj.weight")):
            yield from weight.chunks()
            return
        head_size = self._config.head_size
        for head in weight.chunks(head_size):
            yield in_rope_order(head, head_size)


def check(folder: Path, model: str, quant: str) -> int:
    """Does every check of `convert` that needs no weights, and returns the size in bytes of the GGUF's tensors."""
    with refusing(model):
        architecture = _read_architecture(folder)
        _writer_with_metadata(folder, architecture, model, quant)
        return sum(tensor.size_bytes for tensor in _plan_tensors(architecture, quant))


def convert(folder: Path, model: str, quant: str, out: Path) -> None:
    """Converts the checkpoint in `folder` to the file `out`. `model` is its name, and `quant` is a key of QUANTS."""
    with refusing(model):
        architecture = _read_architecture(folder)
        writer = _writer_with_metadata(folder, architecture, model, quant)
        tensors = _plan_tensors(architecture, quant)
        weights = architecture.find_weights(folder)
        write_gguf(writer, tensors, lambda name: architecture.rows(weights[name]), out, f"converting to {quant}")


def _read_architecture(folder: Path) -> Architecture:
    config = read_json(folder / "config.json")
    if checkpoint.read_architecture(config, [*_LLAMAS, gpt2.ARCHITECTURE]) == gpt2.ARCHITECTURE:
        return gpt2.Gpt2(config)
    return _Llama(checkpoint.parse_config(config, _LLAMAS))


def _plan_tensors(architecture: Architecture, quant: str) -> list[GgufTensor]:
    tensors = []
    for checkpoint_name, shape in architecture.shapes().items():
        name = gguf_name(checkpoint_name, architecture.gguf_names)
        if len(shape) == 1 or name == "position_embd.weight":
            ggml_type = GgmlType.F32
        elif name.startswith("blk"):
            ggml_type = QUANTS[quant].layers
        else:
            ggml_type = QUANTS[quant].embedding_and_head
        block_weights, _ = gguf.GGML_QUANT_SIZES[ggml_type]
        if shape[-1] % block_weights:
            raise UnusableModel(f"rows of {shape[-1]} weights do not fill whole {quant} blocks, so only :F16 fits")
        tensors.append(GgufTensor(name, checkpoint_name, shape, ggml_type))
    return tensors


def _writer_with_metadata(folder: Path, architecture: Architecture, model: str, quant: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_name(model)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_hyperparameters(writer)

    tokenizer = read_json(folder / "tokenizer.json")
    # "gpt2" is llama.cpp's name for any byte-level BPE.
    writer.add_tokenizer_model("gpt2")
    _check_tokenizer(tokenizer)
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    tokens = checkpoint.read_tokens(tokenizer, architecture.vocabulary_size)
    _add_vocabulary(writer, tokens, tokenizer["model"]["merges"], architecture.vocabulary_size)
    _add_special_tokens(writer, folder, tokenizer, tokens)
    if template := _read_chat_template(folder):
        writer.add_chat_template(template)
    return writer


def _check_tokenizer(tokenizer: Json) -> None:
    """Refuses a tokenizer that would split text differently in llama.cpp."""
    model = tokenizer["model"]
    kind = "SentencePiece" if model.get("byte_fallback") else model.get("type", "BPE")
    if kind != "BPE":
        raise UnusableModel(f"its tokenizer is {kind!r}, not byte-level 'BPE'")
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(affix):
            raise UnusableModel(f"its tokenizer uses {affix}")
    if normalizers := stage_steps(tokenizer.get("normalizer"), "normalizers"):
        raise UnusableModel(f"its tokenizer normalises text ({normalizers[0]['type']})")
    for added in tokenizer.get("added_tokens") or []:
        for rule in ("lstrip", "rstrip", "single_word"):
            if added.get(rule):
                raise UnusableModel(f"its token {added['content']!r} is matched with {rule}")


def _pre_tokenizer_name(tokenizer: Json) -> str:
    listed = stage_steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    # `use_regex` is true unless the file says otherwise.
    steps: list[Json] = [{"use_regex": True} | step for step in listed]
    ignore_merges = tokenizer["model"].get("ignore_merges", False)
    for name, known in _PRE_TOKENIZERS.items():
        if known.ignore_merges != ignore_merges or len(known.steps) != len(steps):
            continue
        # A step may have more settings, such as `trim_offsets`, which do not affect the token ids.
        if all(wanted.items() <= step.items() for wanted, step in zip(known.steps, steps, strict=True)):
            return name
    found = " + ".join(step["type"] for step in steps) or "none"
    raise UnusableModel(f"its pre-tokenizer ({found}) is not that of {', '.join(_PRE_TOKENIZERS)}")


def _add_vocabulary(
    writer: gguf.GGUFWriter, tokens: dict[int, Token], merges: list[str | list[str]], vocabulary_size: int
) -> None:
    texts = [f"[PAD{token_id}]" for token_id in range(vocabulary_size)]
    types = [gguf.TokenType.UNUSED] * vocabulary_size
    for token_id, token in tokens.items():
        texts[token_id] = token.text
        types[token_id] = _TOKEN_TYPES[token.kind]
    # llama.cpp aborts on the first of these faults, and does not load a file with the second.
    if len(set(texts)) < vocabulary_size:
        raise UnusableModel("its tokenizer gives one text two ids")
    if not merges:
        raise UnusableModel("its tokenizer has no merges")
    writer.add_token_list(texts)
    writer.add_token_types(types)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def _add_special_tokens(writer: gguf.GGUFWriter, folder: Path, tokenizer: Json, tokens: dict[int, Token]) -> None:
    # llama.cpp ends a reply at the token in any of these three fields.
    end_fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    end_ids = checkpoint.special_ids(folder, tokens, "eos")
    if not 1 <= len(end_ids) <= len(end_fields):
        raise UnusableModel(f"it names {len(end_ids)} end tokens, and a GGUF holds 1 to {len(end_fields)}")
    for add_field, token_id in zip(end_fields, end_ids, strict=False):
        add_field(token_id)
    # If the GGUF named no BOS, llama.cpp would use token 11.
    bos_ids = checkpoint.special_ids(folder, tokens, "bos") or end_ids
    writer.add_bos_token_id(bos_ids[0])
    writer.add_add_bos_token(checkpoint.adds_special_token(tokenizer, "bos"))
    writer.add_add_eos_token(checkpoint.adds_special_token(tokenizer, "eos"))


def _read_chat_template(folder: Path) -> Any:
    """Returns the template's source, or a list of named templates, or None."""
    path = folder / "chat_template.jinja"
    if not path.exists():
        # A vision model's processor keeps its template in a file of its own.
        processor = read_json(folder / "chat_template.json", required=False)
        return (processor or read_json(folder / "tokenizer_config.json", required=False)).get("chat_template")
    try:
        return read_text(path)
    except UsageError:
        # The usual advice is to save the file again, but this one is not the user's.
        raise UnusableModel(f"{path.name} cannot be read as text") from None
