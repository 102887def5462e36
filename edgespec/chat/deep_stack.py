"""Room for native code that recurses as deep as its input is long. A stack that overflows kills the process."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_MAX_WINDOWS_MB = 255
# The size is a setting of the whole process, which a thread reads as it starts.
_starting = threading.Lock()


def on_deep_stack(work: Callable[[], _T], megabytes: int) -> _T:
    """Only the part of the stack that is used takes memory, and only until `work` returns."""
    with ThreadPoolExecutor(1) as thread:
        with _starting:
            usual = threading.stack_size(
                (min(megabytes, _MAX_WINDOWS_MB) if sys.platform == "win32" else megabytes) << 20
            )
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
