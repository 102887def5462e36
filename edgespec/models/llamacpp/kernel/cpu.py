"""The instruction sets that the kernel is written for, and which of them this machine has."""

import ctypes
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

# From Linux's auxv.h and asm/hwcap.h. ASIMDDP is Arm's dot-product extension.
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


@dataclass(frozen=True)
class InstructionSet:
    """The CPU features that one build of the kernel needs, and the compiler flags that enable them."""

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
    """Returns the instruction sets that this CPU has, fastest first."""
    features = _features()
    return [name for name, build in INSTRUCTION_SETS.items() if features.issuperset(build.features)]


def _features() -> set[str]:
    is_64_bit = sys.maxsize >= 2**32
    if sys.platform not in ("linux", "android") or not is_64_bit:
        return set()
    if platform.machine() == "aarch64":
        # Android may deny an app access to /proc.
        return {"asimddp"} if _hardware_capabilities() & _HWCAP_ASIMDDP else set()
    try:
        with Path("/proc/cpuinfo").open() as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
    except OSError:
        return set()
    # Linux writes avx512_vnni where the compiler writes avx512vnni.
    return set(flags.replace("_", "").split())


def _hardware_capabilities() -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(ctypes.c_ulong(_AT_HWCAP)))
