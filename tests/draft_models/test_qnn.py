"""The QNN drafter, on whatever the provider finds: on x86-64, the HTP simulator."""

import platform
import re

import onnx
import pytest

from edgespec.core.errors import UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.draft_models.onnx.masked import StaticDecoder
from edgespec.draft_models.onnx.runtime import open_session, session_options
from tests.draft_models.onnx_models import exported, tiny_qwen
from tests.lora.adapters import merged, peft_adapter, save
from tests.models.reference import reference_logits, relative_error

pytest.importorskip("onnxruntime_qnn")
from edgespec.draft_models import qnn

SHORT = {"max_position_embeddings": 128, "num_hidden_layers": 1}
TOKENS = list(b"A decoder on a simulated NPU")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))


def on_cpu(path):
    return open_session(path, session_options(1))


def decoder(folder, open_graph):
    return StaticDecoder(open_graph(folder / "step.onnx"), open_graph(folder / "prompt.onnx"))


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        (tiny_qwen(2, **SHORT), "int4"),
        pytest.param(tiny_qwen(3, head_dim=32, **SHORT), "int8", marks=[pytest.mark.long, pytest.mark.timeout(600)]),
    ],
)
def test_a_whole_decoder_matches_the_cpu_provider(tmp_path, model, precision):
    folder = exported(model, tmp_path, precision)
    rows = len(TOKENS)
    step = TOKENS, range(rows), [[0]] * rows, [row >= rows - 6 for row in range(rows)]
    found, expected = (decoder(folder, each).decode(*step) for each in (qnn.open_graph, on_cpu))
    # The CPU rounds activations to int8, and the HTP to float16.
    assert 0 < relative_error(found, expected) < 0.05


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there may be a real NPU")
def test_the_simulator_is_named_and_a_second_load_compiles_nothing(tmp_path, caplog):
    folder = exported(tiny_qwen(2, **SHORT), tmp_path)
    assert qnn.load(str(folder), 64, 1).runs_on == "QNN, HTP simulator"
    assert "simulator" in caplog.text
    (folder / "weights.data").unlink()
    assert qnn.load(str(folder), 64, 1).drafter.run(DraftBatch((1, 2), ((),), 1, 272, 8))
    binaries = list(tmp_path.glob("cache/qnn/*/*.bin"))
    assert len(binaries) == 2
    for binary in binaries:
        binary.write_bytes(bytes(binary.stat().st_size))
    with pytest.raises(UsageError, match=r"delete .* to compile it again"):
        qnn.load(str(folder), 64, 1)


def test_the_npus_clocks_are_raised_for_each_pass_and_lowered_after_it(tmp_path, monkeypatch, capfd):
    """The provider's own log shows what it asks of the NPU."""

    def verbose_options(threads):
        options = session_options(threads)
        options.log_severity_level = 0
        return options

    monkeypatch.setattr(qnn, "session_options", verbose_options)
    drafter = qnn.load(str(exported(tiny_qwen(2, **SHORT), tmp_path)), 64, 1).drafter
    for token in (1, 2):
        drafter.run(DraftBatch((token,), ((),), 1, 272, 8))
    modes = re.findall(r"Updating htp performance mode to: (\w+)", capfd.readouterr().err)
    assert modes == ["sustained_high_performance", "low_power_saver"] * 2


@pytest.mark.long
@pytest.mark.timeout(600)
def test_one_compiled_graph_gives_the_logits_of_each_adapters_merged_weights(tmp_path):
    model = tiny_qwen(2, max_position_embeddings=128)
    adapters = {"legal": peft_adapter(1, model=model), "poet": peft_adapter(2, rank=4, model=model)}
    loras = {name: save(adapter, tmp_path / name) for name, adapter in adapters.items()}
    drafter = qnn.load(str(exported(model, tmp_path)), 64, 1, loras).drafter
    for lora in "legal", "", "poet":
        (found,) = drafter.run(DraftBatch(tuple(TOKENS), ((),), 256, 256, 64, lora=lora))
        weights = merged(adapters[lora], model=model) if lora else model
        assert relative_error(found.logits, reference_logits(weights, TOKENS)[-1, :256]) < 0.06
    assert len(list(tmp_path.glob("cache/qnn/*/*.bin"))) == 2


def test_a_graph_that_needs_the_cpu_is_refused(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[2, 2] x) => (float y) {a = Relu(x) y = Det(a)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "mixed.onnx")
    assert on_cpu(tmp_path / "mixed.onnx")
    with pytest.raises(UsageError, match="fallback to CPU EP has been explicitly disabled"):
        qnn.open_graph(tmp_path / "mixed.onnx")


@pytest.mark.parametrize("lora", ["", "legal"])
def test_drafting_goes_on_after_a_tree_overflows_the_cache(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(qnn, "open_graph", on_cpu)
    model = tiny_qwen(2, **SHORT)
    loras = {lora: save(peft_adapter(model=model), tmp_path / lora)} if lora else {}
    drafter = qnn.load(str(exported(model, tmp_path)), 64, 1, loras).drafter
    wide_tree = tuple((first,) * 60 for first in range(8))
    assert not drafter.run(DraftBatch(tuple(TOKENS), wide_tree, 1, 256, 64, lora=lora))
    # An adapter that was in use at the overflow must not stay in use.
    (found,) = drafter.run(DraftBatch(tuple(TOKENS), ((1,),), 256, 256, 64))
    assert relative_error(found.logits, reference_logits(model, [*TOKENS, 1])[-1, :256]) < 0.06
