"""Compiles, checks and loads the native kernel: a ggml back end for products and attention. See docs/reference/kernel.md."""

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

# ggml_private.h describes this version's structs. With another's, the kernel would crash before any check.
_BINDING = "0.3.38"
_SOURCE = Path(__file__).parent
# Without -ffp-contract=off the compiler may round a row differently in tiles of different heights.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fopenmp", "-fPIC", "-fvisibility=hidden")
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Coverage:
    """What llama.cpp has offered the kernel. The difference across loading a model and its context describes them."""

    taken_bytes: int  # Of weights in products that the kernel runs.
    left_bytes: int  # Of weights in products that stock runs.
    # An op is offered several times, so these two only say whether stock runs any.
    left_products: int
    left_attentions: int

    def __sub__(self, before: "Coverage") -> "Coverage":
        return Coverage(*(now - then for now, then in zip(astuple(self), astuple(before), strict=True)))


@dataclass(frozen=True)
class Kernel:
    name: str
    library: ctypes.CDLL

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Models and contexts made inside use the kernel for life. That holds for every thread of the process."""
        self.library.edgespec_attach()
        try:
            yield
        finally:
            self.library.edgespec_detach()

    @contextmanager
    def prune_vocabulary(self, wanted: bytes, columns: int) -> Iterator[None]:
        """Inside, this thread's products of so many columns skip each block of 32 that has a zero in `wanted`."""
        self.library.edgespec_focus(wanted, ctypes.c_int64(columns))
        try:
            yield
        finally:
            self.library.edgespec_focus(None, ctypes.c_int64(0))

    def coverage(self) -> Coverage:
        """Running totals for this thread."""
        totals = (ctypes.c_int64 * 4)()
        self.library.edgespec_coverage(totals)
        return Coverage(*totals)

    def declined(self) -> int:
        """A running count of the products and attentions that this thread offered and the kernel left to stock."""
        totals = self.coverage()
        return totals.left_products + totals.left_attentions


@functools.cache
def load(choice: str) -> Kernel | None:
    """The kernel for "auto" or an instruction set. None stands for stock: chosen, or else explained on stderr, once."""
    if choice == "stock":
        return None
    names = runnable()
    if choice != "auto" and choice not in names:
        raise UsageError(f"there is no kernel '{choice}' for this CPU; pick {', '.join(['auto', *names])} or stock")
    try:
        if not names:
            raise EdgespecError("it needs Linux or Android, on x86-64 with AVX2 or on Arm64 with dot products")
        return _open(names[0] if choice == "auto" else choice)
    except (EdgespecError, OSError) as error:
        print(f"edgespec: using stock llama.cpp, which is slower, in place of the kernel: {error}", file=sys.stderr)
        return None


def _open(name: str) -> Kernel:
    if llama_cpp.__version__ != _BINDING:
        raise EdgespecError(f"it needs llama-cpp-python {_BINDING}, not {llama_cpp.__version__}")
    flags = [*_FLAGS, *INSTRUCTION_SETS[name].flags]
    sources = [path.read_bytes() for path in sorted(_SOURCE.glob("*.[ch]"))]
    key = hashlib.sha256(repr((_BINDING, flags, sources)).encode()).hexdigest()[:16]
    entry = cache_dir() / "kernels" / f"{name}-{key}.so"
    if entry.exists() and not _is_whole(entry):
        entry.unlink(missing_ok=True)
    library = ctypes.CDLL(str(build_once(entry, functools.partial(_compile, flags))))
    library.edgespec_check.restype = ctypes.c_bool
    if not library.edgespec_check():
        raise EdgespecError(f"{entry} disagrees with stock; delete it, and set CC to another compiler")
    return Kernel(name, library)


def _is_whole(library: Path) -> bool:
    """Loading a damaged library can kill the process, so each ends with its own digest."""
    content = library.read_bytes()
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _compile(flags: list[str], scratch: Path) -> Path:
    binding = Path(llama_cpp.__file__).parent
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    # The compiler of a killed process may still be writing, so the name is this process's own.
    output = scratch / f"{os.getpid()}.so"
    # The linker records the libraries' sonames, which resolve to the copies that llama.cpp has loaded.
    command = [*compiler, *flags, "-shared", f"-I{binding.parent / 'include'}", *map(str, sorted(_SOURCE.glob("*.c")))]
    command += [f"-L{binding / 'lib'}", "-lggml", "-lggml-base", "-o", str(output)]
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
