"""A drafter on ONNX Runtime's QNN provider: a Snapdragon's NPU, or on x86-64 a simulator of it."""

import logging
import platform
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import needs_extra
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.draft_models.backend import Backend
from edgespec.models.drafter import SEQUENCES, DecoderDrafter

with needs_extra("qnn"):
    import onnxruntime_qnn as qnn  # type: ignore[import-untyped]

from edgespec.draft_models.onnx.find import find_static, path_key
from edgespec.draft_models.onnx.layout import PROMPT, SPARE_CELLS, STEP
from edgespec.draft_models.onnx.masked import CacheFull, StaticDecoder
from edgespec.draft_models.onnx.runtime import Session, failing, open_session, ort, session_options
from edgespec.draft_models.onnx.settings import OnnxConfig

# The Snapdragon 8 Gen 3. The simulator refuses these graphs unless it is told which chip to be.
_SIMULATED_SOC = "57"
_ADVICE = "qnn: needs a recent Snapdragon and its NPU driver, and onnx: runs anywhere"


def load(name: str, context: int, threads: int) -> Backend:
    folder = find_static(name)
    settings = OnnxConfig(folder / STEP)
    if simulated := _simulated():
        logging.getLogger("edgespec").warning("there is no NPU, so qnn:%s runs on a simulator, very slowly", name)
    decoder = StaticDecoder(open_graph(folder / STEP), open_graph(folder / PROMPT))
    vocabulary, padding = settings.vocabulary(decoder.vocabulary_size)
    drafter = _FixedCacheDrafter(decoder, min(context, settings.context, decoder.cache_tokens - SPARE_CELLS), padding)
    # A session cannot be closed. It goes with its last reference.
    return Backend(drafter, vocabulary, "QNN, HTP simulator" if simulated else "QNN, HTP (NPU)", lambda: None)


def open_graph(graph: Path) -> Session:
    """Compiles `graph` on first use, and keeps its context binary in the cache."""

    def build(scratch: Path) -> Path:
        compiled = scratch / "context" / graph.name
        compiled.parent.mkdir(exist_ok=True)
        for stale in compiled.parent.iterdir():
            stale.unlink()
        options = _options()
        for key, value in {"enable": "1", "file_path": str(compiled), "embed_mode": "0"}.items():
            options.add_session_config_entry(f"ep.context_{key}", value)
        open_session(graph, options, f"if the export is whole, note that {_ADVICE}")
        return compiled.parent

    chip = platform.machine(), [each.device.device_id for each in _devices()]
    entry = build_once(cache_dir() / "qnn" / path_key([graph], qnn.__version__, chip), build)
    return open_session(entry / graph.name, _options(), f"delete {entry} to compile it again")


class _FixedCacheDrafter:
    """A cache with room for the widest tree would slow every pass. This one starts afresh in the rare overflow."""

    def __init__(self, decoder: StaticDecoder, context: int, padding: Sequence[int]) -> None:
        self.context = context
        self._decoder, self._padding = decoder, padding
        self._drafter = DecoderDrafter(decoder, context, padding)

    def run(self, batch: DraftBatch) -> list[Candidates]:
        try:
            return self._drafter.run(batch)
        except CacheFull:
            for sequence in range(SEQUENCES):
                self._decoder.remove(sequence, 0)
            self._drafter = DecoderDrafter(self._decoder, self.context, self._padding)
            return []


@cache
def _devices() -> list[Any]:
    """The provider lists the CPU where it finds no NPU. The HTP library is then a simulator, or fails."""
    with failing("cannot start the QNN provider", _ADVICE):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
        ours = [each for each in ort.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
        for kind in (ort.OrtHardwareDeviceType.NPU, ort.OrtHardwareDeviceType.CPU):
            if found := [each for each in ours if each.device.type == kind]:
                return found
        raise ValueError("it lists no NPU")


def _simulated() -> bool:
    """Only the x86-64 build of the HTP library is a simulator."""
    return _devices()[0].device.type != ort.OrtHardwareDeviceType.NPU and platform.machine() in ("x86_64", "AMD64")


def _options() -> Any:
    options = session_options(1)
    # Otherwise the CPU takes over whatever QNN cannot run, and nothing says so.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(_devices(), provider | ({"soc_model": _SIMULATED_SOC} if _simulated() else {}))
    return options
