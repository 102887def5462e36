"""The CPU kernel: a ggml backend whose matmuls and attention make extra rows cheap, and are batch-invariant.

This module compiles, checks and loads the C files beside it. docs/reference/kernel.md lists the supported types, and
has the measurements.

Theory of operation

Decode is bound by memory. A forward pass reads every weight, and for one row it does only one multiply-add with each.
Most of the time goes in waiting for memory, so a few more rows should cost little. Speculative decoding depends on
that, because each drafted token is one more row. In stock llama.cpp, each row of a small batch adds much of the cost
of the first. The kernel reads each weight from memory once, and uses it for all rows.

Packed weights (format.h, format.c, weights.c). At load, the quantised weights are repacked into panels of a few output
columns. A panel is interleaved so that each SIMD lane follows one column, and no sum has to cross lanes. The values do
not change, and the packed copy replaces llama.cpp's own.

Tiles (matmul.c, experts.c). Activations are quantised to 8 bits, and their rows are split into tiles of up to four, or
six with AVX-512. The inner loop multiplies one panel by one tile. It unpacks each weight once for the whole tile, and
keeps the accumulators in registers. Further tiles find the panel in the CPU's cache.

Prefetch. A matrix is stored as several arrays that are read side by side, because one core reads several streams faster
than one. The inner loop prefetches ahead in each of them, so that the arithmetic overlaps the wait for memory.

Batch invariance (matmul.c, attention.c). Floating-point addition is not associative, and stock llama.cpp's order of
summation depends on the batch. So a drafted row would change the logits of the others, and sometimes the text. Here a
matmul's output is a sum of exact integer dots, in an order that depends on neither the tile nor the thread. Attention
sums in fixed point, so the order of the KV cache does not matter either. A row's logits are the same bits in any batch.

Threads (team.c). The threads take an op's work from each other, and the leader waits only for work that is under way.
So a thread that loses its core to something else does not hold up every op of the pass.

Plugging into ggml (backend.c, ggml_private.h). llama.cpp is not patched. While a model loads, the kernel is registered
as an accelerator device. llama.cpp offers it each weight and each op. It accepts the MUL_MAT, MUL_MAT_ID, GET_ROWS and
FLASH_ATTN_EXT ops that it supports, and the small ops between them (row_ops.c). ggml's scheduler leaves the rest to the
CPU backend, which we call stock. If any matmul or attention falls back to stock, the model still runs, but is not
batch-invariant.

A vision encoder (encoder.c) is loaded by another library, which gives the kernel no say in where its weights go. So the
kernel makes a packed copy of each when it is first used.

target.h and simd.h hold all that depends on the instruction set. check.c compares each op with stock at every load.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import EdgespecError, UsageError, needs_extra
from edgespec.models.llamacpp.kernel.cpu import INSTRUCTION_SETS, runnable

with needs_extra("llama"):
    import llama_cpp

__all__ = ["Coverage", "Kernel", "load", "runnable"]

# ggml_private.h describes the structs of this version. With another, the kernel could crash before its self-check.
_BINDING_VERSION = "0.3.38"
_SOURCE_FOLDER = Path(__file__).parent
# Without -ffp-contract=off, the compiler may fuse operations, and so round a row, differently for each tile height.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fopenmp", "-fPIC", "-fvisibility=hidden")
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Coverage:
    """Running totals of the work that the kernel accepted, and of the work that fell back to stock.

    To describe one model, subtract the totals before it and its context were made from the totals after.
    """

    # Bytes of matmul weights.
    kernel_bytes: int = 0
    stock_bytes: int = 0
    # llama.cpp offers an op several times, so all that these two tell is whether any op fell back.
    stock_matmuls: int = 0
    stock_attentions: int = 0

    def __sub__(self, before: "Coverage") -> "Coverage":
        return Coverage(*(now - then for now, then in zip(astuple(self), astuple(before), strict=True)))


@dataclass(frozen=True)
class Kernel:
    """A loaded build of the kernel. `name` is its instruction set."""

    name: str
    library: ctypes.CDLL

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Models and contexts that any thread creates inside this block use the kernel for as long as they live."""
        self.library.edgespec_attach()
        try:
            yield
        finally:
            self.library.edgespec_detach()

    @contextmanager
    def prune_vocabulary(self, active_blocks: bytes, columns: int) -> Iterator[None]:
        """Inside this block, this thread's matmuls with exactly `columns` outputs compute only some of them.

        `active_blocks` has a byte for each block of 32 columns. A block whose byte is zero is skipped.
        """
        self.library.edgespec_prune_vocabulary(active_blocks, ctypes.c_int64(columns))
        try:
            yield
        finally:
            self.library.edgespec_prune_vocabulary(None, ctypes.c_int64(0))

    def decode(self, context: int, batch: llama_cpp.llama_batch, threads: int) -> int:
        """Calls llama_decode with one team of threads for the whole pass. Whatever is left to stock gets one thread."""
        status: int = self.library.edgespec_decode(
            llama_cpp.llama_decode, ctypes.c_void_p(context), ctypes.byref(batch), threads
        )
        return status

    def encoder_device(self, threads: int) -> int:
        """Returns the device to give `mtmd`. The next backend that is opened on it gets `threads` threads."""
        self.library.edgespec_encoder_device.restype = ctypes.c_void_p
        device: int = self.library.edgespec_encoder_device(threads)
        return device

    def coverage(self) -> Coverage:
        """Returns the running totals of this thread."""
        totals = (ctypes.c_int64 * 4)()
        self.library.edgespec_coverage(totals)
        return Coverage(*totals)


@functools.cache
def load(choice: str) -> Kernel | None:
    """Returns the kernel for `choice`, which is "auto", "stock" or an instruction set. It is compiled on first use.

    None means stock llama.cpp. If that is because the kernel cannot run here, the reason is printed once on stderr.
    """
    if choice == "stock":
        return None
    names = runnable()
    if choice != "auto" and choice not in names:
        raise UsageError(f"there is no kernel '{choice}' for this CPU; pick {', '.join(['auto', *names])} or stock")
    try:
        if not names:
            raise EdgespecError("it needs Linux or Android, on x86-64 with AVX2 or on Arm64 with dot products")
        return _load_build(names[0] if choice == "auto" else choice)
    except (EdgespecError, OSError) as error:
        print(f"edgespec: using stock llama.cpp, which is slower, in place of the kernel: {error}", file=sys.stderr)
        return None


def _load_build(name: str) -> Kernel:
    if llama_cpp.__version__ != _BINDING_VERSION:
        raise EdgespecError(f"it needs llama-cpp-python {_BINDING_VERSION}, not {llama_cpp.__version__}")
    flags = [*_FLAGS, *INSTRUCTION_SETS[name].flags]
    sources = [path.read_bytes() for path in sorted(_SOURCE_FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr((_BINDING_VERSION, flags, sources)).encode()).hexdigest()[:16]
    library_path = cache_dir() / "kernels" / f"{name}-{key}.so"
    if library_path.exists() and not _is_intact(library_path):
        library_path.unlink(missing_ok=True)
    library = ctypes.CDLL(str(build_once(library_path, functools.partial(_compile, flags))))
    library.edgespec_check.restype = ctypes.c_bool
    if not library.edgespec_check():
        raise EdgespecError(f"{library_path} disagrees with stock; delete it, and set CC to another compiler")
    return Kernel(name, library)


def _is_intact(library: Path) -> bool:
    """Checks the digest that `_compile` appends to a library. Loading a damaged one could kill the process."""
    content = library.read_bytes()
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _compile(flags: list[str], scratch: Path) -> Path:
    binding = Path(llama_cpp.__file__).parent
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    # The compiler of a killed process may still be writing here, so each process uses its own file name.
    output = scratch / f"{os.getpid()}.so"
    sources = [str(path) for path in sorted(_SOURCE_FOLDER.glob("*.c"))]
    # The linker records the libraries' sonames, which resolve to the copies that llama.cpp has loaded.
    libraries = [f"-L{binding / 'lib'}", "-lggml", "-lggml-base"]
    command = [*compiler, *flags, "-shared", f"-I{binding.parent / 'include'}", *sources, *libraries, "-o", str(output)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise EdgespecError(f"cannot run {compiler[0]}: {error.strerror}; install gcc, or set CC") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise EdgespecError(f"{compiler[0]} failed: {cause}")
    content = output.read_bytes()
    output.write_bytes(content + hashlib.sha256(content).digest())
    return output
