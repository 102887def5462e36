"""The forward pass in WebAssembly, against llama.cpp with the same file."""

import random
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.draft_models.browser.pack import pack
from edgespec.models.llamacpp.llama import Llama
from tests.hub.gguf_files import finish
from tests.page.node import run_job

ROOT = Path(__file__).parents[2]
WIDTH, HEADS, KV_HEADS, FFN, VOCABULARY = 64, 4, 2, 96, 203
TYPES = gguf.GGMLQuantizationType


def write_model(path, architecture, head_size, types, extra=()):
    """Writes two random layers with no tokenizer. The matrices take their types from `types` in turn."""
    query, kv = HEADS * head_size, KV_HEADS * head_size
    layer = {"attn_q": (query, WIDTH), "attn_k": (kv, WIDTH), "attn_v": (kv, WIDTH), "attn_output": (WIDTH, query)}
    layer |= {"ffn_gate": (FFN, WIDTH), "ffn_up": (FFN, WIDTH), "ffn_down": (WIDTH, FFN)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)} | dict(extra)
    if architecture == "qwen2":
        layer |= {"attn_q.bias": (query,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
    if architecture == "qwen3":
        layer |= {"attn_q_norm.weight": (head_size,), "attn_k_norm.weight": (head_size,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}

    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"context_length": 4096, "embedding_length": WIDTH, "block_count": 2, "feed_forward_length": FFN}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "vocab_size": VOCABULARY}
    sizes |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_size)
    for key, value in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500.0)
    writer.add_tokenizer_model("none")
    rng = np.random.default_rng(0)
    for index, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 1:
            writer.add_tensor(name, rng.uniform(0.5, 1.5, shape).astype(np.float32))
        else:
            kind = types[index % len(types)]
            writer.add_tensor(name, gguf.quantize(rng.standard_normal(shape, np.float32) / 8, kind), raw_dtype=kind)
    finish(writer)
    return path


def grow_trees(rng, length, steps):
    """Yields (text, paths) as drafting would. The text goes on along a path, or beside all of them."""
    tokens = rng.choices(range(VOCABULARY), k=length)
    paths = [[]]
    for _ in range(steps):
        yield tokens, paths
        paths = [[*rng.choice(paths), rng.randrange(VOCABULARY)] for _ in range(rng.randint(1, 3))]
        if rng.random() < 0.4 or len(paths[0]) > 5:
            accepted = rng.randint(1, len(paths[0]))
            tokens = tokens + paths[0][:accepted]
            paths = [paths[0][accepted:]]
        if rng.random() < 0.15:
            tokens, paths = tokens + rng.choices(range(VOCABULARY), k=rng.randint(1, 7)), [[]]


def native_logits(llama, tokens):
    llama.remove(0, 0)
    return llama.decode(tokens, range(len(tokens)), [[0]] * len(tokens), [False] * (len(tokens) - 1) + [True])[0]


@pytest.mark.parametrize(
    ("architecture", "head_size", "types", "extra"),
    [
        ("llama", 64, [TYPES.Q4_0], {}),
        ("llama", 24, [TYPES.Q8_0, TYPES.F16], {"rope_freqs.weight": (12,), "output.weight": (VOCABULARY, WIDTH)}),
        ("qwen2", 16, [TYPES.Q8_0, TYPES.Q4_0], {}),
        ("qwen3", 128, [TYPES.Q4_0, TYPES.Q5_0, TYPES.Q8_0], {}),
    ],
)
def test_draft_trees_get_llama_cpps_logits(tmp_path, architecture, head_size, types, extra):
    source = write_model(tmp_path / "model.gguf", architecture, head_size, types, extra)
    pack(source, tmp_path / "model.bin")
    rng = random.Random(0)
    short = [*grow_trees(rng, 1, 20), *grow_trees(rng, 30, 20)]
    long = list(grow_trees(rng, 700, 6))
    results = run_job("scores", {"packed": str(tmp_path / "model.bin"), "batches": short + long})

    # Of the long text, the window is the first 4 tokens and those from the last 60 on.
    windows = short + [(tokens[:4] + tokens[700 - 60 :], paths) for tokens, paths in long]
    with closing(Llama(source, cache_tokens=256, sequences=1, batch_rows=256, threads=1, kernel="stock")) as llama:
        for (tokens, paths), candidates in zip(windows, results, strict=True):
            for path, found in zip(paths, candidates, strict=True):
                logits = native_logits(llama, tokens + path)
                assert found["logits"] == sorted(found["logits"], reverse=True)
                assert np.abs(logits[found["ids"]] - found["logits"]).max() < 0.15 * logits.std()
                # The lowest third of the ids is never pruned.
                assert found["logits"][0] > logits[:64].max() - 0.15 * logits.std()


def test_a_model_is_quantised_further_to_fit_and_refused_by_name_if_it_cannot_run(tmp_path):
    source = write_model(tmp_path / "model.gguf", "llama", 64, [TYPES.Q8_0])
    pack(source, tmp_path / "whole.bin")
    pack(source, tmp_path / "small.bin", max_bytes=100_000)
    weights = VOCABULARY * WIDTH + 2 * WIDTH * (2 * (HEADS + KV_HEADS) * 64 + 3 * FFN)
    saved = (tmp_path / "whole.bin").stat().st_size - (tmp_path / "small.bin").stat().st_size
    assert saved == pytest.approx(weights / 2, rel=0.01)
    with pytest.raises(UsageError, match="the limit is"):
        pack(source, tmp_path / "out", max_bytes=50_000)
    for architecture, extra, cause in [
        ("gemma3", {}, "architecture is gemma3"),
        ("llama", {"odd": (8,)}, "tensor odd"),
    ]:
        with pytest.raises(UsageError, match=cause):
            pack(write_model(tmp_path / "other.gguf", architecture, 64, [TYPES.Q8_0], extra), tmp_path / "out")


@pytest.mark.skipif(not shutil.which("clang-14"), reason="the committed file is built by Debian's clang-14 and lld-14")
def test_the_committed_webassembly_is_built_from_its_source(tmp_path):
    subprocess.run(["make", "wasm", f"WASM={tmp_path / 'forward.wasm'}"], cwd=ROOT, check=True)
    committed = ROOT / "edgespec/app/page/drafter/forward.wasm"
    assert (tmp_path / "forward.wasm").read_bytes() == committed.read_bytes(), "run `make wasm`"
