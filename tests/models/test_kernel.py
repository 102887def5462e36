"""Whole models on the kernel: the logits are near stock's, and are the same bits however the rows are batched."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from scipy.special import log_softmax

from edgespec.hub.pull import pull
from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.llama import lib, quiet
from tests.models.kernel_models import (
    assert_same_bits,
    each_instruction_set,
    forward,
    forward_in_trees,
    needs_kernel,
    opened,
    prefill_scrambled,
    random_model,
    random_tokens,
)

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()).encode()

pytestmark = needs_kernel


def tokenize(model, text):
    tokens = (lib.llama_token * len(text))()
    return tokens[: lib.llama_tokenize(model.vocab, text, len(text), tokens, len(tokens), False, False)]


def divergence(expected, logits):
    """Kullback-Leibler divergence of each row, in nats."""
    p = log_softmax(expected, axis=1)
    q = log_softmax(logits, axis=1)
    return (np.exp(p) * (p - q)).sum(axis=1)


@pytest.fixture(scope="module", params=["Q4_0", "Q8_0"])
def stock(request):
    """A model's path, some text and stock's logits for it. The stock model stays open beside the kernel's."""
    path = pull(REPO, request.param)
    with opened(path, "stock") as model:
        assert (model.kernel, model.exact) == ("stock", False)
        tokens = tokenize(model, PROSE)[:64]
        yield path, tokens, forward(model, tokens)


@each_instruction_set
def test_logits_match_stock(stock, name):
    path, tokens, expected = stock
    with opened(path, name) as model:
        assert (model.kernel, model.exact) == (name, True)
        logits = forward(model, tokens)
    # Both round activations to 8 bits. Between batch shapes, stock differs from itself by up to 0.01 and 0.05.
    assert divergence(expected, logits).mean() < 0.02
    assert divergence(expected, logits).max() < 0.2


@each_instruction_set
def test_logits_are_the_same_bits_in_steps_of_any_size_on_any_threads(stock, name):
    path, tokens, _ = stock
    with opened(path, name) as model:
        expected = forward(model, tokens[:40])
    with opened(path, name, cache_tokens=512, threads=3) as model:
        assert_same_bits(forward(model, tokens[:40], chunks=(1, 2, 3, 4, 5, 6, 19)), expected)


def test_sixteen_threads_that_keep_losing_their_cores_give_the_bits_of_one():
    path = pull(REPO, "Q4_0")
    tokens = list(PROSE[:80])
    with opened(path) as model:
        expected = forward(model, tokens)
    with opened(path, threads=16) as model:
        assert_same_bits(forward(model, tokens, chunks=(1, 2, 5, 8, 24, 40)), expected)


@pytest.mark.long
def test_a_real_q4_k_m_file_is_covered_and_continues_a_list(tmp_path):
    path = tmp_path / "model.gguf"
    params = lib.llama_model_quantize_default_params()
    params.ftype = lib.LLAMA_FTYPE_MOSTLY_Q4_K_M
    params.allow_requantize = True
    params.nthread = 1
    quiet()
    assert not lib.llama_model_quantize(bytes(pull(REPO, "Q8_0")), bytes(path), ctypes.byref(params))
    with opened(path) as model:
        assert model.exact
        tokens = tokenize(model, b"Monday, Tuesday, Wednesday, Thursday, Friday, Saturday")
        assert forward(model, tokens)[4:-1].argmax(axis=1).tolist() == tokens[5:]


def test_trees_in_a_scrambled_kv_cache_give_the_bits_of_plain_decoding_past_600_tokens():
    path = pull(REPO, "Q8_0")
    with opened(path, cache_tokens=768) as model:
        tokens = tokenize(model, PROSE)[:650]
        forward(model, tokens[:610], outputs=False)
        expected = forward(model, tokens[610:], chunks=(1,), start=610)
    with opened(path, cache_tokens=1024, threads=3) as model:
        prefill_scrambled(model, tokens[:610])
        assert_same_bits(forward_in_trees(model, tokens, 610), expected)


def assert_near(logits, reference, experts):
    # A rounding can send a row to another expert, so with experts a few rows may be far off.
    errors = np.linalg.norm(logits - reference, axis=1) / np.linalg.norm(reference, axis=1)
    assert (np.quantile(errors, 0.8) if experts else errors.mean()) < 0.04


def assert_near_stock_and_exact(path, name, length, experts=False, cache_type="f16"):
    tokens = random_tokens(length)
    start = length - 80
    with opened(path, "stock", cache_tokens=768, cache_type=cache_type) as model:
        reference = forward(model, tokens)
    with opened(path, name, cache_tokens=768, cache_type=cache_type) as model:
        assert model.exact
        expected = forward(model, tokens)
    assert_near(expected, reference, experts)
    with opened(path, name, cache_tokens=2048, threads=3, cache_type=cache_type) as model:
        prefill_scrambled(model, tokens[:start])
        assert_same_bits(forward_in_trees(model, tokens, start), expected[start:])


@each_instruction_set
@pytest.mark.parametrize(
    "shape",
    [
        {"weights": "Q4_0", "embedding": "Q6_K", "vocabulary": 251},
        {"weights": "Q5_0", "embedding": "Q4_K", "vocabulary": 257},
        {"weights": "Q4_K", "embedding": "Q5_K", "vocabulary": 271},
        {"weights": "Q5_K", "embedding": "Q5_0"},
        {"weights": "Q6_K", "embedding": "Q8_0", "vocabulary": 250},
        {"weights": "Q4_1", "embedding": "Q5_1", "vocabulary": 253},
        {"weights": "Q3_K", "embedding": "IQ4_XS", "vocabulary": 259},
        {"weights": "IQ4_NL", "embedding": "MXFP4", "vocabulary": 263},
        pytest.param({"weights": "Q5_1", "embedding": "Q4_1"}, marks=pytest.mark.long),
        pytest.param({"weights": "IQ4_XS", "embedding": "Q3_K"}, marks=pytest.mark.long),
        pytest.param({"weights": "MXFP4", "embedding": "IQ4_NL"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_each_format_matches_stock_and_is_exact_at_any_column_count(tmp_path, name, shape):
    assert_near_stock_and_exact(random_model(tmp_path, **shape), name, 120)


@each_instruction_set
@pytest.mark.parametrize(
    "shape",
    [
        {"head_size": 64, "gqa_ratio": 7},
        {"head_size": 64, "gqa_ratio": 1, "kv_heads": 10, "window": 100},
        pytest.param({"head_size": 80, "gqa_ratio": 2}, marks=pytest.mark.long),
        pytest.param({"head_size": 96, "gqa_ratio": 1, "kv_heads": 3, "window": 100}, marks=pytest.mark.long),
        {"head_size": 128, "gqa_ratio": 8, "kv_heads": 1},
        {"head_size": 128, "gqa_ratio": 4, "window": 33},
        {"head_size": 256, "gqa_ratio": 2},
        {"head_size": 256, "gqa_ratio": 4, "kv_heads": 1, "window": 512},
        {"value_scale": 300.0},
        {"value_scale": 0.01},
    ],
    ids=str,
)
def test_long_contexts_match_stock_and_are_exact_for_each_kind_of_attention(tmp_path, name, shape):
    assert_near_stock_and_exact(random_model(tmp_path, **shape), name, 700)


@each_instruction_set
@pytest.mark.parametrize(
    "weights",
    ["Q4_K", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("Q4_1", "Q5_1", "Q3_K", "IQ4_NL", "IQ4_XS"))],
)
def test_a_mixture_of_experts_matches_stock_and_is_exact(tmp_path, name, weights):
    assert_near_stock_and_exact(random_model(tmp_path, experts=7, expert_weights=weights), name, 120, experts=True)


@each_instruction_set
@pytest.mark.parametrize("cache_type", ["f16", pytest.param("q8_0", marks=pytest.mark.long)])
def test_a_gpt_oss_matches_stock_and_is_exact(tmp_path, name, cache_type):
    path = random_model(tmp_path, gpt_oss=True, window=32, experts=7, expert_weights="MXFP4")
    assert_near_stock_and_exact(path, name, 200, experts=True, cache_type=cache_type)


@each_instruction_set
@pytest.mark.parametrize(
    "shape",
    [{"value_scale": 300.0}, pytest.param({"head_size": 96}, marks=pytest.mark.long), {"head_size": 128, "window": 50}],
    ids=str,
)
def test_an_8_bit_cache_matches_stock_and_is_exact(tmp_path, name, shape):
    assert_near_stock_and_exact(random_model(tmp_path, **shape), name, 200, cache_type="q8_0")


def test_a_vocabulary_as_large_as_gemmas_matches_stock(tmp_path):
    path = random_model(tmp_path, embedding="Q8_0", vocabulary=262208)
    tokens = [0, 128255, 151935, 262143, 262207]
    with opened(path, "stock") as plain, opened(path, threads=3) as model:
        assert model.exact
        expected = forward(plain, tokens)
        assert np.abs(forward(model, tokens) - expected).max() < 0.2 * expected.std()


@each_instruction_set
def test_replies_in_one_batch_get_the_bits_that_they_get_alone(tmp_path, name):
    replies = np.reshape(random_tokens(4 * 150), (4, 150)).tolist()
    with opened(random_model(tmp_path), name, cache_tokens=1024) as model:
        together = [
            model.decode(row, [i] * 4, [[0], [1], [2], [3]], [True] * 4).copy()
            for i, row in enumerate(zip(*replies, strict=True))
        ]
        for index, tokens in enumerate(replies):
            assert_same_bits(np.stack(together)[:, index], forward(model, tokens, sequence=4))
            model.remove(4, 0)


@pytest.mark.parametrize(
    ("shape", "on_stock", "attention"),
    [
        ({"embedding": "F16"}, "token_embd", False),
        # With AVX-512, stock repacks these, into a buffer that the kernel cannot read.
        ({"weights": "Q2_K", "embedding": "Q6_K"}, "blk", False),
        ({"experts": 4, "expert_weights": "Q2_K"}, "_exps", False),
        ({"experts": 4, "router_weights": "F16"}, "gate_inp", False),
        ({"head_size": 32}, "nothing", True),
    ],
    ids=str,
)
def test_unsupported_ops_fall_back_to_stock_and_the_model_is_not_called_exact(tmp_path, shape, on_stock, attention):
    path = random_model(tmp_path, **shape)
    tokens = random_tokens(40)
    before = kernel.load("auto").coverage()
    with opened(path, "stock") as plain, opened(path) as model:
        coverage = kernel.load("auto").coverage() - before
        assert (model.kernel, model.exact) == (kernel.runnable()[0], False)
        assert_near(forward(model, tokens), forward(plain, tokens), experts="experts" in shape)
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    assert coverage.stock_bytes == sum(tensor.n_bytes for tensor in matrices if on_stock in tensor.name)
    assert coverage.kernel_bytes == sum(tensor.n_bytes for tensor in matrices if on_stock not in tensor.name)
    assert bool(coverage.stock_attentions) == attention


def test_weights_are_resident_once():
    path = pull(REPO, "Q8_0")
    script = f"""
from pathlib import Path
from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.llama import Llama
def resident(): return int(Path("/proc/self/statm").read_text().split()[1])
kernel.load("auto")
before = resident()
model = Llama(Path({str(path)!r}), cache_tokens=256, sequences=1, batch_rows=8, threads=1)
model.decode([1], [0], [[0]], [True])
print(resident() - before)
"""
    pages = int(subprocess.check_output([sys.executable, "-c", script]))
    # The vocabulary, the cache and the graphs add about a fifth. So would a second copy of the embedding.
    assert pages * os.sysconf("SC_PAGESIZE") < 1.3 * path.stat().st_size
