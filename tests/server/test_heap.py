"""The daemon gives back the memory that has been freed."""

import platform
import subprocess
import sys

import pytest

# It runs in a process of its own, whose heap no other test has shaped.
SCRIPT = """
import asyncio, gc, psutil
from edgespec.server import heap

async def main():
    gc.disable()
    # These are too large for Python's allocator, and too small to get a mapping each.
    blocks = [bytes([1]) * 50_000 for _ in range(1000)]
    survivors = blocks[::20]
    blocks.append(blocks)
    del blocks
    before = psutil.Process().memory_info().rss
    heap._PERIOD_S = 0.01
    task = asyncio.create_task(heap.release_memory_forever())
    while psutil.Process().memory_info().rss > before - 40e6:
        await asyncio.sleep(0.01)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be asked to trim its heap")
def test_memory_in_a_cycle_and_between_lasting_blocks_goes_back_to_the_system():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=60).returncode == 0
