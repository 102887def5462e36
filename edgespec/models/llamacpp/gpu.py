"""Lists the GPUs that llama.cpp can use, works out how many layers fit on them, and advises on one that it cannot."""

import ctypes
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

# The kinds of device, in the order of ggml_backend_dev_type.
_KINDS = ("cpu", "gpu", "integrated gpu")
# Memory left free on each GPU, for the driver and for a step's compute buffers.
RESERVE_BYTES = 1 << 30
# PCI vendor ids.
_NVIDIA = "0x10de"
_AMD = "0x1002"
_INTEL = "0x8086"


class Processor(NamedTuple):
    kind: str
    name: str
    free_bytes: int


def processors() -> list[Processor]:
    """Returns the CPU and the GPUs that this build of llama.cpp sees."""
    llama_cpp.llama_backend_init()
    found = []
    for index in range(ggml_function("ggml_backend_dev_count", ctypes.c_size_t)()):
        device = ctypes.c_void_p(ggml_function("ggml_backend_dev_get", ctypes.c_void_p)(ctypes.c_size_t(index)))
        kind = ggml_function("ggml_backend_dev_type", ctypes.c_int)(device)
        if kind >= len(_KINDS):
            continue
        free_bytes = ctypes.c_size_t()
        total_bytes = ctypes.c_size_t()
        ggml_function("ggml_backend_dev_memory", None)(device, ctypes.byref(free_bytes), ctypes.byref(total_bytes))
        name = ggml_function("ggml_backend_dev_description", ctypes.c_char_p)(device).decode(errors="replace").strip()
        found.append(Processor(_KINDS[kind], name, free_bytes.value))
    return found


def gpus() -> list[Processor]:
    """Returns the GPUs that llama.cpp will use. It takes an integrated GPU only if there is no discrete one."""
    found = processors()
    discrete = [processor for processor in found if processor.kind == "gpu"]
    integrated = [processor for processor in found if processor.kind == "integrated gpu"]
    return discrete or integrated


def spare_bytes(devices: Sequence[Processor]) -> int:
    return sum(max(0, device.free_bytes - RESERVE_BYTES) for device in devices)


def layers_that_fit(devices: Sequence[Processor], layers: int, size_bytes: int) -> int:
    """Returns how many layers to offload. `size_bytes` is the size of the whole model and its KV cache.

    As in llama.cpp, the output head counts as one more layer.
    """
    return min(layers + 1, (layers + 1) * spare_bytes(devices) // size_bytes)


def install_advice(root: Path = Path("/")) -> str | None:
    """Returns how to rebuild llama.cpp for this machine's GPU, or None if it has none. Call it if `gpus` is empty."""
    vendors = {path.read_text().strip() for path in root.glob("sys/class/drm/renderD*/device/vendor")}
    if shutil.which("nvidia-smi") or _NVIDIA in vendors:
        backend, needs = "CUDA", "the CUDA toolkit"
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        backend, needs = "METAL", "Xcode's command line tools"
    elif vendors & {_AMD, _INTEL}:
        backend, needs = "VULKAN", "the Vulkan SDK"
    else:
        return None
    return (
        f"this machine has a GPU that llama.cpp does not see; to use it, install {needs} and run: "
        f"pip install --force-reinstall --no-deps --no-cache-dir -C cmake.define.GGML_{backend}=ON "
        f"llama-cpp-python=={llama_cpp.__version__}"
    )


def ggml_function(symbol: str, return_type: Any) -> Any:
    """Returns a function of the copy of ggml that llama.cpp has loaded."""
    # Windows alone does not look for a symbol in a library's dependencies.
    libraries = map(ctypes.CDLL, ("ggml", "ggml-base")) if sys.platform == "win32" else [llama_cpp.llama_cpp._lib]
    function = next(library[symbol] for library in libraries if hasattr(library, symbol))
    function.restype = return_type
    return function
