"""The machine that a benchmark runs on: its cores, its CPU's name, and the CPU time and memory of its processes."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_MAX_DEFAULT_THREADS = 16


def cores() -> list[int]:
    """Returns the cores that this thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_for(allowed: Sequence[int]) -> int:
    """Returns the threads that a server gets on the `allowed` cores, whether it is the daemon or a peer."""
    return min(_MAX_DEFAULT_THREADS, len(allowed))


@contextmanager
def pinned(allowed: Sequence[int]) -> Iterator[None]:
    """Keeps this thread on the `allowed` cores during the block, on systems that have CPU affinity.

    Threads and processes that start inside the block stay on those cores for good.
    """
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    previous = cores()
    os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous)


def cpu_name() -> str:
    name = _proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    family = _proc_field("/proc/cpuinfo", "cpu family")
    return f"{name} (family {family})" if family else name


def process_cpu_s(pid: int) -> float:
    """Returns the CPU time that the process has used so far, without that of its children."""
    import psutil  # It is part of the server extra, and every command imports this module.

    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def anonymous_memory_bytes(pid: int) -> int:
    """Returns the resident size without file-backed pages, which come and go with the rest of the machine's needs."""
    import psutil

    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def peak_memory_bytes(pid: int) -> int:
    """Returns the largest resident size that the process has had, or 0 on systems other than Linux."""
    kilobytes = _proc_field(f"/proc/{pid}/status", "VmHWM").removesuffix("kB")
    return 1024 * int(kilobytes) if kilobytes else 0


def _proc_field(path: str, name: str) -> str:
    """Returns the value on a `name: value` line of a file in /proc, or "" if there is no such file or line."""
    if not Path(path).exists():
        return ""
    match = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return match[1] if match else ""
