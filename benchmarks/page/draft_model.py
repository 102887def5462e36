"""The time of a pass in WebAssembly, and how often its top token is the native kernel's."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean, median

from playwright.sync_api import Browser, Page

from benchmarks.serving.streams import MAX_TOKENS
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import DEFAULT_TEMPERATURE
from edgespec.core.interfaces import DraftBatch
from edgespec.core.sampling import Sampling
from edgespec.draft_models.llamacpp import open_draft_model
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.hub.pull import SERVER_DRAFTER_QUANT, pull
from edgespec.models.drafter import SEQUENCES, TREE_CACHE_TOKENS, DecoderDrafter
from edgespec.models.recorded import Script
from edgespec.sim.prompts import TaskPrompt
from edgespec.sim.recording import make_scripts

CONTEXT = 200
ROWS = (1, 2, 3)
ROUNDS = 9
PASSES_PER_ROUND = 10
# The top token is compared at each position of this many prompts, cut down to a window, and of the target's replies.
PROMPTS = 24
FIRST_TOKENS = 4
LAST_TOKENS = 60
VOCABULARY_SIZE = 49152
LOAD = """async () => {
    const { DraftModel } = await import("./drafter/model.js");
    const get = async (path) => (await fetch(path)).arrayBuffer();
    const { id, bytes } = await (await fetch("page/draft-model")).json();
    const fill = async (memory) => memory.set(new Uint8Array(await get(`page/draft-model/${id}`)));
    window.model = await DraftModel.load(await get("drafter/forward.wasm"), bytes, fill);
}"""
TOP_TOKENS = "tokens => tokens.map((_, last) => model.score(tokens.slice(0, last + 1), [[]], Infinity)[0].ids[0])"
TIME_PASSES = """([tokens, paths, count]) => {
    const beganAt = performance.now();
    for (let pass = 0; pass < count; pass++) model.score(tokens, paths, Infinity);
    return (performance.now() - beganAt) / count;
}"""


def run(testbed: Testbed, browser: Browser, prompts: Sequence[TaskPrompt]) -> None:
    path = pull(DEFAULT_DRAFTER, SERVER_DRAFTER_QUANT)
    texts = [prompt.text for prompt in prompts[:PROMPTS]]
    sampling = Sampling(0, DEFAULT_TEMPERATURE)
    scripts = list(make_scripts(DEFAULT_TARGET, DEFAULT_DRAFTER, texts, sampling, MAX_TOKENS, 1))
    page = browser.new_page()
    page.goto(testbed.serve(str(path), f"--drafter={path}", "--server-drafting=off").http_url)
    page.evaluate(LOAD)
    open_native = partial(open_draft_model, path, CONTEXT + TREE_CACHE_TOKENS, SEQUENCES, threads=1)
    with closing(open_native()) as llama, closing(open_native(kernel="stock")) as stock_llama:
        native = DecoderDrafter(llama, CONTEXT + 1)
        stock = DecoderDrafter(stock_llama, CONTEXT + 1)
        drafters = {"the page": partial(page.evaluate, TOP_TOKENS), "stock llama.cpp": partial(top_tokens, stock)}
        rows = [[name, *describe_agreement(pick, native, scripts)] for name, pick in drafters.items()]
        print_table(("the same top token as native", "in prompts", "in replies"), rows)
        print()

        # The page's window holds a long text whole only if it has grown to that length.
        text = max((script.prompt for script in scripts), key=len)[:CONTEXT]
        page.evaluate(TOP_TOKENS, text)
        batches = [make_batch(text, [(100 + row,) for row in range(count)]) for count in ROWS]
        rows = [time_passes(page, native, batch) for batch in batches]
    print_table(("rows", "the page (ms)", "native (ms)", "ratio"), rows)


def make_batch(tokens: Sequence[int], paths: Sequence[tuple[int, ...]]) -> DraftBatch:
    return DraftBatch(tuple(tokens), tuple(paths), 48, VOCABULARY_SIZE, 512, prune_vocabulary=True)


def top_tokens(drafter: DecoderDrafter, tokens: list[int]) -> list[int]:
    """Returns the drafter's best guess after each of the tokens."""
    results = [drafter.run(make_batch(tokens[: last + 1], [()]))[0] for last in range(len(tokens))]
    return [result.ids[result.logits.argmax()] for result in results]


def describe_agreement(
    pick: Callable[[list[int]], list[int]], native: DecoderDrafter, scripts: Sequence[Script]
) -> list[str]:
    in_prompts = []
    in_replies = []
    for script in scripts:
        prompt = [*script.prompt[:FIRST_TOKENS], *script.prompt[FIRST_TOKENS:][-LAST_TOKENS:]]
        tokens = [*prompt, *script.tokens[:-1]]
        agreements = [first == second for first, second in zip(pick(tokens), top_tokens(native, tokens), strict=True)]
        in_prompts += agreements[: len(prompt) - 1]
        in_replies += agreements[len(prompt) - 1 :]
    return [f"{fmean(agreements):.1%} of {len(agreements)}" for agreements in (in_prompts, in_replies)]


def time_passes(page: Page, native: DecoderDrafter, batch: DraftBatch) -> list[str]:
    page_ms = []
    native_ms = []
    for _ in range(ROUNDS):
        page_ms.append(page.evaluate(TIME_PASSES, [batch.prefix, batch.paths, PASSES_PER_ROUND]))
        began_at = time.perf_counter()
        for _ in range(PASSES_PER_ROUND):
            native.run(batch)
        native_ms.append(1000 * (time.perf_counter() - began_at) / PASSES_PER_ROUND)
    ratio = median(first / second for first, second in zip(page_ms, native_ms, strict=True))
    return [str(len(batch.paths)), f"{median(page_ms):.1f}", f"{median(native_ms):.1f}", f"{ratio:.2f}x"]
