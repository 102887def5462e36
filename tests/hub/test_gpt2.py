"""A converted GPT-2 computes what its checkpoint does, or else the checkpoint is refused."""

from contextlib import closing

import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import HORIZON
from edgespec.draft_models.loading import load_backend
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.hub.gguf_files import converted
from tests.hub.mock_hub import tiny_model
from tests.models.reference import relative_error

WIDTH, HEADS, LAYERS, POSITIONS, VOCABULARY_SIZE = 64, 2, 2, 80, 272


def tiny_gpt2(prefix="", **changes):
    config = {"architectures": ["GPT2LMHeadModel"], "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS}
    config |= {"n_positions": POSITIONS, "vocab_size": VOCABULARY_SIZE, "layer_norm_epsilon": 0.05, "eos_token_id": 260}
    shapes = {"wte.weight": (VOCABULARY_SIZE, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    modules = {"ln_f": (WIDTH,)}
    for layer in range(LAYERS):
        shapes[f"h.{layer}.attn.bias"] = (1, 1, POSITIONS, POSITIONS)
        modules |= {
            f"h.{layer}.ln_1": (WIDTH,),
            f"h.{layer}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{layer}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{layer}.ln_2": (WIDTH,),
            f"h.{layer}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{layer}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        mean = 1 if "ln_" in name and name.endswith("weight") else 0
        # Multiples of 1/128 below 2 are exact in bfloat16.
        weights[prefix + name] = (np.round(rng.normal(mean, 0.15, shape) * 128) / 128).astype(np.float32)
    return tiny_model() | {"config.json": config | changes, "model.safetensors": weights}


def reference_logits(weights, tokens):
    """GPT-2's forward pass in float64, in Hugging Face's conventions."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.05)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    n = len(tokens)
    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][:n]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        q, k, v = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(n, 3, HEADS, -1).swapaxes(0, 1)
        scores = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])) * np.tri(n)
        mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(n, -1), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + linear(h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def load(path):
    return closing(Llama(path, cache_tokens=256, sequences=1, batch_rows=64, threads=1))


def decode(llama, tokens):
    llama.remove(0, 0)
    return llama.decode(tokens, range(len(tokens)), [[0]] * len(tokens), [True] * len(tokens))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_logits_equal_an_independent_forward_pass(tmp_path, prefix):
    tokens = np.random.default_rng(1).integers(0, 256, 32).tolist()
    expected = reference_logits(tiny_gpt2()["model.safetensors"], tokens)
    with load(converted(tiny_gpt2(prefix), tmp_path)) as llama:
        assert relative_error(decode(llama, tokens), expected) < 0.02


def test_as_a_draft_model_it_has_positions_for_the_deepest_path(tmp_path):
    with closing(load_backend(str(converted(tiny_gpt2(), tmp_path)), 1000, 1)) as backend:
        prefix = (1,) * backend.drafter.context
        assert backend.drafter.run(DraftBatch(prefix, ((2,) * HORIZON,), 4, VOCABULARY_SIZE, prefill_rows=1000))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"activation_function": "relu"}, "activation_function is relu"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_head": 3}, "among 3 heads"),
        ({"n_layer": 1}, "tensor h.1"),
        ({"n_inner": 64}, r"config.json implies \(64"),
    ],
    ids=str,
)
def test_an_unsupported_or_malformed_config_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(UsageError, match=f"cannot convert owner/tiny: .*{words}"):
        converted(tiny_gpt2(**changes), tmp_path)


@pytest.mark.long
def test_the_real_model_continues_a_text_as_it_does_in_transformers():
    """The text is the example of greedy search in Hugging Face's article "How to generate text"."""
    with load(pull("openai-community/gpt2", "F16")) as llama:
        encode = read_tokenizer(llama).encode
        prompt = encode("I enjoy walking with my cute dog")
        reply = encode(", but I'm not sure if I'll ever be able to walk with my dog.")
        assert decode(llama, prompt + reply)[len(prompt) - 1 : -1].argmax(1).tolist() == reply
