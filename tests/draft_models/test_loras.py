"""A draft model's own LoRA adapters, against merged weights. test_qnn.py runs them on QNN."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import numpy as np
import pytest

import edgespec
from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.draft_models.loading import load_backend
from edgespec.draft_models.onnx.find import find_lora_graph
from edgespec.draft_models.onnx.masked import StaticDecoder
from edgespec.draft_models.onnx.runtime import open_session, session_options
from tests.conftest import EDGESPEC, listening
from tests.draft_models.onnx_models import exported, ready_files, tiny_qwen
from tests.hub.mock_hub import tiny_model
from tests.lora.adapters import MODEL, base_gguf, merged, peft_adapter, save
from tests.models.reference import reference_logits, relative_error
from tests.release1.rig import STORED
from tests.release1.test_stored import write_export_weights

TOKENS = tuple(b"Adapters are inputs of one frozen graph.")
# "full" has the highest rank that the graph takes, and "narrow" leaves most modules alone.
ADAPTERS = {
    "legal": peft_adapter(1),
    "full": peft_adapter(2, rank=32, lora_alpha=16),
    "narrow": peft_adapter(3, rank=3, modules=("q_proj", "v_proj")),
}
MERGED = {
    "": MODEL,
    "legal": merged(ADAPTERS["legal"]),
    "full": merged(ADAPTERS["full"], lambda module: 0.5),
    "narrow": merged(ADAPTERS["narrow"]),
}
# Rounding to 8 bits stays below this error, and the wrong adapter is at least three times as far off.
TOLERANCE = 0.07


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return {name: save(adapter, folder / name) for name, adapter in ADAPTERS.items()}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(MODEL, tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def onnx(export):
    return f"onnx:{export}"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return str(base_gguf(tmp_path_factory.mktemp("gguf")))


@pytest.fixture(scope="module")
def daemon(gguf, loras):
    flags = [f"--lora={name}={path}" for name, path in loras.items()]
    with listening("serve", f"--target={gguf}", "--listen=127.0.0.1:0", "--threads=1", "--policy=fixed", *flags) as run:
        yield run.address


@cache
def merged_logits(lora, path):
    return reference_logits(MERGED[lora], TOKENS + path)[-1, :256]


def scores(backend, lora, paths=((),)):
    return [found.logits for found in backend.drafter.run(DraftBatch(TOKENS, paths, 256, 256, 64, lora=lora))]


def refusal(name, loras):
    with pytest.raises(UsageError) as caught:
        load_backend(name, 64, 1, loras)
    assert "; " in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", ["onnx", pytest.param("gguf", marks=pytest.mark.long)])
def test_each_batch_gets_the_logits_of_its_merged_weights_whatever_ran_before_it(request, kind, loras):
    """Every batch has the same text, so a KV cache that outlived its adapter would be reused."""
    paths = ((), (1, 2))
    with closing(load_backend(request.getfixturevalue(kind), 128, 1, loras)) as backend:
        for lora in "legal", "full", "", "narrow", "unknown", "legal", "legal":
            for path, logits in zip(paths, scores(backend, lora, paths), strict=True):
                for name in MERGED:
                    error = relative_error(logits, merged_logits(name, path))
                    is_expected = name == (lora if lora in loras else "")
                    assert error < TOLERANCE if is_expected else error > 3 * TOLERANCE, (lora, name)


@pytest.mark.parametrize("model", [MODEL, tiny_qwen(2)], ids=["llama", "qwen2"])
def test_the_static_graphs_give_the_logits_of_merged_weights(tmp_path, model):
    adapter = peft_adapter(model=model)
    folder = exported(model, tmp_path)
    graphs = [find_lora_graph(folder / name) for name in ("step.onnx", "prompt.onnx")]
    sessions = [open_session(graph, session_options(1)) for graph in graphs]
    decoder = StaticDecoder(*sessions, loras={"legal": save(adapter, tmp_path / "legal")})
    rows = len(TOKENS)
    for lora, weights in ("legal", merged(adapter, model=model)), ("", model):
        decoder.remove(0, 0)
        decoder.use_lora(lora)
        found = decoder.decode(TOKENS, range(rows), [[0]] * rows, [row >= rows - 10 for row in range(rows)])
        assert relative_error(found, reference_logits(weights, TOKENS)[-10:]) < TOLERANCE


def test_the_graph_for_adapters_is_made_once_and_only_when_one_is_named(tmp_path, loras):
    folder = exported(MODEL, tmp_path)

    def graphs():
        return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.onnx")}

    plain = graphs()
    without_inputs = scores(load_backend(f"onnx:{folder}", 64, 1), "legal")
    assert graphs() == plain
    load_backend(f"onnx:{folder}", 64, 1, {"legal": loras["legal"]})
    with_twin = graphs()
    assert with_twin.items() > plain.items()
    with_zeros = scores(load_backend(f"onnx:{folder}", 64, 1, loras), "")
    assert graphs() == with_twin
    assert relative_error(with_zeros[0], without_inputs[0]) < 0.01


def test_an_export_of_release_1_takes_adapters(tmp_path):
    folder = shutil.copytree(STORED / "export", tmp_path / "export")
    write_export_weights(folder)
    model = tiny_model(**json.loads((folder / "config.json").read_text()))
    backend = load_backend(f"onnx:{folder}", 64, 1, {"legal": save(peft_adapter(model=model), tmp_path / "legal")})
    assert np.array_equal(scores(backend, ""), scores(load_backend(f"onnx:{folder}", 64, 1), ""))
    assert not np.allclose(scores(backend, "legal"), scores(backend, ""))


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        (peft_adapter(rank=33), "has the rank 33; give the PEFT folder"),
        (peft_adapter(modules=("lm_head",)), "changes lm_head, for which the draft model's graph has no input"),
        (peft_adapter(model=tiny_model(head_dim=64, num_hidden_layers=3)), "changes model.layers.2."),
        (peft_adapter(model=tiny_model(head_dim=64, hidden_size=128)), "it is for another base model"),
        (peft_adapter(modules=()), "it has no tensors"),
        (peft_adapter(lora_alpha=float("nan")), "its lora_alpha takes"),
        (peft_adapter(use_dora=True), "its use_dora is True"),
        ({}, "it has no adapter_config.json"),
    ],
    ids=["rank", "head", "layer", "width", "empty", "nan", "dora", "no files"],
)
def test_an_adapter_that_does_not_fit_the_graph_is_refused(onnx, tmp_path, adapter, words):
    assert words in refusal(onnx, {"legal": save(adapter, tmp_path)})


def test_a_gguf_drafter_refuses_the_adapter_of_another_model(gguf, tmp_path):
    adapter = peft_adapter(model=tiny_model(head_dim=64, hidden_size=128))
    assert f"cannot use the adapter {tmp_path}" in refusal(gguf, {"legal": save(adapter, tmp_path)})


def test_a_kind_of_drafter_that_takes_no_adapters_is_refused(export, loras, tmp_path):
    assert "a ready export, which takes no" in refusal(f"onnx:{save(ready_files(export, 'genai'), tmp_path)}", loras)
    assert "llama-server drafter takes no adapters" in refusal("http://127.0.0.1:0", loras)


@pytest.mark.parametrize(
    ("drafter", "drafter_loras", "words"),
    [
        *((drafter, {"legal": "."}, "name that model as the drafter") for drafter in ("ngram", "none", "auto")),
        ("onnx:model", ["legal"], "drafter_loras is a list"),
        ("onnx:model", {"": "."}, "give it a name and a path"),
        ("onnx:model", {"legal": ""}, "give it a name and a path"),
        ("onnx:model", {"legal": "missing"}, "there is no adapter at"),
    ],
)
def test_a_mistake_in_the_option_is_refused_before_connecting(drafter, drafter_loras, words):
    client = edgespec.connect("127.0.0.1:0", drafter=drafter, drafter_loras=drafter_loras)
    with pytest.raises(UsageError, match=words), client:
        pass


def ask(client, lora, **settings):
    reply = client.generate("Once upon a time", lora=lora, temperature=0.3, seed=1, max_tokens=60, **settings)
    list(reply)
    return reply.totals


@pytest.mark.long
@pytest.mark.parametrize("kind", ["onnx", "gguf"])
def test_a_drafter_with_the_replys_adapter_is_accepted_more_and_the_text_is_the_same(request, kind, daemon, loras):
    drafter = request.getfixturevalue(kind)
    names = ["legal", None, "full"]
    lockstep = {"mode": "lockstep", "rule": "coupled", "server_lookup": False}
    with edgespec.connect(daemon, drafter="none") as client:
        expected = [ask(client, name).tokens for name in names]
    with edgespec.connect(daemon, drafter=drafter) as client:
        unadapted = ask(client, "legal", **lockstep)
    with edgespec.connect(daemon, drafter=drafter, drafter_loras=loras) as client:
        in_turn = [ask(client, name, **lockstep) for name in names]
        with ThreadPoolExecutor(len(names)) as pool:
            together = list(pool.map(lambda name: ask(client, name), names))
    assert [totals.tokens for totals in in_turn] == [totals.tokens for totals in together] == expected
    assert min(totals.accepted for totals in in_turn) > 2 * unadapted.accepted


@pytest.mark.long
def test_the_flag_names_an_adapter_and_a_bad_one_ends_the_command_before_any_reply(daemon, onnx, loras, tmp_path):
    def generate(path):
        flags = f"--server={daemon}", f"--drafter={onnx}", f"--drafter-lora=legal={path}", "--lora=legal", "--json"
        settings = "--mode=lockstep", "--temperature=0", "--max-tokens=30", "--no-server-lookup"
        return subprocess.run([*EDGESPEC, "generate", "Once", *flags, *settings], capture_output=True, text=True)

    assert json.loads(generate(loras["legal"]).stdout)["accepted"] >= 10
    refused = generate(save(peft_adapter(rank=64), tmp_path))
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "a rank of at most 32" in refused.stderr
