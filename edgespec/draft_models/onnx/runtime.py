"""ONNX Runtime, set up for a battery: no telemetry, no idle spinning, and failures as one-line errors."""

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

# It is read when the library loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
with needs_extra("onnx"):
    import onnxruntime as ort  # type: ignore[import-untyped]

__all__ = ["ort"]

ort.disable_telemetry_events()
# Every failure is also raised.
ort.set_default_logger_severity(4)

_DAMAGED = "give a whole ONNX model with its data files, or if it is in the cache, delete its folder and pull again"

Session = Any


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Workers spin within a pass, and sleep between passes.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It would keep a plan for each cache length, and never use one twice.
    options.enable_mem_pattern = False
    return options


def open_session(path: Path, options: Any, advice: str = _DAMAGED) -> Session:
    """Runs on the CPU, unless `options` holds another provider."""
    providers = None if options.has_providers() else ["CPUExecutionProvider"]
    with failing(f"cannot load {path}", advice):
        return ort.InferenceSession(path, options, providers, enable_fallback=False)


@contextmanager
def failing(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except EdgespecError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        cause = " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ").rstrip(".")
        raise UsageError(f"{what}: {cause[:400]}; {advice}") from error


def bind_in_place(binding: Any, past: str, present: str, tensor: NDArray[Any]) -> None:
    """The caller keeps `tensor` alive."""
    memory = "cpu", 0, tensor.dtype, tensor.shape, tensor.ctypes.data
    binding.bind_input(past, *memory)
    binding.bind_output(present, *memory)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Takes memory only where it is written. numpy's own would ask for huge pages, and so take nearly all of it."""
    return np.frombuffer(mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
