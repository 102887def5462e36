"""Prints the milliseconds that a forward pass takes, by rows, and that only reading as many bytes as the file takes.

Files, kernels and row counts take turns, so every pass has a new shape, as in speculation. The best of each is kept.
"""

import argparse
import ctypes
import math
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from edgespec.models.llamacpp.llama import Llama


def run(model, start, rows, outputs):
    positions = range(start, start + rows)
    flags = [row >= rows - outputs for row in range(rows)]
    began = time.perf_counter()
    model.decode([100 + position % 1000 for position in positions], positions, [[0]] * rows, flags)
    return time.perf_counter() - began


def compile_reader():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("read.c")
        subprocess.run(["cc", "-O2", "-fopenmp", "-fPIC", "-shared", source, "-o", f"{folder}/read.so"], check=True)
        return ctypes.CDLL(f"{folder}/read.so").read_all


def read(reader, data, threads):
    """The quickest of several ways."""
    times = []
    for streams, ahead in product((1, 2, 4, 6, 8), (8, 16, 32)):
        began = time.perf_counter()
        reader(data.ctypes, ctypes.c_int64(data.nbytes), streams, ahead, threads)
        times.append(time.perf_counter() - began)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--kernels", nargs="+", default=["stock", "auto"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 3, 4, 6, 8, 16, 32, 128])
    parser.add_argument("--context", type=int, default=192)
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    context, batch, reader = options.context, max(64, *options.rows), compile_reader()
    data = {path: np.ones(path.stat().st_size, np.uint8) for path in options.models}
    models = {
        Llama(path, kernel=name, threads=threads, cache_tokens=context + batch, sequences=1, batch_rows=batch): (
            path,
            threads,
        )
        for path, name, threads in product(options.models, options.kernels, options.threads)
    }
    for model, start in product(models, range(0, context, batch)):
        run(model, start, min(batch, context - start), outputs=0)
    best_s = defaultdict(lambda: math.inf)
    for _, (model, (path, threads)) in product(range(options.repeats), models.items()):
        best_s[path, threads] = min(best_s[path, threads], read(reader, data[path], threads))
        for rows in options.rows:
            # More than 16 rows stand for part of a prompt, which needs logits for its last row only.
            best_s[model, rows] = min(best_s[model, rows], run(model, context, rows, outputs=rows if rows <= 16 else 1))
            model.remove(0, context)
    print(f"{'kernel':12}" + "".join(f"{name:>8}" for name in ("threads", "read", *options.rows)))
    for model, (path, threads) in models.items():
        times = [best_s[path, threads], *(best_s[model, rows] for rows in options.rows)]
        print(f"{model.kernel:12}{threads:8}" + "".join(f"{1000 * seconds:8.1f}" for seconds in times), path)


if __name__ == "__main__":
    main()
