"""The kernel's arithmetic against numpy, op by op. Arm's is cross-compiled, and runs under qemu."""

import shutil
import subprocess
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
from scipy.special import softmax

from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.kernel.cpu import INSTRUCTION_SETS
from tests.models.kernel_models import assert_same_bits

Type = gguf.GGMLQuantizationType
ARM = "neon-dotprod"
# The offsets of each block's F16 fields, which must be finite. Its other bytes may be anything.
HALVES_AT = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
}


# Compiling takes most of the time, so one build is a quick test: AVX2 on x86-64, and NEON on Arm.
QUICK = ARM if ARM in kernel.runnable() else "avx2"
LONG = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(
    scope="module", params=[name if name == QUICK else pytest.param(name, marks=LONG) for name in INSTRUCTION_SETS]
)
def run(request, tmp_path_factory):
    """Compiles kernel_ops.c. Returns a function that runs it on an op's tensors and arguments, and gives its output."""
    compiler = "cc"
    emulator = []
    if request.param not in kernel.runnable():
        if request.param != ARM:
            pytest.skip(f"this CPU has no {request.param}")
        compiler = "aarch64-linux-gnu-gcc"
        emulator = ["qemu-aarch64", "-cpu", "cortex-a76"]
        if not (shutil.which(compiler) and shutil.which(emulator[0])):
            pytest.skip("Arm needs the packages gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
        emulator += ["-L", "/usr/aarch64-linux-gnu"]
    program = tmp_path_factory.mktemp("ops") / "ops"
    source = Path(kernel.__file__).parent
    # Dropping the functions that it does not call frees the program from ggml's libraries.
    command = [
        compiler,
        *kernel._FLAGS,
        *INSTRUCTION_SETS[request.param].flags,
        "-ffunction-sections",
        "-fdata-sections",
    ]
    command += [f"-I{source}", f"-I{Path(llama_cpp.__file__).parents[1] / 'include'}", "-Wl,--gc-sections"]
    subprocess.run([*command, *source.glob("*.c"), Path(__file__).with_name("kernel_ops.c"), "-o", program], check=True)
    return lambda tensors, *arguments: subprocess.check_output(
        [*emulator, program, *map(str, arguments)], input=b"".join(tensors)
    )


def tensor(array, kind=Type.F32):
    """Serialises an array for kernel_ops.c. The last axis of a quantised array is in bytes."""
    array = np.ascontiguousarray(array)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    row_bytes = array.shape[-1] * array.itemsize
    shape = [row_bytes // block_bytes * block, *array.shape[-2::-1], 1, 1, 1][:4]
    strides = [block_bytes, *np.cumprod([row_bytes, *shape[1:3]])]
    return np.array([kind, *shape, *strides, array.nbytes], np.int64).tobytes() + array.tobytes()


def matmul(run, weights, kind, x, threads=1):
    output = np.zeros((len(x), len(weights)), np.float32)
    result = run([tensor(output), tensor(weights, kind), tensor(x)], threads)
    assert result[output.nbytes :] == weights.tobytes()
    return np.frombuffer(result[: output.nbytes], np.float32).reshape(output.shape)


def extreme_weights(rng, kind, columns, width):
    """Returns random bytes of a type. The first columns repeat one byte, which gives the largest sums."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(columns, width // block, block_bytes), dtype=np.uint8)
    blocks[:5] = np.reshape([0x00, 0xFF, 0x80, 0x7F, 0x77], (5, 1, 1))
    if kind == Type.Q6_K:
        blocks[0, :, 192:208] = 0x80
    if kind == Type.MXFP4:
        # The first byte is the scale's exponent. These lie on both sides of 128, and beyond the range of an F16.
        blocks[..., 0] = rng.integers(60, 190, (columns, 1)) + rng.integers(3, size=blocks.shape[:2])
    for at in HALVES_AT[kind.name]:
        blocks[..., at : at + 2] = rng.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(columns, -1)


def extreme_activations(rng, rows, width):
    """Returns scaled whole numbers that reach 127 in every sub-block, so that rounding them to 8 bits loses nothing."""
    x = rng.integers(-127, 128, (rows, width))
    x[:, ::16] = 127
    x[0] = 127
    x[1] = -127
    x[2] = 0
    return (x * rng.uniform(0.1, 10, (rows, width // 32)).repeat(32, axis=1)).astype(np.float32)


@pytest.mark.parametrize("name", HALVES_AT)
def test_matmuls_match_numpy_at_the_extremes_and_are_the_same_bits_in_any_tile(run, name):
    rng = np.random.default_rng(0)
    kind = Type[name]
    weights = extreme_weights(rng, kind, columns=67, width=768)
    x = extreme_activations(rng, rows=21, width=768)

    together = matmul(run, weights, kind, x)
    plain = gguf.dequantize(weights, kind).astype(np.float64)
    assert (np.abs(together - x @ plain.T) <= 1e-5 * np.abs(x) @ np.abs(plain.T)).all()
    apart = [matmul(run, weights, kind, rows, threads=2) for rows in np.split(x, [1, 3, 6, 10, 15])]
    assert_same_bits(np.concatenate(apart), together)


def expert_matmul(run, weights, kind, x, ids, threads=1):
    """weights is [expert, column, byte], x is [token, input], and ids lists the experts of each token."""
    output = np.zeros((*ids.shape, weights.shape[1]), np.float32)
    result = run([tensor(output), tensor(weights, kind), tensor(x[:, None]), tensor(ids, Type.I32)], threads)
    assert result[output.nbytes :] == weights.tobytes()
    return np.frombuffer(result[: output.nbytes], np.float32).reshape(output.shape)


@pytest.mark.parametrize("name", HALVES_AT)
def test_experts_match_numpy_and_are_the_same_bits_in_any_batch(run, name):
    rng = np.random.default_rng(0)
    kind = Type[name]
    weights = extreme_weights(rng, kind, columns=3 * 64, width=512).reshape(3, 64, -1)
    x = extreme_activations(rng, rows=13, width=512)
    ids = np.array([rng.permutation(3)[:2] for _ in x], np.int32)

    together = expert_matmul(run, weights, kind, x, ids)
    chosen = gguf.dequantize(weights, kind).astype(np.float64)[ids]
    error = np.abs(together - np.einsum("teci,ti->tec", chosen, x))
    assert (error <= 1e-5 * np.einsum("teci,ti->tec", np.abs(chosen), np.abs(x))).all()
    for part in (slice(3, 4), slice(4, 9)):
        assert_same_bits(expert_matmul(run, weights, kind, x[part], ids[part], threads=2), together[part])


def test_mxfp4_weights_that_are_all_zero_give_zero(run):
    weights = gguf.quantize(np.zeros((3, 64), np.float32), Type.MXFP4)
    assert not matmul(run, weights, Type.MXFP4, np.ones((1, 64), np.float32)).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_makes_its_own_row_nan(run, bad):
    rng = np.random.default_rng(0)
    weights = gguf.quantize(rng.standard_normal((40, 64), np.float32), Type.Q8_0)
    x = rng.standard_normal((33, 64), np.float32)
    clean = matmul(run, weights, Type.Q8_0, x)
    # Each row but the last has it at another place in the first sub-block.
    np.fill_diagonal(x[:32], bad)
    output = matmul(run, weights, Type.Q8_0, x)
    assert np.isnan(output[:32]).all()
    assert_same_bits(output[32], clean[32])


def attention(run, q, k, v, kind, mask, softcap, threads=1, sinks=None):
    """q is [row, head, dimension]. k and v are [KV head, KV cache entry, dimension]. sinks is [head]."""
    tensors = [tensor(np.zeros_like(q)), tensor(q.swapaxes(0, 1)), tensor(k, kind), tensor(v, kind)]
    tensors.append(tensor(mask, Type.F16))
    if sinks is not None:
        tensors.append(tensor(sinks))
    return np.frombuffer(run(tensors, threads, 0.25, softcap), np.float32).reshape(q.shape)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(
    ("head_size", "gqa_ratio", "cache", "softcap"),
    [
        (64, 7, "F16", 0),
        (64, 2, "Q8_0", 5),
        (80, 3, "F16", 0),
        (96, 1, "F16", 5),
        (96, 2, "Q8_0", 0),
        (128, 4, "F16", 50),
        (128, 8, "Q8_0", 0),
        (256, 2, "F16", 0),
    ],
)
def test_attention_matches_numpy_and_is_the_same_bits_in_any_cache_order(
    run, head_size, gqa_ratio, cache, softcap, has_sinks
):
    rng = np.random.default_rng(0)
    kind = Type[cache]
    rows = 19
    kv_length = 112
    q = rng.standard_normal((rows, 2 * gqa_ratio, head_size), np.float32)
    k, v = (gguf.quantize(rng.standard_normal((2, kv_length, head_size), np.float32), kind) for _ in range(2))
    age = np.arange(kv_length - rows, kv_length)[:, None] - np.arange(kv_length)
    mask = np.where((age >= 0) & (age < 70), 0, -np.inf).astype(np.float16)
    # These range from below most scores to above all of them.
    sinks = np.linspace(-2, 12, 2 * gqa_ratio, dtype=np.float32) if has_sinks else None

    together = attention(run, q, k, v, kind, mask, softcap, sinks=sinks)
    keys, values = (gguf.dequantize(x, kind).astype(np.float64).repeat(gqa_ratio, axis=0) for x in (k, v))
    scores = 0.25 * np.einsum("rhd,hcd->rhc", q, keys)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + mask[:, None]
    if has_sinks:
        scores = np.dstack([scores, np.tile(sinks, (rows, 1))])
    weights = softmax(scores, axis=2)[..., :kv_length]
    assert np.abs(together - np.einsum("rhc,hcd->rhd", weights, values)).max() < 1e-4
    order = rng.permutation(kv_length)
    for part in (slice(0, 1), slice(5, 12)):
        reordered = k[:, order], v[:, order], kind, mask[part, order]
        assert_same_bits(attention(run, q[part], *reordered, softcap, threads=2, sinks=sinks), together[part])


def test_a_sink_far_from_the_scores_takes_all_or_nothing_and_one_that_is_nan_spoils_only_its_head(run):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 4, 64), np.float32)
    k, v = rng.standard_normal((2, 1, 48, 64)).astype(np.float16)
    mask = np.zeros((1, 48), np.float16)
    (plain,) = attention(run, q, k, v, Type.F16, mask, 0)
    (output,) = attention(run, q, k, v, Type.F16, mask, 0, sinks=np.float32([1e4, -1e4, -np.inf, np.nan]))
    assert not output[0].any()
    assert_same_bits(output[1:3], plain[1:3])
    assert np.isnan(output[3]).all()


@pytest.mark.parametrize("head_size", [80, 96])
def test_a_large_value_at_the_end_of_a_head_does_not_overflow_the_fixed_point_sum(run, head_size):
    v = np.ones((1, 16, head_size), np.float16)
    v[..., -1] = 1000
    q = np.zeros((1, 1, head_size), np.float32)
    output = attention(run, q, v, v, Type.F16, np.zeros((1, 16), np.float16), 0)
    assert np.allclose(output, v[0, 0], atol=0.01)


@pytest.mark.parametrize("cache", ["F16", "Q8_0"])
@pytest.mark.parametrize("spoiled", ["key", "value"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_cache_entry_that_is_not_finite_gives_nan_to_the_rows_that_attend_to_it_and_no_others(
    run, cache, spoiled, bad
):
    rng = np.random.default_rng(0)
    kind = Type[cache]
    q = rng.standard_normal((2, 2, 64), np.float32)
    k, v = (gguf.quantize(rng.standard_normal((1, 48, 64), np.float32), kind) for _ in range(2))
    # Two short sequences take turns in the cache, so the kernel reads it once for both.
    mask = np.where(np.arange(48) // 3 % 2 == [[0], [1]], 0, -np.inf).astype(np.float16)
    clean = attention(run, q, k, v, kind, mask, 30)
    # An entry starts with an F16 in both types: its first value, or the scale of its first block.
    {"key": k, "value": v}[spoiled][0, 19].view(np.float16)[0] = bad
    output = attention(run, q, k, v, kind, mask, 30)
    assert np.isnan(output[0]).all()
    assert_same_bits(output[1], clean[1])


def test_rounding_ties_in_fixed_point_attention_give_the_same_bits_in_any_cache_order(run):
    rng = np.random.default_rng(0)
    kv_length = 64
    # Equal scores and this largest value make each weight a power of two.
    v = (rng.integers(1024, size=(1, kv_length, 64)) * 2.0**-18).astype(np.float16)
    v[0, 0, 0] = 31 / 4
    q = np.zeros((1, 1, 64), np.float32)
    mask = np.zeros((1, kv_length), np.float16)
    first, second = (attention(run, q, v, v[:, rng.permutation(kv_length)], Type.F16, mask, 0) for _ in range(2))
    assert_same_bits(first, second)
    assert np.allclose(first, v.mean(axis=1, dtype=np.float64), atol=1e-5)
