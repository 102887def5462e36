"""The GPUs that llama.cpp can use, how much of a model fits on them, and how to reach one that it cannot use."""

import ctypes
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

# In the order of ggml's enum.
_KINDS = ("cpu", "gpu", "integrated gpu")
# Left on each GPU, for the driver and for a step's intermediate results.
RESERVE_BYTES = 1 << 30


class Processor(NamedTuple):
    kind: str
    name: str
    free_bytes: int


def processors() -> list[Processor]:
    llama_cpp.llama_backend_init()
    found = []
    for index in range(_ggml("dev_count", ctypes.c_size_t)()):
        device = ctypes.c_void_p(_ggml("dev_get", ctypes.c_void_p)(ctypes.c_size_t(index)))
        if (kind := _ggml("dev_type", ctypes.c_int)(device)) < len(_KINDS):
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            _ggml("dev_memory", None)(device, ctypes.byref(free), ctypes.byref(total))
            name = _ggml("dev_description", ctypes.c_char_p)(device).decode(errors="replace").strip()
            found.append(Processor(_KINDS[kind], name, free.value))
    return found


def gpus() -> list[Processor]:
    """As llama.cpp chooses: an integrated one only if there is no other."""
    found = processors()
    return [each for each in found if each.kind == "gpu"] or [each for each in found if each.kind == "integrated gpu"]


def spare_bytes(devices: Sequence[Processor]) -> int:
    return sum(max(0, each.free_bytes - RESERVE_BYTES) for each in devices)


def layers_that_fit(devices: Sequence[Processor], layers: int, size_bytes: int) -> int:
    """Of `layers` and the head, which take `size_bytes` together with their cache."""
    return min(layers + 1, (layers + 1) * spare_bytes(devices) // size_bytes)


def install_advice(root: Path = Path("/")) -> str | None:
    """For a machine that has a GPU which this build of llama.cpp does not see."""
    vendors = {path.read_text().strip() for path in root.glob("sys/class/drm/renderD*/device/vendor")}
    if shutil.which("nvidia-smi") or "0x10de" in vendors:
        backend, needs = "CUDA", "the CUDA toolkit"
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        backend, needs = "METAL", "Xcode's command line tools"
    elif vendors & {"0x1002", "0x8086"}:
        backend, needs = "VULKAN", "the Vulkan SDK"
    else:
        return None
    return (
        f"this machine has a GPU that llama.cpp does not see; to use it, install {needs} and run: "
        f"pip install --force-reinstall --no-deps --no-cache-dir -C cmake.define.GGML_{backend}=ON "
        f"llama-cpp-python=={llama_cpp.__version__}"
    )


def _ggml(name: str, returns: Any) -> Any:
    """From the copies of ggml that llama.cpp has loaded. Only Windows does not search a library's dependencies."""
    libraries = map(ctypes.CDLL, ("ggml", "ggml-base")) if sys.platform == "win32" else [llama_cpp.llama_cpp._lib]
    function = next(each[f"ggml_backend_{name}"] for each in libraries if hasattr(each, f"ggml_backend_{name}"))
    function.restype = returns
    return function
