"""A converted GGUF computes what its checkpoint does, or else the checkpoint is refused."""

import ctypes
import json
from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.convert import check
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from tests.hub import gguf_files
from tests.hub.mock_hub import encoded, safetensors, tiny_model
from tests.models.reference import reference_logits

TOKENS = np.random.default_rng(1).integers(0, 256, 24).tolist()
NORM = "model.norm.weight"
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@pytest.fixture
def converted(tmp_path):
    return lambda model, quant="F16": gguf_files.converted(model, tmp_path, quant)


def load(path):
    return closing(Llama(path, cache_tokens=256, sequences=1, batch_rows=64, threads=1, kernel="stock"))


def decode(llama, tokens, start=0):
    return llama.decode(tokens, range(start, start + len(tokens)), [[0]] * len(tokens), [True] * len(tokens)).copy()


def tokenize(llama, text):
    data = text.encode()
    tokens = (ctypes.c_int32 * 256)()
    count = llama_cpp.llama_tokenize(llama.vocab, data, len(data), tokens, len(tokens), True, True)
    return tokens[:count]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4},
        {"head_dim": 32},
        {"intermediate_size": 40},
        {"vocab_size": 5000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ],
    ids=str,
)
def test_logits_equal_an_independent_forward_pass(converted, changes):
    model = tiny_model(**changes)
    expected = reference_logits(model, TOKENS)
    with load(converted(model)) as llama:
        # llama.cpp rounds activations to float16. A wrong layout gives an error near 1.
        assert np.linalg.norm(decode(llama, TOKENS) - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_each_quantised_weight_is_within_one_step_of_its_value(converted, quant):
    exact = {tensor.name: tensor.data.astype(float) for tensor in gguf.GGUFReader(converted(tiny_model())).tensors}
    for tensor in gguf.GGUFReader(converted(tiny_model(), quant)).tensors:
        blocks = exact.pop(tensor.name).reshape(-1, 32)
        step = abs(blocks).max(1, keepdims=True) / {"F32": np.inf, "Q8_0": 127, "Q4_0": 8}[tensor.tensor_type.name]
        assert (abs(gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, 32) - blocks) <= 1.001 * step).all()
    assert not exact


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_the_real_draft_model_knows_the_capital_of_france(quant):
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    with load(pull(DEFAULT_DRAFTER, quant)) as llama:
        tokens = tokenize(llama, prompt)
        assert tokens[0] == 1 and tokens.count(2) == 1
        reply = [int(decode(llama, tokens)[-1].argmax())]
        while len(reply) < 7:
            reply.append(int(decode(llama, reply[-1:], len(tokens) + len(reply) - 1).argmax()))
        assert reply == tokenize(llama, "The capital of France is Paris.")
        assert llama_cpp.llama_vocab_is_eog(llama.vocab, 2)
        assert "<|im_start|>" in llama.metadata("tokenizer.chat_template")


def test_other_ways_to_store_the_same_model_give_the_same_file(converted):
    model = tiny_model()
    expected = converted(model).read_bytes()
    weights = model["model.safetensors"]
    tokenizer = model["tokenizer.json"]
    pairs = [merge.split() for merge in tokenizer["model"]["merges"]]
    for change in (
        {"model.safetensors": safetensors(weights, "F16")},
        {"model.safetensors": safetensors(weights, "F32")},
        {"model.safetensors": weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}},
        {"tokenizer.json": tokenizer | {"model": tokenizer["model"] | {"merges": pairs}}},
        {"config.json": json.dumps(model["config.json"], indent=2).replace("\n", "\r\n").encode("utf-8-sig")},
        {"config.json": json.dumps(model["config.json"]).encode("utf-16")},
        {"config.json": model["config.json"] | {"rope_scaling": None, "head_dim": None, "rope_theta": 50}},
        {"tokenizer_config.json": {}, "chat_template.jinja": "{{ messages[0].content }}".encode("utf-8-sig")},
        {"tokenizer_config.json": {}, "chat_template.jinja": "{{ messages[0].content }}".encode("utf-16")},
    ):
        assert converted(model | change).read_bytes() == expected, list(change)


def test_the_size_is_known_before_the_weights_are_there(converted, tmp_path):
    tensors = gguf.GGUFReader(converted(tiny_model(), "Q4_0")).tensors
    (tmp_path / "model.safetensors").unlink()
    assert check(tmp_path, "owner/tiny", "Q4_0") == sum(tensor.n_bytes for tensor in tensors)


@pytest.mark.parametrize(
    ("steps", "ignore_merges", "pieces"),
    [
        ([BYTES], False, ["1234"]),
        ([{"type": "Digits", "individual_digits": True}, BYTES], False, ["1", "2", "3", "4"]),
        (
            [
                {"type": "Split", "pattern": {"Regex": LLAMA3_REGEX}, "behavior": "Isolated", "invert": False},
                BYTES | {"use_regex": False},
            ],
            True,
            ["123", "4"],
        ),
    ],
    ids=["gpt-2", "smollm", "llama-3"],
)
def test_text_is_split_as_the_tokenizer_says(converted, steps, ignore_merges, pieces):
    model = tiny_model()
    tokenizer = model["tokenizer.json"]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    tokenizer["model"]["ignore_merges"] = ignore_merges
    with load(converted(model)) as llama:
        assert tokenize(llama, "1234<z> é") == [*map(tokenizer["model"]["vocab"].get, pieces), 260, *" é".encode()]


def test_bos_is_added_where_the_tokenizer_adds_it(converted):
    model = tiny_model()
    form = [{"SpecialToken": {"id": "<a>"}}, {"Sequence": {"id": "A"}}]
    model["tokenizer.json"]["post_processor"] = {"type": "TemplateProcessing", "single": form}
    with load(converted(model)) as llama:
        assert tokenize(llama, "hi") == [259, *b"hi"]


def test_every_end_token_of_every_file_ends_a_reply(converted):
    model = tiny_model() | {
        "tokenizer_config.json": {"eos_token": {"content": "<x>"}},
        "generation_config.json": {"eos_token_id": [261, 262]},
    }
    with load(converted(model)) as llama:
        assert [token for token in range(272) if llama_cpp.llama_vocab_is_eog(llama.vocab, token)] == [260, 261, 262]


def assert_refused(converted, model, words, quant="F16"):
    with pytest.raises(UsageError, match=rf"\Acannot convert owner/tiny: .*{words}.*; use a ready GGUF.*\Z"):
        converted(model, quant)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"rope_scaling": {"rope_type": "llama3"}}, r"RoPE scaling \(llama3\)"),
        ({"rope_scaling": {"type": "linear"}}, r"RoPE scaling \(linear\)"),
        ({"rope_parameters": {"rope_type": "yarn"}}, r"RoPE scaling \(yarn\)"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_size": None}, "hidden_size as None"),
        ({"hidden_size": "64"}, "hidden_size as '64'"),
        ({"num_hidden_layers": 513}, "num_hidden_layers as 513"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"head_dim": 15}, "is odd"),
        ({"intermediate_size": 128}, r"shape \(96, 64\), but config.json implies \(128, 64\)"),
        ({"rms_norm_eps": -1}, "rms_norm_eps as -1"),
        ({"rope_theta": "big"}, "rope_theta as 'big'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings as 'false'"),
        ({"vocab_size": 260}, "'<z>' the id 260, not an integer from 0 to 259"),
        ({"eos_token_id": None}, "0 end tokens"),
        ({"eos_token_id": [259, 260, 261, 262]}, "4 end tokens"),
        ({"eos_token_id": [260, "261"]}, "eos_token_id is '261'"),
    ],
    ids=str,
)
def test_an_unsupported_or_malformed_config_is_refused_by_name(converted, changes, words):
    model = tiny_model()
    model["config.json"] |= changes
    assert_refused(converted, model, words)


def test_rows_that_do_not_fill_blocks_are_refused(converted):
    assert_refused(converted, tiny_model(intermediate_size=40), "rows of 40 weights.*F16", "Q8_0")


@pytest.mark.parametrize(
    ("changes", "model_changes", "words"),
    [
        ({}, {"byte_fallback": True}, "SentencePiece"),
        ({}, {"type": "Unigram"}, "Unigram"),
        ({}, {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ({}, {"vocab": {"a": float("nan")}}, "'a' the id nan"),
        ({}, {"vocab": {"a": 0, "b": 0}}, "'a' and 'b' the same id"),
        ({}, {"merges": []}, "no merges"),
        ({}, {"ignore_merges": True}, "pre-tokenizer"),
        ({"normalizer": {"type": "NFC"}}, {}, "NFC"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, {}, "Metaspace"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, {}, "pre-tokenizer"),
        ({"added_tokens": [{"id": 260, "content": "12"}]}, {}, "one text two ids"),
        ({"added_tokens": [{"id": 260, "content": "<z>", "rstrip": True}]}, {}, "'<z>' is matched with rstrip"),
        ({"added_tokens": [{"content": "<z>"}]}, {}, "do not give 'id'"),
    ],
    ids=str,
)
def test_an_unsupported_or_malformed_tokenizer_is_refused_by_name(converted, changes, model_changes, words):
    model = tiny_model()
    model["tokenizer.json"] |= changes
    model["tokenizer.json"]["model"] |= model_changes
    assert_refused(converted, model, words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda weights: safetensors(weights, "I32"), "stored as I32"),
        (lambda weights: safetensors(weights, "F32").replace(b'"F32"', b'"F16"'), "offsets"),
        (lambda weights: weights | {NORM: weights[NORM] * np.nan}, f"{NORM} holds a NaN"),
        (lambda weights: weights | {NORM: weights[NORM] * 1e6}, "beyond the range"),
        (lambda weights: weights | {"model.norm.bias": weights[NORM]}, "model.norm.bias"),
        (lambda weights: b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
    ],
)
def test_unsupported_or_damaged_weights_are_refused_by_name(converted, damage, words):
    model = tiny_model()
    model["model.safetensors"] = damage(model["model.safetensors"])
    assert_refused(converted, model, words)


def test_a_chat_template_that_is_not_text_is_named(converted):
    assert_refused(converted, tiny_model() | {"chat_template.jinja": b"{{ \xff }}"}, "chat_template.jinja")


@pytest.mark.parametrize("name", tiny_model())
def test_a_truncated_file_is_named(converted, name):
    files = encoded(tiny_model())
    for size in (0, 5, 20, len(files[name]) // 2, len(files[name]) - 1):
        assert_refused(converted, files | {name: files[name][:size]}, name)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_file_is_named(converted, name):
    model = tiny_model()
    del model[name]
    assert_refused(converted, model, f"has no {name}")
