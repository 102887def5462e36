"""Prints a table of drafters' speed, memory and acceptance. Each runs in a fresh process, on one core. Linux only.

Acceptance is how often a drafter's first guess is the target's next token. The target's greedy replies are made once
and kept in the cache, so every drafter is scored on the same tokens.
"""

import argparse
import hashlib
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from edgespec.bench.processes import pin
from edgespec.cli.options import PROMPTS_HELP, cores, whole
from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import DraftBatch
from edgespec.core.sampling import Sampling
from edgespec.draft_models.loading import load_backend, parse_drafter
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

CONTEXT = 4096
# Longer prompts would spend the run on reading.
MAX_PROMPT_CHARACTERS = 400
TIMED_PREFIX = 256
TIMED_PASSES = 15
# As in stream mode.
WIDTH, READ_ROWS = 48, 64

Tokens = tuple[int, ...]


def target_replies(options: argparse.Namespace) -> list[tuple[Tokens, Tokens]]:
    # Imported here, so that they do not count towards a drafter's memory.
    from edgespec.sim.prompts import load_prompts
    from edgespec.sim.recording import make_scripts, read_recording, save_recording

    texts = [each.text for each in load_prompts(options.prompts) if len(each.text) <= MAX_PROMPT_CHARACTERS]
    if not (texts := texts[: options.count]):
        raise UsageError(f"no prompt has {MAX_PROMPT_CHARACTERS} characters or fewer; give shorter ones")

    def build(scratch: Path) -> Path:
        print(f"recording {len(texts)} replies of {DEFAULT_TARGET}", file=sys.stderr)
        scripts = make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, texts, Sampling(0, 0), options.tokens, len(cores()))
        save_recording(scratch / "replies", list(scripts), DEFAULT_TARGET)
        return scratch / "replies"

    key = hashlib.sha256(repr((DEFAULT_TARGET, texts, options.tokens)).encode()).hexdigest()[:16]
    scripts = read_recording(build_once(cache_dir() / "benchmarks" / f"{key}.npz", build))
    return [(script.prompt, tuple(script.tokens)) for script in scripts]


def prepare(name: str) -> None:
    """Fetches, exports and compiles, so that none of that is measured."""
    load_backend(name, CONTEXT, 1).close()


def measure(name: str, replies: list[tuple[Tokens, Tokens]], prune_vocabulary: bool) -> str:
    import_module("edgespec.device.client")  # The rest of the agent, for its memory.
    backend = load_backend(name, CONTEXT, 1)
    size = len(backend.vocabulary.pieces)

    def run(prefix: Tokens, paths: list[Tokens]) -> tuple[int, float]:
        """The first path's best guess, and the seconds taken."""
        began = time.perf_counter()
        while not (
            found := backend.drafter.run(
                DraftBatch(prefix, tuple(paths), WIDTH, size, READ_ROWS, prune_vocabulary=prune_vocabulary)
            )
        ):
            pass
        return int(found[0].ids[found[0].logits.argmax()]), time.perf_counter() - began

    hits = [run(prompt + reply[:n], [()])[0] == token for prompt, reply in replies for n, token in enumerate(reply)]
    # Each prefix differs from the last in its first token, so nothing of it is cached.
    prefixes = [tuple(range(first, first + TIMED_PREFIX)) for first in (1000, 2000, 3000)]
    read_s = statistics.median(run(prefix, [()])[1] for prefix in prefixes)
    fresh = iter(range(100, size))
    one_s, eight_s = (
        statistics.median(run(prefixes[-1], [(next(fresh),) for _ in range(count)])[1] for _ in range(TIMED_PASSES))
        for count in (1, 8)
    )
    peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    backend.close()
    return (
        f"| `{name}`{', working vocabulary' * prune_vocabulary} | {backend.runs_on} "
        f"| {1000 * one_s:.1f} | {1000 * eight_s:.1f} | {TIMED_PREFIX / read_s:.0f} "
        f"| {peak_kb * 1024 / 1e6:.0f} | {statistics.fmean(hits):.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", nargs="+", metavar="DRAFTER", help="a model with SmolLM2's vocabulary")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    parser.add_argument("--count", type=whole(1, 10_000), default=16, help="prompts (default: %(default)s)")
    parser.add_argument("--tokens", type=whole(1, 1024), default=48, help="in a reply (default: %(default)s)")
    parser.add_argument(
        "--focused", action="store_true", help="add a row for each GGUF one with its working vocabulary"
    )
    options = parser.parse_args()

    replies = target_replies(options)
    pin(cores()[-1:])
    print(f"{sum(len(reply) for _, reply in replies)} tokens of {len(replies)} replies\n")
    print("| Drafter | Runs on | ms, 1 path | ms, 8 paths | Prompt tokens/s | Peak MB | Acceptance |")
    print("|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.drafters:
            pool.submit(prepare, name).result()
            for prune_vocabulary in (False, True)[: 1 + (options.prune_vocabulary and bool(parse_drafter(name).gguf))]:
                print(pool.submit(measure, name, replies, prune_vocabulary).result(), flush=True)


if __name__ == "__main__":
    try:
        main()
    except EdgespecError as error:
        sys.exit(str(error))
