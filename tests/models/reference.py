"""The forward pass of Llama, Qwen2 and Qwen3 in float64, in Hugging Face's conventions."""

import numpy as np


def reference_logits(model, tokens):
    """Returns the logits at every position. `model` maps file names to their contents, as `tiny_model` returns it."""
    config = model["config.json"]
    weights = model["model.safetensors"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T.astype(np.float64) + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        if f"{name}.weight" not in weights:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def rotate(x):
        a, b = np.split(x, 2, -1)
        angle = np.arange(len(x))[:, None, None] * [_frequency(config, i / a.shape[-1]) for i in range(a.shape[-1])]
        return np.concatenate([a * np.cos(angle) - b * np.sin(angle), b * np.cos(angle) + a * np.sin(angle)], -1)

    n = len(tokens)
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    x = weights["model.embed_tokens.weight"][list(tokens)].astype(np.float64)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q = linear(h, f"{layer}.self_attn.q_proj").reshape(n, heads, -1)
        k, v = (
            linear(h, f"{layer}.self_attn.{name}_proj").reshape(n, kv_heads, -1).repeat(heads // kv_heads, 1)
            for name in "kv"
        )
        q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        scores = np.exp(np.einsum("ihd,jhd->hij", rotate(q), rotate(k)) / np.sqrt(q.shape[-1])) * np.tri(n)
        mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(n, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")


def _frequency(config, fraction):
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    frequency = rope["rope_theta"] ** -fraction
    if rope.get("rope_type") != "llama3":
        return frequency
    wavelength = 2 * np.pi / frequency
    trained = rope["original_max_position_embeddings"]
    if wavelength < trained / rope["high_freq_factor"]:
        return frequency
    if wavelength > trained / rope["low_freq_factor"]:
        return frequency / rope["factor"]
    smooth = (trained / wavelength - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return (1 - smooth) * frequency / rope["factor"] + smooth * frequency


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
