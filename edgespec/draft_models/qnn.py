"""A draft model on ONNX Runtime's QNN provider. It runs on a Snapdragon's NPU (the HTP), or on x86-64 a simulator."""

import logging
import platform
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import needs_extra
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.draft_models.backend import Backend
from edgespec.models.drafter import SEQUENCES, DecoderDrafter

with needs_extra("qnn"):
    import onnxruntime_qnn as qnn  # type: ignore[import-untyped]

from edgespec.draft_models.onnx.config import OnnxConfig
from edgespec.draft_models.onnx.find import find_lora_graph, find_static, path_key
from edgespec.draft_models.onnx.layout import DECODE_GRAPH, PREFILL_GRAPH, STATIC_DRAFT_TOKENS
from edgespec.draft_models.onnx.masked import CacheFull, StaticDecoder
from edgespec.draft_models.onnx.runtime import Session, as_usage_error, open_session, ort, session_options

# The Snapdragon 8 Gen 3. The simulator refuses these graphs unless it is told which chip to simulate.
_SIMULATED_SOC = "57"
_ADVICE = "qnn: needs a recent Snapdragon and its NPU driver, and onnx: runs anywhere"


def load(name: str, context: int, threads: int, loras: Mapping[str, Path] = {}) -> Backend:
    folder = find_static(name)
    config = OnnxConfig(folder / DECODE_GRAPH)
    runs_on = "QNN, HTP (NPU)"
    if _is_simulator():
        runs_on = "QNN, HTP simulator"
        logging.getLogger("edgespec").warning("there is no NPU, so qnn:%s runs on a simulator, very slowly", name)
    graphs = (folder / DECODE_GRAPH, folder / PREFILL_GRAPH)
    decode_session, prefill_session = (open_graph(find_lora_graph(graph) if loras else graph) for graph in graphs)
    decoder = StaticDecoder(decode_session, prefill_session, _run_options(), loras)
    vocabulary, padding, start = config.read_tokens(decoder.vocabulary_size)
    context = min(context, config.context, decoder.cache_tokens - STATIC_DRAFT_TOKENS)
    drafter = _FixedCacheDrafter(decoder, context, padding, loras)
    # A session has no close method. It is freed with its last reference.
    return Backend(drafter, vocabulary, runs_on, close=lambda: None, start=start)


def open_graph(graph: Path) -> Session:
    """Opens `graph` on QNN. The first use compiles it to a context binary, which is kept in edgespec's cache."""

    def compile_graph(scratch: Path) -> Path:
        compiled = scratch / "context" / graph.name
        compiled.parent.mkdir(exist_ok=True)
        for stale in compiled.parent.iterdir():
            stale.unlink()
        options = _options()
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(compiled))
        options.add_session_config_entry("ep.context_embed_mode", "0")
        open_session(graph, options, f"if the export is whole, note that {_ADVICE}")
        return compiled.parent

    chip = (platform.machine(), [ep_device.device.device_id for ep_device in _devices()])
    entry = build_once(cache_dir() / "qnn" / path_key([graph], qnn.__version__, chip), compile_graph)
    return open_session(entry / graph.name, _options(), f"delete {entry} to compile it again")


class _FixedCacheDrafter:
    """A `DecoderDrafter` that survives a full KV cache, by emptying it and prefilling again.

    A static graph attends over its whole cache, so room for the widest tree would slow every pass. Overflows are rare.
    """

    def __init__(self, decoder: StaticDecoder, context: int, padding: Sequence[int], loras: Collection[str]) -> None:
        self.context = context
        self._decoder = decoder
        self._new_drafter = partial(DecoderDrafter, decoder, context, padding, loras=loras)
        self._drafter = self._new_drafter()

    def run(self, batch: DraftBatch) -> list[Candidates]:
        try:
            return self._drafter.run(batch)
        except CacheFull:
            for sequence in range(SEQUENCES):
                self._decoder.remove(sequence, 0)
            self._drafter = self._new_drafter()
            return []


@cache
def _devices() -> list[Any]:
    """Registers the QNN provider, and returns its NPUs.

    Where the provider finds none, it lists the CPU instead. The HTP library is then a simulator, or fails to start.
    """
    with as_usage_error("cannot start the QNN provider", _ADVICE):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
        qnn_devices = [ep_device for ep_device in ort.get_ep_devices() if ep_device.ep_name == qnn.get_ep_name()]
        for kind in (ort.OrtHardwareDeviceType.NPU, ort.OrtHardwareDeviceType.CPU):
            found = [ep_device for ep_device in qnn_devices if ep_device.device.type == kind]
            if found:
                return found
        raise ValueError("it lists no NPU")


def _is_simulator() -> bool:
    """Only the x86-64 build of the HTP library is a simulator."""
    return _devices()[0].device.type != ort.OrtHardwareDeviceType.NPU and platform.machine() in ("x86_64", "AMD64")


def _options() -> Any:
    options = session_options(1)
    # Without this, the CPU provider would silently take over any op that QNN cannot run.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    if _is_simulator():
        provider["soc_model"] = _SIMULATED_SOC
    options.add_provider_for_devices(_devices(), provider)
    return options


def _run_options() -> Any:
    """Raises the NPU's clocks for each pass. Set on the session, the mode would last between replies too."""
    options = ort.RunOptions()
    # The mode "burst" also has the CPU poll for the result, and a reply's passes follow each other for many seconds.
    options.add_run_config_entry("qnn.htp_perf_mode", "sustained_high_performance")
    options.add_run_config_entry("qnn.htp_perf_mode_post_run", "low_power_saver")
    return options
