"""The exporter, and how `onnx:` finds and runs a graph. tests/device/test_drafters.py has what all drafters share."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.draft_models.onnx import load
from edgespec.draft_models.onnx.chain import ChainDecoder
from edgespec.draft_models.onnx.export import check
from edgespec.draft_models.onnx.find import find_graph, find_static
from edgespec.draft_models.onnx.masked import GrowingDecoder, StaticDecoder
from edgespec.draft_models.onnx.runtime import open_session, session_options
from edgespec.draft_models.onnx.tokenizer_json import read_model_tokens
from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.conftest import EDGESPEC
from tests.draft_models.onnx_models import exported, ready_files, save, tiny_qwen
from tests.hub.mock_hub import REPO, encoded, serving, tiny_model
from tests.models.reference import reference_logits, relative_error

TOKENS = np.random.default_rng(1).integers(0, 256, 90).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
MODELS = {
    "llama": tiny_model(),
    "tied": tiny_model(tie_word_embeddings=True, num_key_value_heads=4, vocab_size=5000),
    "llama-3": tiny_model(rope_scaling=LLAMA3 | {"original_max_position_embeddings": 64}),
    "qwen2": tiny_qwen(2, sliding_window=16, use_sliding_window=False),
    "qwen3": tiny_qwen(3, head_dim=32, num_key_value_heads=1),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(tiny_model(), tmp_path_factory.mktemp("export"))


def session(path):
    return open_session(path, session_options(1))


def growing(folder):
    return GrowingDecoder(session(folder / "tree.onnx"), 256)


def static(folder):
    return StaticDecoder(session(folder / "step.onnx"), session(folder / "prompt.onnx"))


def last_logits(decoder, count=12):
    rows = len(TOKENS)
    return decoder.decode(TOKENS, range(rows), [[0]] * rows, [row >= rows - count for row in range(rows)])


def drafts_like(name, model):
    """Returns whether the draft model `name` gives the logits of `model`'s reference forward pass."""
    (found,) = load(name, 128, 1).drafter.run(DraftBatch(tuple(TOKENS[:20]), ((),), 256, 256, 64))
    return relative_error(found.logits, reference_logits(model, TOKENS[:20])[-1, :256]) < 0.06


def refusal(action, *arguments):
    with pytest.raises(UsageError) as caught:
        action(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("decoder", [growing, static])
@pytest.mark.parametrize("family", MODELS)
def test_logits_equal_an_independent_forward_pass(tmp_path, family, decoder):
    expected = reference_logits(MODELS[family], TOKENS)[-12:]
    # Weights and activations are rounded to 8 bits. A wrong layout gives an error near 1.
    assert relative_error(last_logits(decoder(exported(MODELS[family], tmp_path))), expected) < 0.06


def test_weights_that_four_bits_can_hold_lose_nothing_at_int4(tmp_path):
    model = tiny_model()
    rng = np.random.default_rng(3)
    for name, weight in model["model.safetensors"].items():
        if "_proj" in name:
            blocks = rng.integers(-7, 8, (weight.size // 32, 32))
            blocks[:, 5] = -8
            weight[:] = (blocks * rng.choice([1 / 32, -1 / 64, 0], (len(blocks), 1))).reshape(weight.shape)
    folder = exported(model, tmp_path, "int4")
    assert relative_error(last_logits(growing(folder)), reference_logits(model, TOKENS)[-12:]) < 0.06
    assert check(tmp_path / "source", REPO, "int4") < 0.75 * check(tmp_path / "source", REPO, "int8")


@pytest.mark.parametrize("decoder", [growing, static])
def test_random_trees_score_as_their_paths_do_alone(export, decoder):
    """KV cache entries are shared, freed and moved. Each row must see its own path and nothing else."""
    rng = np.random.default_rng(4)
    model = decoder(export)
    alone = growing(export)
    paths = {0: []}
    for _ in range(60):
        source = rng.choice(list(paths))
        other = int(rng.integers(6))
        cut = int(rng.integers(max(0, len(paths[source]) - 3), len(paths[source]) + 1))
        if other != source:
            model.remove(other, 0)
            model.copy(int(source), other, cut)
        else:
            model.remove(other, cut)
        paths[other] = paths[source][:cut]
        grown = [other, *(each for each in paths if each != other and rng.random() < 0.5)]
        for each in grown:
            paths[each].append(int(rng.integers(256)))
        rows = [paths[each] for each in grown]
        found = model.decode(
            [r[-1] for r in rows], [len(r) - 1 for r in rows], [[g] for g in grown], [True] * len(rows)
        )
        for row, logits in zip(rows, found, strict=True):
            alone.remove(0, 0)
            expected = alone.decode(row, range(len(row)), [[0]] * len(row), [True] * len(row))[-1]
            assert relative_error(logits, expected) < 0.06


@pytest.mark.parametrize(("layout", "in_place"), [("genai", True), ("optimum", False)])
def test_a_ready_graph_drafts_chains_and_updates_its_kv_cache_in_place_if_it_can(export, tmp_path, layout, in_place):
    path = find_graph(str(save(ready_files(export, layout), tmp_path)))
    assert not load(str(path), 128, 1).trees and load(str(export), 128, 1).trees
    decoder = ChainDecoder(session(path), path, 128, 16)
    before = dict(decoder._cache)
    assert relative_error(last_logits(decoder), reference_logits(tiny_model(), TOKENS)[-12:]) < 0.06
    assert all(decoder._cache[name] is tensor for name, tensor in before.items()) == in_place


def test_the_longest_draft_after_the_longest_prefix_fits(export, tmp_path):
    for name in (export, save(ready_files(export, "genai"), tmp_path)):
        drafter = load(str(name), 8192, 1).drafter
        assert drafter.context == 256 - 64
        batch = DraftBatch((7,) * drafter.context, tuple((first,) * 64 for first in range(8)), 4, 272, 64)
        assert [len(drafter.run(batch)) for _ in range(3)] == [0, 0, 8]


@pytest.mark.long
def test_the_real_drafter_has_the_vocabulary_of_its_gguf_and_knows_the_capital_of_france():
    backend = load(DEFAULT_DRAFTER, 64, 1)
    with closing(Llama(pull(DEFAULT_DRAFTER, "Q8_0"), cache_tokens=16, sequences=1, batch_rows=1, threads=1)) as llama:
        tokenizer = read_tokenizer(llama)
        prompt = tuple(tokenizer.encode("The capital of France is"))
    assert backend.vocabulary.fingerprint == tokenizer.vocabulary.fingerprint
    assert backend.vocabulary.pieces == tokenizer.vocabulary.pieces and 2 in backend.vocabulary.ends
    (found,) = backend.drafter.run(DraftBatch(prompt, ((),), 1, 49152, 64))
    assert backend.vocabulary.pieces[found.ids[0]] == b" Paris"


def test_sentencepiece_tokens_are_read_as_bytes(tmp_path):
    vocab = {"<s>": 0, "<0x0A>": 1, "▁a▁é": 2}
    added = [{"id": 0, "content": "<s>", "special": True}, {"id": 4, "content": "<tool>"}]
    save({"tokenizer.json": {"model": {"byte_fallback": True, "vocab": vocab}, "added_tokens": added}}, tmp_path)
    vocabulary, padding, start = read_model_tokens(tmp_path, 6)
    assert vocabulary.ordinary == [b"", b"\n", " a é".encode(), b"", b"", b""]
    assert (vocabulary.pieces[4], padding, start) == (b"<tool>", [3, 5], ())


def test_a_text_starts_with_bos_if_the_tokenizer_adds_it(tmp_path):
    tokenizer = {
        "model": {"byte_fallback": True, "vocab": {"a": 0, "<s>": 1}},
        "added_tokens": [{"id": 1, "content": "<s>", "special": True}],
        "post_processor": {"single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    }
    save({"tokenizer.json": tokenizer, "tokenizer_config.json": {"bos_token": "<s>"}}, tmp_path)
    assert read_model_tokens(tmp_path, 2).start == (1,)


def test_running_needs_only_onnxruntime_and_sends_no_telemetry(export):
    script = """if True:
        import os, sys
        sys.modules |= dict.fromkeys(["gguf", "llama_cpp", "onnx", "tokenizers", "torch", "jinja2", "grpc"])
        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        sys.addaudithook(watch)
        from edgespec.draft_models.loading import load_backend
        print(load_backend(sys.argv[1], 64, 1).runs_on)
    """
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, f"onnx:{export}"], text=True, env=environment)
    assert output == "1\nONNX Runtime, CPU\n"


def test_pull_exports_once_for_both_providers_and_then_needs_no_hub(hub, export):
    hub.files = encoded(tiny_model()) | ready_files(export, "optimum")
    printed = subprocess.check_output([*EDGESPEC, "pull", f"qnn:{REPO}:int8"], text=True).strip()
    assert not any("onnx" in name for name, _ in hub.downloads)
    hub.requests.clear()
    assert str(find_graph(f"{REPO}:INT8").parent) == printed
    assert drafts_like(f"{REPO}:int8", tiny_model()) and not hub.requests


def test_a_tag_picks_among_ready_exports(hub, export, tmp_path):
    files = ready_files(export, "optimum")
    model = onnx.load_from_string(files.pop("onnx/model.onnx"))
    onnx.save(model, tmp_path / "q4.onnx", save_as_external_data=True, location="model_q4.onnx_data")
    hub.files = files | {
        "onnx/model_q4.onnx": (tmp_path / "q4.onnx").read_bytes(),
        "onnx/model_q4.onnx_data": (tmp_path / "model_q4.onnx_data").read_bytes(),
        "onnx/model_int8.onnx": b"8",
        "onnx/model_fp16.onnx": b"16",
        "onnx/../escape.onnx": b"",
    }
    assert drafts_like(f"{REPO}:int4", tiny_model())
    assert find_graph(f"{REPO}:int8").read_bytes() == b"8"
    assert refusal(find_graph, f"{REPO}:q2").endswith("one of model_fp16, model_int8, model_q4")
    for tag in ("int4", "model_fp16"):
        assert "QNN cannot run a ready export" in refusal(find_static, f"{REPO}:{tag}")
    hub.files |= encoded(tiny_model())
    assert find_graph(f"{REPO}:model_fp16").read_bytes() == b"16"


def test_a_repository_with_one_graph_needs_no_tag(hub, export):
    hub.files = ready_files(export, "genai")
    assert drafts_like(REPO, tiny_model())


def test_a_folder_of_safetensors_is_exported_again_only_when_it_changes(hub, tmp_path):
    name = f"{save(tiny_model(), tmp_path / 'my model')}:int8"
    written = find_graph(name).stat().st_mtime_ns
    assert find_graph(name).stat().st_mtime_ns == written
    save(MODELS["qwen3"], tmp_path / "my model")
    assert drafts_like(name, MODELS["qwen3"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM, not LlamaForCausalLM or Qwen2"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "RoPE scaling (yarn)"),
        ({"rope_scaling": LLAMA3}, "original_max_position_embeddings as None"),
        ({"use_sliding_window": True}, "use_sliding_window is True"),
        ({"intermediate_size": 40}, "rows of 40 weights"),
        ({"head_dim": 4, "num_attention_heads": 8}, "not a multiple of 8"),
    ],
    ids=str,
)
def test_a_model_that_would_come_out_wrong_is_refused_before_its_weights_are_fetched(hub, changes, words):
    hub.files = encoded(tiny_model(**changes))
    assert words in refusal(find_graph, REPO)
    assert "model.safetensors" not in dict(hub.downloads)


def test_a_name_that_leads_to_no_model_is_refused(hub, export, tmp_path):
    for name in ("", "missing.onnx", "no/such.onnx"):
        assert "there is no model" in refusal(find_graph, name)
    assert "is not a file name" in refusal(find_graph, "\0")
    assert "neither safetensors nor an ONNX graph" in refusal(find_graph, str(tmp_path))
    assert "leave out :int4" in refusal(find_graph, f"{export}:int4")
    hub.files = encoded(tiny_model())
    assert refusal(find_graph, f"{REPO}:Q8_0").endswith("one of int8, int4")
    hub.files = {"model.onnx": b""}
    assert "has no tokenizer.json" in refusal(find_graph, REPO)


@pytest.mark.parametrize("name", ["tree.onnx", "weights.data", "tokenizer.json", "config.json"])
def test_a_damaged_export_is_refused(export, tmp_path, name):
    files = {path.name: path.read_bytes() for path in export.iterdir()}
    for data in (b"", files[name][: len(files[name]) // 2], b"<html>Not found</html>"):
        assert str(tmp_path) in refusal(load, str(save(files | {name: data}, tmp_path)), 64, 1)


def test_a_graph_that_is_no_decoder_or_lacks_its_settings_is_refused_by_name(export, tmp_path):
    def cause(files):
        return refusal(load, str(save(files, tmp_path / str(len(list(tmp_path.iterdir()))))), 64, 1)

    def graph(inputs):
        text = f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => (int64[1] logits) {{logits = Abs(input_ids)}}'
        return {"model.onnx": onnx.parser.parse_model(text).SerializeToString()}

    files = ready_files(export, "genai")
    assert "no past_key_values" in cause(files | graph("int64[1] input_ids"))
    assert "unknown input, pixels" in cause(files | graph("int64[1] input_ids, float[1] pixels"))
    assert "neither byte-level BPE" in cause(files | {"tokenizer.json": {"model": {"type": "WordPiece"}}})
    larger = json.loads(files["tokenizer.json"]) | {"added_tokens": [{"id": 300, "content": "<b>"}]}
    assert "the id 300" in cause(files | {"tokenizer.json": larger})
    for name, words in (("genai_config.json", "shape of past_key_values.0.key"), ("tokenizer.json", "no tokenizer")):
        assert words in cause({other: data for other, data in files.items() if other != name})
