"""Turns a Hugging Face folder of Llama-architecture safetensors into one GGUF file, a few rows at a time."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from edgespec.core.errors import needs_extra
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import ModelConfig, Unfit, Weight, read_json

with needs_extra("llama"):
    import gguf
    from gguf import GGMLQuantizationType as Type

# For each quantisation, the type of the layers' matrices and that of the embedding and the head.
QUANTS = {"Q4_0": (Type.Q4_0, Type.Q8_0), "Q8_0": (Type.Q8_0, Type.Q8_0), "F16": (Type.F16, Type.F16)}

_NAMES = {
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
_KINDS = {
    "ordinary": gguf.TokenType.NORMAL,
    "added": gguf.TokenType.USER_DEFINED,
    "control": gguf.TokenType.CONTROL,
}

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False}
# A GGUF only names its pre-tokenizer. These are the steps and the `ignore_merges` that llama.cpp means by each name.
_PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([_BYTES | {"use_regex": True}], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}], False),
    "llama-bpe": (
        [
            {"type": "Split", "pattern": {"Regex": _LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False},
            _BYTES | {"use_regex": False},
        ],
        True,
    ),
}


@dataclass(frozen=True)
class _Tensor:
    source: str
    name: str
    shape: tuple[int, ...]
    type: Type

    @property
    def size_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


def check(folder: Path, model: str, quant: str) -> int:
    """Refuses what `convert` would, as far as the small files tell, and returns the bytes of the GGUF's weights."""
    with _refusing(model):
        return sum(tensor.size_bytes for tensor in _tensors(_describe(folder, model, quant)[1], quant))


def convert(folder: Path, model: str, quant: str, out: Path) -> None:
    """Writes the model in `folder` to `out`. `model` is its name, and `quant` a key of QUANTS."""
    with _refusing(model):
        writer, network = _describe(folder, model, quant)
        tensors, weights = _tensors(network, quant), checkpoint.find_weights(folder, network)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.type)
        with closing(writer):
            writer.write_header_to_file(out)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        total = sum(tensor.size_bytes for tensor in tensors)
        with out.open("ab") as file, tqdm(desc=f"converting to {quant}", total=total, unit="B", unit_scale=True) as bar:
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for rows in _read_rows(weights[tensor.source], network.head_size):
                    bar.update(file.write(gguf.quantize(rows, tensor.type).tobytes()))
            writer.write_padding(file, file.tell())


def _refusing(model: str) -> AbstractContextManager[None]:
    advice = "use a ready GGUF of it, or make one with llama.cpp's convert_hf_to_gguf.py"
    return checkpoint.refusing(f"convert {model}", advice)


def _describe(folder: Path, model: str, quant: str) -> tuple[gguf.GGUFWriter, ModelConfig]:
    network = checkpoint.read_network(read_json(folder / "config.json"), [checkpoint.LLAMA])
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(model)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(network.layers)
    writer.add_context_length(network.context)
    writer.add_embedding_length(network.width)
    writer.add_feed_forward_length(network.hidden)
    writer.add_head_count(network.heads)
    writer.add_head_count_kv(network.kv_heads)
    writer.add_key_length(network.head_size)
    writer.add_value_length(network.head_size)
    writer.add_rope_dimension_count(network.head_size)
    writer.add_rope_freq_base(network.rope_theta)
    writer.add_layer_norm_rms_eps(network.norm_epsilon)
    writer.add_vocab_size(network.vocabulary_size)
    _describe_tokenizer(writer, folder, network.vocabulary_size)
    return writer, network


def _tensors(network: ModelConfig, quant: str) -> list[_Tensor]:
    body, head = QUANTS[quant]
    tensors = []
    for source, shape in network.shapes().items():
        name = source
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        kind = Type.F32 if len(shape) == 1 else body if name.startswith("blk") else head
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise Unfit(f"rows of {shape[-1]} weights do not fill whole {quant} blocks, so only :F16 fits")
        tensors.append(_Tensor(source, name, shape, kind))
    return tensors


def _describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    for added in tokenizer.get("added_tokens") or []:
        if rules := [rule for rule in ("lstrip", "rstrip", "single_word") if added.get(rule)]:
            raise Unfit(f"its token {added['content']!r} is matched with {rules[0]}")
    tokens = checkpoint.read_tokens(tokenizer, size)
    texts = [tokens[token].text if token in tokens else f"[PAD{token}]" for token in range(size)]
    # llama.cpp aborts on the first of these faults, and does not load a file with the second.
    if len(set(texts)) < size:
        raise Unfit("its tokenizer gives one text two ids")
    if not tokenizer["model"]["merges"]:
        raise Unfit("its tokenizer has no merges")
    writer.add_token_list(texts)
    writer.add_token_types(
        [_KINDS[tokens[token].kind] if token in tokens else gguf.TokenType.UNUSED for token in range(size)]
    )
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )

    ends = checkpoint.special_ids(folder, tokens, "eos")
    add_end = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if not 1 <= len(ends) <= len(add_end):
        raise Unfit(f"it names {len(ends)} end tokens, and a GGUF holds 1 to {len(add_end)}")
    for add, token in zip(add_end, ends, strict=False):
        add(token)
    # Without a start token in the file, llama.cpp would take token 11 for it.
    writer.add_bos_token_id((checkpoint.special_ids(folder, tokens, "bos") or ends)[0])
    processors = checkpoint.steps(tokenizer.get("post_processor"), "processors")
    forms = [step["single"] for step in processors if "single" in step]
    writer.add_add_bos_token(any("SpecialToken" in form[0] for form in forms))
    writer.add_add_eos_token(any("SpecialToken" in form[-1] for form in forms))

    template_file = folder / "chat_template.jinja"
    settings = read_json(folder / "tokenizer_config.json", required=False)
    template = template_file.read_text("utf-8-sig") if template_file.exists() else settings.get("chat_template")
    if template:
        writer.add_chat_template(template)


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    model = tokenizer["model"]
    if model.get("byte_fallback") or model.get("type", "BPE") != "BPE":
        kind = "SentencePiece" if model.get("byte_fallback") else model["type"]
        raise Unfit(f"its tokenizer is {kind!r}, not byte-level 'BPE'")
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(affix):
            raise Unfit(f"its tokenizer uses {affix}")
    if normalizers := checkpoint.steps(tokenizer.get("normalizer"), "normalizers"):
        raise Unfit(f"its tokenizer normalises text ({normalizers[0]['type']})")
    steps = checkpoint.steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    steps = [{"use_regex": True} | step for step in steps]
    for name, (known, ignore_merges) in _PRE_TOKENIZERS.items():
        same = len(known) == len(steps) and all(step | want == step for want, step in zip(known, steps, strict=True))
        if same and ignore_merges == model.get("ignore_merges", False):
            return name
    found = " + ".join(step["type"] for step in steps) or "none"
    raise Unfit(f"its pre-tokenizer ({found}) is not that of {', '.join(_PRE_TOKENIZERS)}")


def _read_rows(weight: Weight, head_size: int) -> Iterator[NDArray[np.float32]]:
    if not weight.name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight.chunks()
    # Within a head, Hugging Face rotates rows (i, i + half) together, and llama.cpp rows (2i, 2i + 1).
    return (head.reshape(2, head_size // 2, -1).swapaxes(0, 1).reshape(head.shape) for head in weight.chunks(head_size))
