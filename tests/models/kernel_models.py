"""Tiny random models for the kernel's tests, and ways to read tokens with them."""

import ctypes
import random
from contextlib import closing

import gguf
import numpy as np
import pytest

from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.llama import Llama, lib

needs_kernel = pytest.mark.skipif(not kernel.runnable(), reason="the kernel does not run on this CPU")
each_instruction_set = pytest.mark.parametrize("name", kernel.runnable())


def quantised(values, kind):
    """By llama.cpp, since the gguf package cannot write K-quants."""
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
    cache_heads=2,
    sharing=2,
    value_scale=1.0,
    window=0,
    experts=0,
    expert_weights="Q4_K",
    router_weights="F32",
):
    """Two layers with grouped-query attention and a tied embedding.

    They are Llama's, or with a `window`, Gemma 2's: the first slides, and both cap their scores.
    """
    path, rng, width = folder / "random.gguf", np.random.default_rng(0), 256
    writer = gguf.GGUFWriter(path, "gemma2" if window else "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(2)
    writer.add_head_count(cache_heads * sharing)
    writer.add_head_count_kv(cache_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    norms = ["attn_norm", "ffn_norm"]
    if window:
        writer.add_sliding_window(window)
        writer.add_attn_logit_softcapping(1.5)
        norms += ["post_attention_norm", "post_ffw_norm"]
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)

    def matrix(name, *shape, scale=1.0, kind=weights):
        values = rng.standard_normal(shape, np.float32) * np.float32(scale / shape[-1] ** 0.5)
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", quantised(values, kind), raw_dtype=kind)

    matrix("token_embd", vocabulary, width, kind=embedding or weights)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in ("blk.0", "blk.1"):
        for name in norms:
            writer.add_tensor(f"{layer}.{name}.weight", np.ones(width, np.float32))
        matrix(f"{layer}.attn_q", cache_heads * sharing * head_size, width)
        matrix(f"{layer}.attn_k", cache_heads * head_size, width)
        matrix(f"{layer}.attn_v", cache_heads * head_size, width, scale=value_scale)
        matrix(f"{layer}.attn_output", width, cache_heads * sharing * head_size, scale=1 / value_scale)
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


def read(model, tokens, chunks=(128,), start=0, sequence=0, outputs=True):
    """The logits of `tokens`, read in steps of each size in `chunks` in turn."""
    logits, done = [], 0
    while done < len(tokens):
        part = tokens[done : done + chunks[len(logits) % len(chunks)]]
        positions = range(start + done, start + done + len(part))
        logits.append(model.decode(part, positions, [[sequence]] * len(part), [outputs] * len(part)).copy())
        done += len(part)
    return np.concatenate(logits)


def read_in_trees(model, tokens, start):
    """The logits of tokens[start:], each step a tree with two wrong branches, beside rows of another sequence.

    Dropping the wrong branches and the other sequence leaves holes, so the cells end up out of position order.
    """
    rng, logits, stranger = random.Random(0), [], 0
    while start < len(tokens):
        depth = min(rng.randint(1, 5), len(tokens) - start)
        branches = [[(tokens[start + i], start + i, [0], True) for i in range(1, depth)]]
        for sequence in (1, 2):
            model.copy(0, sequence, start)
            branches.append([(rng.randrange(250), start + i, [sequence], False) for i in range(1, rng.randint(1, 4))])
        branches.append([(rng.randrange(250), stranger + i, [3], False) for i in range(rng.randint(0, 3))])
        stranger += len(branches[-1])
        rows = [(tokens[start], start, [0, 1, 2], True)]
        while any(branches):
            rows.append(rng.choice([branch for branch in branches if branch]).pop(0))
        logits.append(model.decode(*zip(*rows, strict=True)).copy())
        model.remove(1, 0)
        model.remove(2, 0)
        stranger = rng.randint(stranger // 2, stranger)
        model.remove(3, stranger)
        start += depth
    return np.concatenate(logits)


def scramble_and_read(model, tokens):
    """Reads `tokens` into sequence 0 with their first part in later cells than their second."""
    third = len(tokens) // 3
    read(model, random_tokens(third), sequence=4, outputs=False)
    read(model, tokens[:third], chunks=(37, 100), outputs=False)
    model.remove(4, 5)
    read(model, tokens[third:], chunks=(37, 100), start=third, outputs=False)


def assert_same_bits(logits, expected):
    assert np.isfinite(expected).all()
    assert np.array_equal(logits.view(np.uint32), expected.view(np.uint32))
