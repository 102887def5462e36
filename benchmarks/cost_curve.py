"""Measures the milliseconds of a forward pass, by the number of rows in its batch.

The column `read` is the time that it takes only to read as many bytes of memory as the model has, which no pass can
beat. Models, kernels and row counts take turns, so every pass has a new shape, as in speculative decoding. Each figure
is the best of several repeats.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgespec.models.llamacpp.llama import Llama

# A batch with more rows than this stands for a prefill, which needs logits for its last row only.
MAX_DECODE_ROWS = 16
# The settings of read.c to try: the number of interleaved streams, and the cache lines to prefetch ahead.
STREAMS = (1, 2, 4, 6, 8)
PREFETCH_LINES = (8, 16, 32)


class LoadedModel(NamedTuple):
    path: Path
    threads: int
    llama: Llama


def time_pass(llama: Llama, start: int, rows: int, logit_rows: int) -> float:
    """Runs `rows` tokens from position `start`, with logits for the last `logit_rows` of them."""
    positions = range(start, start + rows)
    tokens = [100 + position % 1000 for position in positions]
    wants_logits = [row >= rows - logit_rows for row in range(rows)]
    began_at = time.perf_counter()
    llama.decode(tokens, positions, [[0]] * rows, wants_logits)
    return time.perf_counter() - began_at


def compile_reader() -> Callable[..., int]:
    source = Path(__file__).with_name("read.c")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/read.so"
        subprocess.run(["cc", "-O2", "-fopenmp", "-fPIC", "-shared", source, "-o", library], check=True)
        return ctypes.CDLL(library).read_all


def time_read(read_all: Callable[..., int], data: np.ndarray, threads: int) -> float:
    """Returns the time of the fastest way to read `data`."""
    times_s = []
    for streams, prefetch_lines in product(STREAMS, PREFETCH_LINES):
        began_at = time.perf_counter()
        read_all(data.ctypes, ctypes.c_int64(data.nbytes), streams, prefetch_lines, threads)
        times_s.append(time.perf_counter() - began_at)
    return min(times_s)


def load_and_prefill(path: Path, kernel: str, threads: int, context: int, batch_rows: int) -> LoadedModel:
    cache_tokens = context + batch_rows
    llama = Llama(path, kernel=kernel, threads=threads, cache_tokens=cache_tokens, sequences=1, batch_rows=batch_rows)
    for start in range(0, context, batch_rows):
        time_pass(llama, start, min(batch_rows, context - start), logit_rows=0)
    return LoadedModel(path, threads, llama)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="GGUF files")
    add("--kernels", nargs="+", default=["stock", "auto"], help="default: %(default)s")
    add("--rows", nargs="+", type=int, default=[1, 2, 3, 4, 6, 8, 16, 32, 128], help="default: %(default)s")
    add("--context", type=int, default=192, help="the tokens already in the KV cache (default: %(default)s)")
    add("--threads", nargs="+", type=int, default=[1], help="default: %(default)s")
    add("--repeats", type=int, default=7, help="default: %(default)s")
    arguments = parser.parse_args()

    context = arguments.context
    batch_rows = max(64, *arguments.rows)
    read_all = compile_reader()
    buffers = {path: np.ones(path.stat().st_size, np.uint8) for path in arguments.models}
    models = [
        load_and_prefill(path, kernel, threads, context, batch_rows)
        for path, kernel, threads in product(arguments.models, arguments.kernels, arguments.threads)
    ]

    reads_s = defaultdict(list)
    passes_s = defaultdict(list)
    for _ in range(arguments.repeats):
        for path, threads, llama in models:
            reads_s[path, threads].append(time_read(read_all, buffers[path], threads))
            # Stock's first pass after a pause is slower, and would count against the first column.
            time_pass(llama, context, 1, logit_rows=1)
            llama.remove(0, context)
            for rows in arguments.rows:
                logit_rows = rows if rows <= MAX_DECODE_ROWS else 1
                passes_s[llama, rows].append(time_pass(llama, context, rows, logit_rows))
                llama.remove(0, context)

    print(f"{'kernel':12}" + "".join(f"{title:>8}" for title in ("threads", "read", *arguments.rows)))
    for path, threads, llama in models:
        columns = [reads_s[path, threads], *(passes_s[llama, rows] for rows in arguments.rows)]
        print(f"{llama.kernel:12}{threads:8}" + "".join(f"{1000 * min(times_s):8.1f}" for times_s in columns), path)


if __name__ == "__main__":
    main()
