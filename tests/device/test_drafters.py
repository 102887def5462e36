"""What every kind of drafter must do. A tiny random model is both the target and, in each format, the drafter."""

from pathlib import Path

import numpy as np
import pytest

import edgespec
from edgespec.config.store import cache_dir
from edgespec.core.interfaces import DraftBatch
from edgespec.draft_models.loading import load_backend
from edgespec.hub.convert import convert
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.conftest import listening, llama_serving, quick_then_long
from tests.draft_models.onnx_models import exported, ready_files, save
from tests.hub.mock_hub import tiny_model
from tests.models.reference import reference_logits
from tests.server.fleet import free_address

# Each names a fixture that returns a value for --drafter.
KINDS = ["gguf", "onnx_tree", "onnx_genai", "onnx_optimum", "qnn", "llama_server"]

MODEL = tiny_model(max_position_embeddings=128)
CONTEXT, VOCABULARY_SIZE, PADDING, WIDTH = 128, 272, 263, 16
PROMPT, SETTINGS = "The tide comes in.", {"temperature": 0.3, "seed": 5, "max_tokens": 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Gives QNN's binaries a cache of their own. It shares the kernel, which would take long to compile again."""
    folder = tmp_path_factory.mktemp("tiny")
    kernels = cache_dir() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir()
    (folder / "cache" / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESPEC_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = save(MODEL, tmp_path_factory.mktemp("gguf"))
    convert(folder, "owner/tiny", "Q8_0", folder / "tiny.gguf")
    return str(folder / "tiny.gguf")


@pytest.fixture(scope="module")
def export(folder):
    return exported(MODEL, folder)


@pytest.fixture(scope="module")
def onnx_tree(export):
    return f"onnx:{export}"


@pytest.fixture(scope="module")
def onnx_genai(export, folder):
    return f"onnx:{save(ready_files(export, 'genai'), folder / 'genai')}"


@pytest.fixture(scope="module")
def onnx_optimum(export, folder):
    return f"onnx:{save(ready_files(export, 'optimum'), folder / 'optimum')}"


@pytest.fixture(scope="module")
def qnn(export):
    pytest.importorskip("onnxruntime_qnn")
    return f"qnn:{export}"


@pytest.fixture(scope="module")
def llama_server(gguf):
    with llama_serving(gguf) as process:
        yield process.address


@pytest.fixture(params=KINDS)
def name(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def backend(name):
    backend = load_backend(name, CONTEXT, 1)
    yield backend
    backend.close()


def serving_tiny(target, *flags):
    return listening("serve", "--target", target, "--listen=127.0.0.1:0", "--threads=1", f"--context={CONTEXT}", *flags)


@pytest.fixture(scope="module")
def gguf_server(gguf):
    with serving_tiny(gguf, "--policy=fixed") as process:
        yield process.address


def test_candidates_agree_with_a_fresh_computation_after_branching_and_rollback(backend):
    prompt = tuple(b"Rivers run down to the sea")
    for prefix, paths in [
        (prompt, [()]),
        (prompt, [(1,), (2,), (3,)]),
        (prompt, [(2, 4), (1, 5, 5, 5, 5, 5), (2, 6, 7)]),
        (prompt, [(1, 3, 4, 6, 7, 8)]),  # This branch forks from the middle of another.
        ((*prompt, 2, 6), [(7, 8), (9,)]),  # This commit follows a branch.
        ((*prompt, 2, 6, 10, 11), [(), (12,)]),  # This one leaves the tree.
        ((*prompt[:20], 13), [(), (14, 15)]),  # Another reply shares a prefix.
    ]:
        found = backend.drafter.run(DraftBatch(prefix, tuple(paths), WIDTH, VOCABULARY_SIZE, 64))
        for path, (ids, logits, _) in zip(paths, found, strict=True):
            expected = reference_logits(MODEL, prefix + path)[-1, :PADDING]
            assert len(ids) == WIDTH and list(ids) == sorted(set(ids)) and max(ids) < PADDING
            # Logits may have an offset. Rounding to 8 bits gives about 0.05, and one wrong token about 0.2.
            assert np.std((logits - expected[ids])[logits > -1e5]) < 0.1, (prefix, path)
            assert set(np.argsort(expected)[-WIDTH // 2 :]) <= set(ids)


def test_the_vocabulary_is_the_targets(backend, gguf):
    target = Llama(Path(gguf), cache_tokens=16, sequences=1, batch_rows=1, threads=1)
    assert backend.vocabulary.fingerprint == read_tokenizer(target).vocabulary.fingerprint
    target.close()


def test_tokens_are_accepted_and_are_those_of_no_drafter(name, gguf_server):
    with edgespec.connect(gguf_server, drafter="none") as client:
        expected = [token for chunk in client.generate(PROMPT, **SETTINGS) for token in chunk.tokens]
    assert len(expected) == SETTINGS["max_tokens"]
    with edgespec.connect(gguf_server, drafter=name) as client:
        # In lockstep the server waits for drafts, so that even a slow drafter's tokens are verified.
        chunks = list(client.generate(PROMPT, mode="lockstep", rule="coupled", **SETTINGS))
        streamed = list(client.generate(PROMPT, **SETTINGS))
    assert sum(chunk.accepted for chunk in chunks) >= len(expected) // 2
    for reply in (chunks, streamed):
        assert [token for chunk in reply for token in chunk.tokens] == expected


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory):
    """The same model with its 256 byte tokens in reverse order. It is a perfect drafter, if tokens are mapped."""
    model = tiny_model(max_position_embeddings=CONTEXT)
    ids = model["tokenizer.json"]["model"]["vocab"]
    ids |= {text: 255 - token for text, token in ids.items() if token < 256}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = model["model.safetensors"][name]
        rows[:256] = rows[255::-1].copy()
    folder = save(model, tmp_path_factory.mktemp("renumbered"))
    convert(folder, "owner/renumbered", "Q8_0", folder / "tiny.gguf")
    return str(folder / "tiny.gguf")


@pytest.fixture(scope="module")
def renumbered_server(renumbered):
    with serving_tiny(renumbered, "--policy=fixed") as process:
        yield process.address


def totals(client, prompt=PROMPT, **settings):
    reply = client.generate(prompt, **(SETTINGS | settings))
    list(reply)
    return reply.totals


@pytest.mark.parametrize("kind", quick_then_long(KINDS, 1))
def test_it_drafts_for_another_vocabulary_and_the_tokens_are_those_of_no_drafter(kind, request, renumbered_server):
    with edgespec.connect(renumbered_server, drafter="none") as client:
        expected = totals(client).tokens
    with edgespec.connect(renumbered_server, drafter=request.getfixturevalue(kind)) as client:
        coupled = totals(client, mode="lockstep", rule="coupled")
        assert coupled.tokens == totals(client).tokens == expected
        # The greedy reply to this prompt has no control token, which would not reach the drafter as itself.
        weighted = totals(client, "Rivers run down to the sea", mode="lockstep", rule="rejection", temperature=0)
    assert min(coupled.accepted, weighted.accepted) >= len(expected) // 2


@pytest.mark.long
def test_a_mapped_drafter_is_mapped_again_after_a_restart(gguf, renumbered_server, monkeypatch):
    monkeypatch.setattr("edgespec.device.supervisor.RESTART_S", 0)
    with edgespec.connect(renumbered_server, drafter=gguf) as client:
        expected = totals(client).tokens
        supervisor = client._client._engine.supervisor
        killed = supervisor._process
        killed._process.kill()
        while supervisor._process is killed or not supervisor.model_info:
            assert totals(client).tokens == expected
        assert totals(client, mode="lockstep", rule="coupled").accepted >= len(expected) // 2


@pytest.mark.long
def test_a_mapped_drafter_answers_offline_in_its_own_tokens(gguf, renumbered):
    with edgespec.connect(free_address(), drafter=gguf, offline=True) as client:
        expected = totals(client)
    with serving_tiny(renumbered) as server, edgespec.connect(server.address, drafter=gguf, offline=True) as client:
        assert not totals(client).alone
        server.kill()
        server.wait()
        offline = totals(client)
    assert offline.alone and offline.text == expected.text


@pytest.mark.long
def test_a_policy_cannot_leave_the_reply_to_a_mapped_drafter(gguf, renumbered):
    with (
        serving_tiny(renumbered, "--policy=device-only") as server,
        edgespec.connect(server.address, drafter=gguf) as client,
        pytest.raises(edgespec.UsageError, match="has another vocabulary and cannot write it alone; pick"),
    ):
        totals(client)
