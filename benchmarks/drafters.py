"""Measures the speed, memory and acceptance rate of draft models. It needs Linux.

Each draft model runs in a fresh process, on one core. Its acceptance rate is how often its likeliest token is the
target's next one. The target's greedy replies are generated once and cached, so every model is scored on the same text.
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from statistics import fmean, median

from edgespec.bench.machine import cores, peak_memory_bytes, pinned
from edgespec.bench.tables import print_table
from edgespec.cli.options import PROMPTS_HELP, SHOW_DEFAULT, whole
from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.sampling import Sampling
from edgespec.draft_models.loading import load_backend, parse_drafter
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

COLUMNS = ("Drafter", "Runs on", "ms, 1 path", "ms, 8 paths", "Prefill tokens/s", "Peak MB", "Acceptance")
CONTEXT = 4096
TIMED_PREFIX_TOKENS = 256
TIMED_PASSES = 15
# The candidates for each path, and the rows of a prefill pass, as in stream mode.
CANDIDATES = 48
PREFILL_ROWS = 64

Tokens = tuple[int, ...]
# A prompt, and the target's reply to it.
Exchange = tuple[Tokens, Tokens]


def target_replies(prompts: Path | None, count: int, max_tokens: int) -> list[Exchange]:
    # Each measured process imports this module. Importing these here keeps them out of its memory.
    from edgespec.bench.cases import load_short_texts
    from edgespec.sim.recording import make_scripts, read_recording, save_recording

    texts = load_short_texts(prompts, count)

    def record(scratch: Path) -> Path:
        print(f"recording {len(texts)} replies of {DEFAULT_TARGET}", file=sys.stderr)
        greedy = Sampling(seed=0, temperature=0)
        scripts = make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, texts, greedy, max_tokens, len(cores()))
        save_recording(scratch / "replies", list(scripts), DEFAULT_TARGET)
        return scratch / "replies"

    key = hashlib.sha256(repr((DEFAULT_TARGET, texts, max_tokens)).encode()).hexdigest()[:16]
    scripts = read_recording(build_once(cache_dir() / "benchmarks" / f"{key}.npz", record))
    return [(script.prompt, tuple(script.tokens)) for script in scripts]


def prepare(name: str) -> None:
    """Downloads, exports and compiles the model, so that none of that is measured."""
    load_backend(name, CONTEXT, 1).close()


def measure(name: str, exchanges: list[Exchange], prune_vocabulary: bool) -> list[str]:
    """Returns one row of the table."""
    import_module("edgespec.device.client")  # A device has the client in its memory too.
    backend = load_backend(name, CONTEXT, 1)
    vocabulary_size = len(backend.vocabulary.pieces)

    def likeliest_token(prefix: Tokens, paths: list[Tokens]) -> int:
        """Scores all the paths, and returns the likeliest token after the first one."""
        batch = DraftBatch(
            prefix, tuple(paths), CANDIDATES, vocabulary_size, PREFILL_ROWS, prune_vocabulary=prune_vocabulary
        )
        # A pass returns no candidates until the whole prefix has been prefilled.
        candidates = backend.drafter.run(batch)
        while not candidates:
            candidates = backend.drafter.run(batch)
        return int(candidates[0].ids[candidates[0].logits.argmax()])

    def seconds(prefix: Tokens, paths: list[Tokens]) -> float:
        began_at = time.perf_counter()
        likeliest_token(prefix, paths)
        return time.perf_counter() - began_at

    acceptance = fmean(
        likeliest_token(prompt + reply[:index], [()]) == token
        for prompt, reply in exchanges
        for index, token in enumerate(reply)
    )
    # Each prefix differs from the one before in its first token, so none of it is in the KV cache.
    prefixes = [tuple(range(first, first + TIMED_PREFIX_TOKENS)) for first in (1000, 2000, 3000)]
    prefill_s = median(seconds(prefix, [()]) for prefix in prefixes)
    unused_tokens = iter(range(100, vocabulary_size))

    def pass_ms(path_count: int) -> str:
        passes = [[(next(unused_tokens),) for _ in range(path_count)] for _ in range(TIMED_PASSES)]
        return f"{1000 * median(seconds(prefixes[-1], paths) for paths in passes):.1f}"

    row = [
        f"`{name}`, pruned vocabulary" if prune_vocabulary else f"`{name}`",
        backend.runs_on,
        pass_ms(1),
        pass_ms(8),
        f"{TIMED_PREFIX_TOKENS / prefill_s:.0f}",
        f"{peak_memory_bytes(os.getpid()) / 1e6:.0f}",
        f"{acceptance:.3f}",
    ]
    backend.close()
    return row


def measure_all(names: list[str], exchanges: list[Exchange], *, also_pruned: bool) -> Iterator[list[str]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            pool.submit(prepare, name).result()
            yield pool.submit(measure, name, exchanges, prune_vocabulary=False).result()
            if also_pruned and parse_drafter(name).gguf:
                yield pool.submit(measure, name, exchanges, prune_vocabulary=True).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("drafters", nargs="+", metavar="DRAFTER", help="a draft model with SmolLM2's vocabulary")
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 10_000), default=16, help=f"the most prompts to use {SHOW_DEFAULT}")
    add("--tokens", type=whole(1, 1024), default=48, help=f"the longest reply {SHOW_DEFAULT}")
    add("--pruned", "--focused", action="store_true", help="measure each GGUF model with a pruned vocabulary too")
    arguments = parser.parse_args()

    exchanges = target_replies(arguments.prompts, arguments.count, arguments.tokens)
    print(f"{sum(len(reply) for _, reply in exchanges)} tokens of {len(exchanges)} replies\n")
    with pinned(cores()[-1:]):
        print_table(COLUMNS, measure_all(arguments.drafters, exchanges, also_pruned=arguments.pruned))


if __name__ == "__main__":
    try:
        main()
    except EdgespecError as error:
        sys.exit(str(error))
