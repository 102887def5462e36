"""Gives back the memory that Python and the C library keep after it has been freed.

Neither leaks, but left alone they make the daemon's size creep up (docs/reference/load.md has the figures):

- Only a full garbage collection empties Python's free lists of tuples, and frees the cycles that have outlived a call.
  The daemon makes so few lasting objects that Python starts one only every few thousand calls.
- glibc returns free pages only from the top of each thread's heap. gRPC's connections, and the tokenizer on a large
  prompt, leave free pages below blocks that live on.
"""

import asyncio
import ctypes
import gc
import platform

_PERIOD_S = 10.0
# Other C libraries have no `malloc_trim`.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


async def release_memory_forever() -> None:
    while True:
        await asyncio.sleep(_PERIOD_S)
        # This is quick, because assembly.py has frozen all that was loaded at the start.
        gc.collect()
        if _GLIBC:
            await asyncio.to_thread(_GLIBC.malloc_trim, ctypes.c_size_t(0))
