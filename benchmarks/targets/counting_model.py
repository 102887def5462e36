"""A hybrid of Qwen3.5-2B's size, at Q4_0, whose multi-token-prediction head is right a set share of the time.

Its layers add nothing to the residual stream, although they take their full time. The hidden state after token i of
CYCLE is the unit vector i, and the next token is i + 1. The head moves the state before its token on by one, but for
some states by two.
"""

from pathlib import Path

import gguf
import numpy as np

WIDTH = 2048
CYCLE = range(1000, 1000 + WIDTH)
HEAD_ACCURACY = 0.7
_LAYERS = 24
_VOCABULARY = 248320
_FEED_FORWARD = 6144
_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_SETTINGS = {
    "context_length": 8192,
    "embedding_length": WIDTH,
    "feed_forward_length": _FEED_FORWARD,
    "block_count": _LAYERS + 1,
    "nextn_predict_layers": 1,
    "full_attention_interval": 4,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": WIDTH,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 16,
    "ssm.group_count": 16,
}
_EVERY_LAYER = {
    "attn_norm.weight": (WIDTH,),
    "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (_FEED_FORWARD, WIDTH),
    "ffn_up.weight": (_FEED_FORWARD, WIDTH),
    "ffn_down.weight": (WIDTH, _FEED_FORWARD),
}
_ATTENTION = {
    "attn_q.weight": (2 * WIDTH, WIDTH),
    "attn_k.weight": (512, WIDTH),
    "attn_v.weight": (512, WIDTH),
    "attn_output.weight": (WIDTH, WIDTH),
    "attn_q_norm.weight": (256,),
    "attn_k_norm.weight": (256,),
}
_DELTA_NET = {
    "attn_qkv.weight": (3 * WIDTH, WIDTH),
    "attn_gate.weight": (WIDTH, WIDTH),
    "ssm_out.weight": (WIDTH, WIDTH),
    "ssm_alpha.weight": (16, WIDTH),
    "ssm_beta.weight": (16, WIDTH),
    "ssm_dt.bias": (16,),
    "ssm_a": (16,),
    "ssm_conv1d.weight": (3 * WIDTH, 4),
    "ssm_norm.weight": (128,),
}


def write(path: Path) -> None:
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, value in _SETTINGS.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_float32("qwen35.attention.layer_norm_rms_epsilon", 1e-6)
    writer.add_array("qwen35.rope.dimension_sections", [11, 11, 10, 0])
    _add_tokenizer(writer)

    unit_vectors = np.eye(WIDTH, dtype=np.float32)
    writer.add_tensor("token_embd.weight", _table(unit_vectors), raw_dtype=_Q4_0)
    writer.add_tensor("output.weight", _table(np.roll(unit_vectors, 1, axis=0)), raw_dtype=_Q4_0)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(_LAYERS + 1):
        has_attention = layer % 4 == 3 or layer == _LAYERS
        for name, shape in (_EVERY_LAYER | (_ATTENTION if has_attention else _DELTA_NET)).items():
            _add_layer_tensor(writer, f"blk.{layer}.{name}", shape, rng)

    steps = np.where(rng.random(WIDTH) < HEAD_ACCURACY, 1, 2)
    move_on = unit_vectors[(np.arange(WIDTH) + steps) % WIDTH].T
    projection = gguf.quantize(np.hstack([0 * move_on, move_on]), _Q4_0)
    writer.add_tensor(f"blk.{_LAYERS}.nextn.eh_proj.weight", projection, raw_dtype=_Q4_0)
    for norm in ("enorm", "hnorm"):
        writer.add_tensor(f"blk.{_LAYERS}.nextn.{norm}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """Prompts are token ids, so the tokens need only be distinct."""
    writer.add_tokenizer_model("llama")
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [f"t{index}" for index in range(256, _VOCABULARY)]
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * (_VOCABULARY - 256))


def _table(cycle_rows: np.ndarray) -> np.ndarray:
    """Returns a matrix with a row for each token. Those outside CYCLE are zero."""
    blocks = gguf.quantize(cycle_rows, _Q4_0)
    table = np.zeros((_VOCABULARY, blocks.shape[1]), np.uint8)
    table[CYCLE] = blocks
    return table


def _add_layer_tensor(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> None:
    if shape[-1] % 32 or len(shape) == 1:
        writer.add_tensor(name, np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32))
        return
    blocks = rng.integers(0, 256, (shape[0], shape[1] // 32, 18), np.uint8)
    is_layer_output = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
    blocks[..., :2] = np.array([0 if is_layer_output else 0.005], np.float16).view(np.uint8)
    writer.add_tensor(name, blocks.reshape(shape[0], -1), raw_dtype=_Q4_0)
