"""Compares a blind draft model with one that sees all of an image, CoVSpec's share of it, or a random share."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from benchmarks.images import random_pruning
from benchmarks.images.pictures import SEEING_DRAFTER, TARGET, load_cases
from benchmarks.serving.streams import LINK
from edgespec import Client, connect
from edgespec.bench.runs import BenchRun, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import speed_ratios, take_turns, time_reply
from edgespec.core import sampling
from edgespec.core.calibration import SHARED_NOISE_WIDTH
from edgespec.core.content import ImageFile
from edgespec.core.images import without_images
from edgespec.core.interfaces import DraftBatch
from edgespec.core.messages import Open
from edgespec.core.reply_settings import make_request
from edgespec.draft_models.backend import Backend, Look
from edgespec.draft_models.loading import load_backend
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_IMAGE_TOKENS
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.models.image_rows import prefill_through_images
from edgespec.server.startup import LoadedTarget, TargetSettings, load_target
from edgespec.server.vision import VisionSettings
from edgespec.verifier.prompt_images import PromptImages

CONTEXT = 1024


class Setup(NamedTuple):
    model: str
    share: float = 0
    is_random: bool = False


SETUPS = {
    "blind, SmolLM2-135M": Setup(DEFAULT_DRAFTER),
    "blind, SmolVLM-256M": Setup(SEEING_DRAFTER),
    "whole": Setup(SEEING_DRAFTER, 1),
    "CoVSpec, 25%": Setup(SEEING_DRAFTER, 0.25),
    "random, 25%": Setup(SEEING_DRAFTER, 0.25, is_random=True),
    "CoVSpec, 10%": Setup(SEEING_DRAFTER, 0.1),
    "random, 10%": Setup(SEEING_DRAFTER, 0.1, is_random=True),
}
LIVE_SETUPS = ("blind, SmolLM2-135M", "whole", "CoVSpec, 25%", "random, 25%")


class Reply(NamedTuple):
    request: Open
    file: bytes
    tokens: list[int]


class Guesses(NamedTuple):
    hits: list[bool]
    encoding_s: float
    prefill_s: float
    pass_s: float


def print_acceptance() -> None:
    """How often each drafter's first guess is the target's token, and what the drafter costs."""
    vision = VisionSettings(TARGET, DEFAULT_IMAGE_TOKENS, is_required=True)
    target = load_target(pull(TARGET, TARGET_QUANT), TARGET, TargetSettings(1, CONTEXT, CONTEXT, vision=vision))
    backends = {model: load_backend(model, CONTEXT, 1) for model in (DEFAULT_DRAFTER, SEEING_DRAFTER)}
    results: dict[str, list[Guesses]] = {name: [] for name in SETUPS}
    for case, file in load_cases().items():
        reply = generate(target, case, file)
        for name, setup in SETUPS.items():
            with random_pruning.in_this_process() if setup.is_random else nullcontext():
                results[name].append(guess(backends[setup.model], setup.share, reply))
    print_table(("drafter", "acceptance", "against whole", "encoding (s)", "prefill (s)", "a pass (ms)"), rows(results))


def rows(results: dict[str, list[Guesses]]) -> Iterator[list[str]]:
    """The interval is the 95% one over pictures. An image is encoded only once, for the first drafter that sees it."""
    whole = results["whole"]
    for name, replies in results.items():
        gaps = [fmean(reply.hits) - fmean(other.hits) for reply, other in zip(replies, whole, strict=True)]
        margin = 2 * np.std(gaps, ddof=1) / np.sqrt(len(gaps))
        yield [
            name,
            f"{fmean(fmean(reply.hits) for reply in replies):.3f}",
            f"{fmean(gaps):+.3f} ± {margin:.3f}",
            f"{median(reply.encoding_s for reply in whole) if SETUPS[name].share else 0:.1f}",
            f"{median(reply.prefill_s for reply in replies):.2f}",
            f"{1e3 * median(reply.pass_s for reply in replies):.1f}",
        ]


def prefill(target: LoadedTarget, request: Open) -> np.ndarray:
    """Encodes the request's images, runs its prompt on an empty cache, and returns the logits after it."""
    for image in request.held_images.values():
        while image.is_waiting:
            target.vision.encoder.work_on(image, 1)
    llama = target.llama
    llama.remove(0, 0)
    tokens = request.prompt_token_ids
    embeddings = PromptImages(request).embeddings(0, len(tokens))
    done = prefill_through_images(llama, tokens, embeddings, range(len(tokens)), [[0]] * len(tokens))
    rest = range(done, len(tokens))
    return llama.decode(tokens[done:], rest, [[0]] * len(rest), [row == rest[-1] for row in rest])[0]


def generate(target: LoadedTarget, case: Case, file: bytes) -> Reply:
    settings = {"images": [file], "seed": case.seed, "temperature": case.temperature}
    request = target.encode(make_request(case.text, settings))
    prompt = request.prompt_token_ids
    history = sampling.History(request.sampling, len(prompt), list(prompt))
    logits = prefill(target, request)
    for position in range(len(prompt), len(prompt) + case.max_tokens):
        history.tokens.append(sampling.pick(logits, history))
        if history.tokens[-1] in target.template.vocabulary.ends:
            break
        (logits,) = target.llama.decode(history.tokens[-1:], [position], [[0]], [True])
    return Reply(request, file, history.tokens[len(prompt) :])


def guess(backend: Backend, share: float, reply: Reply) -> Guesses:
    """Has the draft model guess each token of the reply from the target's tokens before it, with the shared noise."""
    prompt = reply.request.prompt_token_ids
    images = reply.request.placed_images
    began_at = time.perf_counter()
    files = {ImageFile(reply.file).part.digest: reply.file} if share else {}
    while backend.sight and not backend.sight.look(Look(prompt, images, files, share)):
        pass
    encoding_s = time.perf_counter() - began_at

    history = sampling.History(reply.request.sampling, len(prompt), list(prompt))
    hits = []
    seconds = []
    for token in reply.tokens:
        prefix = tuple(history.tokens) if backend.sight else without_images(history.tokens, images)
        batch = DraftBatch(prefix, ((),), SHARED_NOISE_WIDTH, 1 << 20, CONTEXT, prune_vocabulary=True, images=images)
        began_at = time.perf_counter()
        (candidates,) = backend.drafter.run(backend.sight.view(batch) if backend.sight else batch)
        seconds.append(time.perf_counter() - began_at)
        hits.append(sampling.pick(candidates.logits, history, candidates.ids) == token)
        history.tokens.append(token)
    return Guesses(hits, encoding_s, seconds[0], median(seconds[1:] or seconds))


def print_speeds() -> None:
    """The speed of a reply with each drafter on a device, which has one core, while the server has another."""
    files = load_cases()

    def ask(client: Client, case: Case, **settings: object) -> BenchRun:
        return time_reply(client, case, images=[files[case]], **settings)

    with Testbed() as testbed:
        server = testbed.serve(TARGET, "--server-drafting=off")
        contenders = {
            "no drafter": partial(ask, testbed.connect(server, "none", LINK), server_lookup=False),
            "the server's lookup": partial(ask, testbed.connect(server, "none", LINK)),
        }
        for name in LIVE_SETUPS:
            setup = SETUPS[name]
            with random_pruning.in_new_drafters() if setup.is_random else nullcontext():
                client = connect(server.address, drafter=setup.model, link=LINK, image_share=setup.share)
                contenders[name] = partial(ask, testbed.enter_context(client))
        results = take_turns(contenders, list(files))

    table = [
        [
            name,
            f"{median(run.tokens_per_s for run in runs):.0f}",
            f"{median(speed_ratios(runs, results['no drafter'])):.2f}x",
            f"{sum(run.accepted for run in runs) / sum(run.tokens for run in runs):.0%}",
        ]
        for name, runs in results.items()
    ]
    print_table(("drafter", "tokens/s", "against no drafter", "tokens from drafts"), table)
