"""Sets ONNX Runtime up for a device on a battery: no telemetry, no idle spinning, and errors of one line."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgespec.core.errors import EdgespecError, UsageError, needs_extra

# The library reads this as it loads, so it must be set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with needs_extra("onnx"):
    import onnxruntime as ort  # type: ignore[import-untyped]

__all__ = ["ort"]

ort.disable_telemetry_events()
# Log only fatal errors. The others are raised as exceptions too.
ort.set_default_logger_severity(4)

DAMAGED_ADVICE = (
    "give a whole ONNX model with its data files, or if it is in the cache, delete its folder and pull again"
)

Session = Any


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Worker threads spin within a pass, and sleep between passes.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory patterns would store a plan for each length of the KV cache, and never use one twice.
    options.enable_mem_pattern = False
    return options


def open_session(path: Path, options: Any, advice: str = DAMAGED_ADVICE) -> Session:
    """Loads a graph. It runs on the CPU, unless `options` holds another provider."""
    providers = None if options.has_providers() else ["CPUExecutionProvider"]
    with as_usage_error(f"cannot load {path}", advice):
        return ort.InferenceSession(path, options, providers, enable_fallback=False)


@contextmanager
def as_usage_error(what: str, advice: str) -> Iterator[None]:
    """Turns any error from ONNX Runtime into a UsageError that reads "WHAT: CAUSE; ADVICE"."""
    try:
        yield
    except EdgespecError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        cause = " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ").rstrip(".")
        raise UsageError(f"{what}: {cause[:400]}; {advice}") from error


def bind_in_place(binding: Any, past: str, present: str, tensor: NDArray[Any]) -> None:
    """Binds `tensor` as both the input `past` and the output `present`. The caller must keep it alive."""
    memory = ("cpu", 0, tensor.dtype, tensor.shape, tensor.ctypes.data)
    binding.bind_input(past, *memory)
    binding.bind_output(present, *memory)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns zeros that take memory only where they are written.

    `np.zeros` asks for huge pages, so the first token of each head would make nearly the whole KV cache resident.
    """
    return np.frombuffer(mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
