"""The instruction sets that the kernel is written for, and which of them this machine has."""

import ctypes
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


@dataclass(frozen=True)
class InstructionSet:
    features: tuple[str, ...]
    flags: tuple[str, ...]


def _x86(*features: str) -> InstructionSet:
    return InstructionSet(features, tuple(f"-m{feature}" for feature in features))


_AVX2 = ("avx2", "fma", "f16c", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Fastest first.
INSTRUCTION_SETS = {
    "avx512-vnni": _x86(*_AVX512, "avx512vnni"),
    "avx512": _x86(*_AVX512),
    "avx2": _x86(*_AVX2),
    "neon-dotprod": InstructionSet(("asimddp",), ("-march=armv8.2-a+dotprod",)),
}


def runnable() -> list[str]:
    """The instruction sets that this CPU has, fastest first."""
    features = _features()
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed.features)]


def _features() -> set[str]:
    if sys.platform not in ("linux", "android") or sys.maxsize < 2**32:
        return set()
    if platform.machine() == "aarch64":
        # Android may keep an app out of /proc.
        return {"asimddp"} if _hardware_capabilities() & _HWCAP_ASIMDDP else set()
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return set(next((line for line in lines if line.startswith("flags")), "").replace("_", "").split())
    except OSError:
        return set()


def _hardware_capabilities() -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(ctypes.c_ulong(_AT_HWCAP)))
