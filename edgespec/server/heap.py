"""Returns the C heap's free pages to the system.

glibc does that by itself only at the top of each thread's heap. gRPC's connections, and the tokenizer on a large
prompt, leave free pages below blocks that live on. The daemon's size would then creep up to the sum of those peaks.
"""

import ctypes
import platform

# Other C libraries have no `malloc_trim`.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(0))
