"""Quantises a GGUF with llama.cpp's own quantiser, in this process."""

import ctypes
import os
import sys
from pathlib import Path

from edgespec.core.errors import EdgespecError, needs_extra
from edgespec.models.llamacpp.llama import last_error, quiet

with needs_extra("llama"):
    import llama_cpp.llama_cpp as lib


def quantize(source: Path, quant: str, out: Path) -> None:
    """Writes the F16 model `source` to `out`. `quant` is llama.cpp's name for a mix of types, such as Q4_K_M."""
    print(f"quantising to {quant}", file=sys.stderr)
    quiet()
    lib.llama_backend_init()
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{quant}")
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(params)):
        raise EdgespecError(
            f"cannot quantise to {quant}: {last_error()}; check the free disk space and memory, and pull again"
        )
