"""Simulates what n-gram lookup, a device's memory and resting the draft model gain.

The real models' replies are recorded once. They are then replayed through the real state machines, in virtual time.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.learning.tasks import DATA_HELP, REPORTED_SAMPLE, TUNING_SAMPLE, load_recordings, memory_documents
from edgespec.bench.tables import print_table
from edgespec.core.messages import Open
from edgespec.core.ngram import Corpus
from edgespec.core.prompt import TokensPrompt
from edgespec.draft_models.guess_tokens import TokenGuesser
from edgespec.drafting import tree
from edgespec.hub import DEFAULT_DRAFTER
from edgespec.hub.pull import DRAFTER_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.recorded import Script
from edgespec.models.vocab_pruning import BLOCK, working_blocks
from edgespec.sim.experiment import Experiment, prepare
from edgespec.sim.scenario import load_scenario
from edgespec.sim.simulation import build
from edgespec.sim.sources import ReplaySource
from edgespec.sim.virtual_time import Clock

# The output layer's share of the draft model's weights, and so of the time of its forward pass.
OUTPUT_LAYER_SHARE = 0.21
PRUNED_LOGIT = -80

Documents = list[Sequence[int]]


class Drafting(NamedTuple):
    """The sources of hints that are switched on."""

    server_lookup: bool = True
    draft_model: bool = False
    device_lookup: bool = False
    memory: bool = False
    # Whether the draft model skips the tokens that lookup is sure of.
    rests: bool = True


class ReplayFigures(NamedTuple):
    tokens_per_s: float
    drafting_s_per_token: float
    tokens_per_j: float


BASELINE = "no drafter"
SETUPS = {
    BASELINE: Drafting(server_lookup=False),
    "the server's lookup": Drafting(),
    "ngram, memory": Drafting(device_lookup=True, memory=True),
    "model, no lookup anywhere": Drafting(server_lookup=False, draft_model=True),
    "model+ngram, no server lookup": Drafting(server_lookup=False, draft_model=True, device_lookup=True),
    "model+ngram, never resting": Drafting(draft_model=True, device_lookup=True, rests=False),
    "model+ngram": Drafting(draft_model=True, device_lookup=True),
    "model+ngram, memory": Drafting(draft_model=True, device_lookup=True, memory=True),
}


def one_phone(link: str, slowdown: float = 1.0) -> Experiment:
    """`slowdown` scales the time of the draft model's passes."""
    devices = {"phone": {"profile": "zen5-135m", "link": link, "slowdown": slowdown}}
    return prepare(
        load_scenario("wisv", {"policy": "joint", "mode": "stream", "server.lookup": True, "devices": devices})
    )


def replay(experiment: Experiment, setup: Drafting, scripts: list[Script], documents: Documents) -> ReplayFigures:
    """One phone asks for each reply in turn. Its memory starts with the `documents`, and gains each reply."""
    scenario = replace(experiment.scenario, models=replace(experiment.scenario.models, lookup=setup.device_lookup))
    source = ReplaySource(scenario, [0.0], scripts, filled=False)
    clock = Clock()
    (phone,) = build(replace(experiment, scenario=scenario), source, clock)
    drafter = source.drafters[0]
    if not setup.draft_model:
        drafter.context = 0
    remembered = list(documents)
    decoded_tokens = 0
    decoding_s = 0.0
    # No probability reaches 2, so with that threshold lookup is never sure.
    with nullcontext() if setup.rests else patch.object(tree, "_SURE", 2.0):
        for script in scripts:
            drafter.start(script)
            phone.corpus = Corpus(remembered) if setup.memory else None
            request = Open(
                TokensPrompt(script.prompt),
                sampling=script.sampling,
                max_tokens=script.length,
                no_lookup=not setup.server_lookup,
            )
            record = phone.ask(request)
            clock.run()
            assert record.tokens == script.tokens
            first_commit_at = record.commits[0][0]
            last_commit_at = record.commits[-1][0]
            decoded_tokens += script.length - 1
            decoding_s += last_commit_at - first_commit_at
            remembered.append(record.tokens)
    return ReplayFigures(
        decoded_tokens / decoding_s, phone.busy_s / phone.tokens, phone.tokens / phone.stats.meter.energy_j
    )


def prune_script(script: Script, vocabulary_size: int) -> tuple[Script, float]:
    """Returns the script as a draft model with a pruned vocabulary would give it, and the mean share that is kept."""
    tokens = [*script.prompt, *script.tokens]
    logits = script.drafter.logits.copy()
    kept_shares = []
    for index, ids in enumerate(script.drafter.ids):
        kept_blocks = working_blocks(tokens[: len(script.prompt) + index], vocabulary_size)
        if kept_blocks is None:
            kept_shares.append(1.0)
        else:
            logits[index, ~kept_blocks[ids // BLOCK]] = PRUNED_LOGIT
            kept_shares.append(kept_blocks.mean())
    return replace(script, drafter=script.drafter._replace(logits=logits)), fmean(kept_shares)


def print_pruning_gain(task: str, scripts: list[Script], link: str, vocabulary_size: int) -> None:
    pruned_scripts, kept_shares = zip(*(prune_script(script, vocabulary_size) for script in scripts), strict=True)
    slowdown = 1 - OUTPUT_LAYER_SHARE * (1 - fmean(kept_shares))
    whole = replay(one_phone(link), SETUPS["model+ngram"], scripts, [])
    pruned = replay(one_phone(link, slowdown), SETUPS["model+ngram"], list(pruned_scripts), [])
    speed = pruned.tokens_per_s / whole.tokens_per_s
    efficiency = pruned.tokens_per_j / whole.tokens_per_j
    print(f"{task}, pruned vocabulary: {speed:.2f}x the speed, {efficiency:.2f}x the tokens a joule", flush=True)


def speedup_rows(tasks: dict[str, list[Script]], documents: Documents, link: str) -> Iterator[list[str]]:
    """Yields a row for each set-up, with its speedup on each task and the draft model's time for each token."""
    baseline_speeds = {}
    for name, setup in SETUPS.items():
        row = [name]
        for task, scripts in tasks.items():
            outcome = replay(one_phone(link), setup, scripts, documents)
            if name == BASELINE:
                baseline_speeds[task] = outcome.tokens_per_s
            cell = f"{outcome.tokens_per_s / baseline_speeds[task]:.2f}x"
            if setup.draft_model:
                cell += f" ({1e3 * outcome.drafting_s_per_token:.0f} ms)"
            row.append(cell)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help=DATA_HELP)
    add(
        "--sample",
        type=int,
        choices=(TUNING_SAMPLE, REPORTED_SAMPLE),
        default=REPORTED_SAMPLE,
        help="the sample of prompts; 0 is for tuning (default: %(default)s)",
    )
    add("--link", default="rtt=20ms", help="the link to simulate (default: %(default)s)")
    add("--out", type=Path, default="results/learning", help="the folder for the recordings (default: %(default)s)")
    add("--threads", type=int, default=1, help="threads for recording (default: %(default)s)")
    arguments = parser.parse_args()

    tasks = load_recordings(arguments.data, arguments.sample, arguments.out, arguments.threads)
    llama = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=16, sequences=1, batch_rows=1, threads=1)
    with closing(llama):
        vocabulary_size = llama.vocabulary_size
        guess_tokens = TokenGuesser(read_tokenizer(llama).vocabulary.ordinary)
    documents = [guess_tokens(text) for text in memory_documents(arguments.data)]
    for task in ("spec-bench", "chat"):
        print_pruning_gain(task, tasks[task], arguments.link, vocabulary_size)
    print_table(("", *tasks), speedup_rows(tasks, documents, arguments.link))


if __name__ == "__main__":
    main()
