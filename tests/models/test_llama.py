"""`Llama` on a real model: its forward pass, its KV cache, and the errors for bad arguments and bad files."""

import gguf
import numpy as np
import pytest

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer

SMALL = {"cache_tokens": 256, "sequences": 4, "batch_rows": 64, "threads": 1}
TOKENS = [504, 3575, 282, 4649, 314]


@pytest.fixture(scope="module")
def path():
    return pull("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")


@pytest.fixture(scope="module")
def loaded(path):
    model = Llama(path, **SMALL)
    yield model
    model.close()


@pytest.fixture
def model(loaded):
    for sequence in range(SMALL["sequences"]):
        loaded.remove(sequence, 0)
    return loaded


def forward(model, tokens, start=0, sequence=0):
    rows = len(tokens)
    return model.decode(tokens, range(start, start + rows), [[sequence]] * rows, [True] * rows).copy()


def test_the_model_knows_the_capital_of_france(model):
    pieces = read_tokenizer(model).vocabulary.pieces
    assert b"".join(pieces[token] for token in TOKENS) == b"The capital of France is"
    assert pieces[forward(model, TOKENS)[-1].argmax()] == b" Paris"
    assert model.vocabulary_size == 49152


def test_metadata_comes_from_the_file(model):
    assert model.metadata("general.architecture") == "llama"
    assert model.metadata("no.such.key") is None


def test_only_flagged_rows_come_back_and_in_order(model):
    every = forward(model, TOKENS)
    some = model.decode(TOKENS, range(5), [[1]] * 5, [False, True, False, False, True])
    assert some.argmax(axis=1).tolist() == every[[1, 4]].argmax(axis=1).tolist()
    assert model.decode(TOKENS, range(5), [[2]] * 5, [False] * 5).shape == (0, model.vocabulary_size)


def test_a_copied_prefix_and_a_rolled_back_sequence_continue_like_the_original(model):
    forward(model, TOKENS[:4])
    expected = forward(model, TOKENS[4:], start=4)
    model.copy(0, 1, 4)
    model.remove(0, 4)
    for sequence in (0, 1):
        np.testing.assert_allclose(forward(model, TOKENS[4:], 4, sequence), expected, atol=1e-3)


@pytest.mark.parametrize(
    "step",
    [
        ([], [], [], []),
        ([1] * 65, range(65), [[0]] * 65, [False] * 65),
        ([1, 2], [0], [[0]], [True]),
        ([-1], [0], [[0]], [True]),
        ([49152], [0], [[0]], [True]),
        ([1], [-1], [[0]], [True]),
        ([1], [2**31], [[0]], [True]),
        ([1], [0], [[]], [True]),
        ([1], [0], [[4]], [True]),
        ([1], [0], [[0, 0]], [True]),
        ([1, 2], [0, 5], [[0], [0]], [True, True]),
    ],
)
def test_a_bad_step_is_an_error_and_the_model_still_works(model, step):
    with pytest.raises(EdgespecError):
        model.decode(*step)
    assert np.isfinite(forward(model, TOKENS)).all()


def test_a_bad_sequence_id_is_an_error(model):
    with pytest.raises(EdgespecError, match="out of range"):
        model.remove(4, 0)
    with pytest.raises(EdgespecError, match="out of range"):
        model.copy(0, -1, 3)


def test_a_full_cache_is_an_error_until_tokens_are_removed(model):
    for start in range(0, 256, 64):
        model.decode([1] * 64, range(start, start + 64), [[0]] * 64, [False] * 64)
    with pytest.raises(EdgespecError, match="cache is full"):
        forward(model, TOKENS, sequence=1)
    model.remove(0, 200)
    assert len(forward(model, TOKENS, sequence=1)) == 5


def test_a_closed_model_is_an_error(path):
    model = Llama(path, **SMALL)
    model.close()
    model.close()
    with pytest.raises(EdgespecError, match="closed"):
        forward(model, TOKENS)


@pytest.mark.parametrize("setting", [{"sequences": 0}, {"sequences": 257}, {"cache_tokens": 0}, {"threads": 0}])
def test_a_bad_setting_is_a_usage_error(path, setting):
    with pytest.raises(UsageError):
        Llama(path, **SMALL | setting)


def refusal(path, kernel="auto"):
    with pytest.raises(UsageError) as caught:
        Llama(path, **SMALL, kernel=kernel)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_missing_file_a_folder_and_another_format_are_usage_errors(tmp_path):
    assert "cannot read" in refusal(tmp_path / "missing.gguf")
    assert "cannot read" in refusal(tmp_path)
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    assert "not a GGUF" in refusal(tmp_path / "page.gguf")


@pytest.mark.parametrize("kernel", ["auto", "stock"])
@pytest.mark.parametrize("length", [4, 20, 100_000, 3_000_000, -1000])
def test_a_truncated_model_is_a_usage_error(path, tmp_path, kernel, length):
    cut = tmp_path / "cut.gguf"
    with path.open("rb") as whole:
        cut.write_bytes(whole.read(length % path.stat().st_size))
    assert "cut short" in refusal(cut, kernel)
    cut.unlink()


def test_a_gguf_that_holds_no_model_is_a_usage_error(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "empty.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "cannot load" in refusal(tmp_path / "empty.gguf")


def test_a_pruned_vocabulary_keeps_the_logits_of_its_blocks_and_skips_the_rest(model):
    prefix = [*range(100, 130), 40_000]
    whole = forward(model, prefix).copy()
    scored = []
    for pruned_for in (prefix, range(20_000, 49_000, 500), ()):
        model.remove(0, 0)
        model.prune_vocabulary(pruned_for)
        logits = forward(model, prefix)
        scored.append(np.flatnonzero((logits == whole).ravel()[-49_152:]).tolist())
    if model.kernel != "stock":
        assert scored[0] == [*range(16_384), *range(40_000, 40_032)]
    assert len(scored[1]) == len(scored[2]) == 49_152
