"""Runs a function on a thread with a large stack.

llama.cpp's tokenizer and llguidance's schema compiler can recurse as deep as their input is long. If native code
overflows its stack, the whole process dies.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_MAX_WINDOWS_MB = 255
# The stack size is a setting of the whole process, which each thread reads as it starts.
_stack_size_lock = threading.Lock()


def on_deep_stack(work: Callable[[], _T], megabytes: int) -> _T:
    """Returns `work()`. Only the part of the stack that it uses takes memory, and only until it returns."""
    if sys.platform == "win32":
        megabytes = min(megabytes, _MAX_WINDOWS_MB)
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            usual_size = threading.stack_size(megabytes << 20)
            try:
                future = executor.submit(work)
            finally:
                threading.stack_size(usual_size)
        return future.result()
