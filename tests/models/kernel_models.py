"""Tiny random models for the kernel's tests, and ways to run tokens through them."""

import ctypes
import random
from contextlib import closing

import gguf
import numpy as np
import pytest

from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.llama import Llama, lib

needs_kernel = pytest.mark.skipif(not kernel.runnable(), reason="the kernel does not run on this CPU")
# The quick tests run the build that this CPU would choose. Its other builds are long tests.
each_instruction_set = pytest.mark.parametrize(
    "name",
    [
        name if name == kernel.runnable()[0] else pytest.param(name, marks=[pytest.mark.long, pytest.mark.timeout(600)])
        for name in kernel.runnable()
    ],
)


def quantised(values, kind):
    """Quantises with llama.cpp, because the gguf package cannot write K-quants."""
    *outer, width = values.shape
    data = np.empty((*outer, gguf.quant_shape_to_byte_shape((width,), kind)[0]), np.uint8)
    source, destination = (ctypes.c_void_p(array.ctypes.data) for array in (values, data))
    lib._lib.ggml_quantize_chunk(
        kind.value, source, destination, *map(ctypes.c_int64, (0, np.prod(outer), width)), None
    )
    return data


def random_model(
    folder,
    *,
    weights="Q8_0",
    embedding=None,
    vocabulary=256,
    head_size=64,
    kv_heads=2,
    gqa_ratio=2,
    value_scale=1.0,
    window=0,
    experts=0,
    expert_weights="Q4_K",
    router_weights="F32",
    gpt_oss=False,
):
    """Writes a model of two layers, with grouped-query attention and a tied embedding.

    It is a Llama. With a `window` it is a Gemma 2, whose first layer has a sliding window and whose scores are capped.
    `gpt_oss` needs a window and experts. That model has attention sinks, biases and an output head of its own.
    """
    path = folder / "random.gguf"
    rng = np.random.default_rng(0)
    width = 256
    heads = kv_heads * gqa_ratio
    architecture = "gemma2" if window else "llama"
    writer = gguf.GGUFWriter(path, "gpt-oss" if gpt_oss else architecture)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(2)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    norms = ["attn_norm", "ffn_norm"]
    if window:
        writer.add_sliding_window(window)
    if gpt_oss:
        writer.add_expert_feed_forward_length(2 * width)
        norms = ["attn_norm", "post_attention_norm"]
    elif window:
        writer.add_attn_logit_softcapping(1.5)
        norms += ["post_attention_norm", "post_ffw_norm"]
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)

    def matrix(name, *shape, scale=1.0, kind=weights):
        values = rng.standard_normal(shape, np.float32) * np.float32(scale / shape[-1] ** 0.5)
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", quantised(values, kind), raw_dtype=kind)
        if gpt_oss and name.startswith("blk"):
            writer.add_tensor(f"{name}.bias", rng.standard_normal(shape[:-1], np.float32) / 4)

    matrix("token_embd", vocabulary, width, kind=embedding or weights)
    if gpt_oss:
        matrix("output", vocabulary, width)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in ("blk.0", "blk.1"):
        for name in norms:
            writer.add_tensor(f"{layer}.{name}.weight", np.ones(width, np.float32))
        if gpt_oss:
            writer.add_tensor(f"{layer}.attn_sinks.weight", np.linspace(0, 6, heads, dtype=np.float32))
        matrix(f"{layer}.attn_q", heads * head_size, width)
        matrix(f"{layer}.attn_k", kv_heads * head_size, width)
        matrix(f"{layer}.attn_v", kv_heads * head_size, width, scale=value_scale)
        matrix(f"{layer}.attn_output", width, heads * head_size, scale=1 / value_scale)
        for name, shape in {"gate": (2 * width, width), "up": (2 * width, width), "down": (width, 2 * width)}.items():
            if experts:
                matrix(f"{layer}.ffn_{name}_exps", experts, *shape, kind=expert_weights)
            else:
                matrix(f"{layer}.ffn_{name}", *shape)
        if experts:
            matrix(f"{layer}.ffn_gate_inp", experts, width, kind=router_weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_tokens(count):
    return np.random.default_rng(1).integers(250, size=count).tolist()


def opened(path, name="auto", cache_tokens=256, threads=1, **settings):
    return closing(
        Llama(path, cache_tokens=cache_tokens, sequences=8, batch_rows=128, threads=threads, kernel=name, **settings)
    )


def forward(model, tokens, chunks=(128,), start=0, sequence=0, outputs=True):
    """Returns the logits of `tokens`, run in steps whose sizes cycle through `chunks`."""
    logits = []
    done = 0
    while done < len(tokens):
        part = tokens[done : done + chunks[len(logits) % len(chunks)]]
        positions = range(start + done, start + done + len(part))
        logits.append(model.decode(part, positions, [[sequence]] * len(part), [outputs] * len(part)).copy())
        done += len(part)
    return np.concatenate(logits)


def forward_in_trees(model, tokens, start):
    """Returns the logits of tokens[start:]. Each step is a tree with two wrong branches, beside another sequence.

    Rolling those back leaves holes, so the KV cache ends up out of position order.
    """
    rng = random.Random(0)
    logits = []
    other_length = 0
    while start < len(tokens):
        depth = min(rng.randint(1, 5), len(tokens) - start)
        branches = [[(tokens[start + i], start + i, [0], True) for i in range(1, depth)]]
        for sequence in (1, 2):
            model.copy(0, sequence, start)
            branches.append([(rng.randrange(250), start + i, [sequence], False) for i in range(1, rng.randint(1, 4))])
        branches.append([(rng.randrange(250), other_length + i, [3], False) for i in range(rng.randint(0, 3))])
        other_length += len(branches[-1])
        rows = [(tokens[start], start, [0, 1, 2], True)]
        while any(branches):
            rows.append(rng.choice([branch for branch in branches if branch]).pop(0))
        logits.append(model.decode(*zip(*rows, strict=True)).copy())
        model.remove(1, 0)
        model.remove(2, 0)
        other_length = rng.randint(other_length // 2, other_length)
        model.remove(3, other_length)
        start += depth
    return np.concatenate(logits)


def prefill_scrambled(model, tokens):
    """Prefills `tokens` into sequence 0, so that their first part lies later in the KV cache than their second."""
    third = len(tokens) // 3
    forward(model, random_tokens(third), sequence=4, outputs=False)
    forward(model, tokens[:third], chunks=(37, 100), outputs=False)
    model.remove(4, 5)
    forward(model, tokens[third:], chunks=(37, 100), start=third, outputs=False)


def assert_same_bits(logits, expected):
    assert np.isfinite(expected).all()
    assert np.array_equal(logits.view(np.uint32), expected.view(np.uint32))
