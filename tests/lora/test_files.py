"""An adapter gives the logits of the weights with it merged in, or is refused by its cause."""

import random
from contextlib import closing

import gguf
import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.draft_models.gguf_lora import load_loras
from edgespec.models.llamacpp.llama import Llama, read_shape
from tests.hub.gguf_files import finish
from tests.hub.mock_hub import save, tiny_model
from tests.lora.adapters import MODEL, base_gguf, merged, peft_adapter
from tests.models.reference import reference_logits, relative_error

TOKENS = np.random.default_rng(1).integers(0, 256, 24).tolist()
FACTOR = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_gguf(tmp_path_factory.mktemp("base"))


def logits_with(base, path, kernel="auto"):
    with closing(Llama(base, cache_tokens=256, sequences=1, batch_rows=64, threads=1, kernel=kernel)) as llama:
        load_loras({"a": path}, llama, read_shape(base))
        llama.use_lora("a")
        return llama.decode(TOKENS, range(len(TOKENS)), [[0]] * len(TOKENS), [True] * len(TOKENS)).copy()


def assert_matches(found, model):
    expected = reference_logits(model, TOKENS)
    # Q8_0 accounts for the first error. The second shows that the adapter matters.
    assert relative_error(found, expected) < 0.06
    assert relative_error(reference_logits(MODEL, TOKENS), expected) > 0.2


def gguf_adapter(path, adapter, architecture="llama", dtype=np.float16):
    """Writes the adapter's feed-forward factors as llama.cpp's convert_lora_to_gguf.py would."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", adapter["adapter_config.json"]["lora_alpha"])
    for name, values in adapter["adapter_model.safetensors"].items():
        _, _, _, _, layer, _, module, factor, _ = name.split(".")
        writer.add_tensor(f"blk.{layer}.ffn_{module[:-5]}.weight.{factor.lower()}", values.astype(dtype))
    finish(writer)
    return path


@pytest.mark.parametrize(
    ("settings", "scale_of", "kernel"),
    [
        ({}, lambda module: 2, "auto"),
        ({"modules": ("q_proj", "k_proj")}, lambda module: 2, "stock"),
        ({"rank": 36, "lora_alpha": 6, "use_rslora": True}, lambda module: 1, "auto"),
        ({"alpha_pattern": {"up_proj": 4}}, lambda module: 0.5 if module.endswith("up_proj") else 2, "auto"),
        ({"modules": ("lm_head",)}, lambda module: 2, "auto"),
    ],
)
def test_a_peft_folder_gives_the_logits_of_the_merged_weights(base, tmp_path, settings, scale_of, kernel):
    adapter = peft_adapter(**settings)
    assert_matches(logits_with(base, save(adapter, tmp_path), kernel), merged(adapter, scale_of))


def test_factors_of_very_different_sizes_keep_their_precision(base, tmp_path):
    adapter = peft_adapter()
    factors = adapter["adapter_model.safetensors"]
    uneven = {name: values * (2.0**14 if "lora_A" in name else 2.0**-14) for name, values in factors.items()}
    folder = save(adapter | {"adapter_model.safetensors": uneven}, tmp_path)
    assert_matches(logits_with(base, folder / "adapter_model.safetensors"), merged(adapter))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_gguf_adapter_gives_them_too(base, tmp_path, dtype):
    adapter = peft_adapter(modules=("up_proj", "down_proj"))
    assert_matches(logits_with(base, gguf_adapter(tmp_path / "a.gguf", adapter, dtype=dtype)), merged(adapter))


def with_factors(**changes):
    adapter = peft_adapter()
    factors = adapter["adapter_model.safetensors"] | changes
    return adapter | {"adapter_model.safetensors": {name: each for name, each in factors.items() if each is not None}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no adapter_config.json"),
        ({"adapter_config.json": {"lora_alpha": 1}, "adapter_model.bin": b""}, "no adapter_model.safetensors"),
        (peft_adapter(use_dora=True), "use_dora"),
        (peft_adapter(init_lora_weights="pissa_niter_4"), "changes the base model"),
        (peft_adapter(layer_replication=[[0, 2], [1, 2]]), "layer_replication"),
        (peft_adapter(peft_type="IA3"), "peft_type is IA3"),
        (peft_adapter(modules=("nothing",)), "no tensors"),
        (peft_adapter(modules=("embed_tokens",)), "embedding table"),
        (peft_adapter(model=tiny_model(head_dim=64, hidden_size=128)), "wrong base model"),
        (peft_adapter(model=tiny_model(head_dim=64, num_hidden_layers=3)), "has no model.layers.2"),
        (with_factors(**{"base_model.model.model.norm.weight": np.ones(64)}), "no low-rank factor"),
        (with_factors(**{FACTOR: None}), "lacks one of its two factors"),
        (with_factors(**{FACTOR: np.ones((4, 64))}), "one rank"),
        (with_factors(**{FACTOR: np.full((8, 64), np.nan)}), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_would_not_compute_its_adapter_is_refused_by_its_cause(base, tmp_path, files, cause):
    with pytest.raises(UsageError, match=f"cannot use the adapter .*{cause}"):
        logits_with(base, save(files, tmp_path))


def test_a_file_that_is_no_adapter_for_this_model_is_refused_by_its_cause(base, tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    other = gguf_adapter(tmp_path / "a.gguf", peft_adapter(modules=("up_proj",)), "qwen3")
    for path, cause in (base, "no LoRA adapter"), (other, "family qwen3"), (tmp_path / "a.txt", "neither"):
        with pytest.raises(UsageError, match=cause):
            logits_with(base, path)


def test_an_adapter_that_is_given_as_the_model_is_named_as_one(tmp_path):
    with pytest.raises(UsageError, match="is a LoRA adapter"):
        read_shape(gguf_adapter(tmp_path / "a.gguf", peft_adapter(modules=("up_proj",))))


def test_a_gguf_adapter_that_is_cut_short_is_refused(base, tmp_path):
    whole = gguf_adapter(tmp_path / "a.gguf", peft_adapter(modules=("up_proj",))).read_bytes()
    for length in random.Random(0).sample(range(len(whole) - 32), 8):
        (tmp_path / "a.gguf").write_bytes(whole[:length])
        with pytest.raises(UsageError, match="cut short"):
            logits_with(base, tmp_path / "a.gguf")
