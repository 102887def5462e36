"""What lookup, memory and resting gain: real replies, replayed through the real state machines in virtual time."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.learning.tasks import problems, recordings
from edgespec.core.messages import Open
from edgespec.core.ngram import Corpus
from edgespec.core.prompt import TokensPrompt
from edgespec.device.memory.guess_tokens import TokenGuesser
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

# Of the drafter's weights, and so of a pass.
_HEAD_SHARE = 0.21


class Setup(NamedTuple):
    server_lookup: bool = True
    model: bool = False
    lookup: bool = False
    memory: bool = False
    rests: bool = True


SETUPS = {
    "no drafter": Setup(server_lookup=False),
    "the server's lookup": Setup(),
    "ngram, memory": Setup(lookup=True, memory=True),
    "model, no lookup anywhere": Setup(server_lookup=False, model=True),
    "model+ngram, no server lookup": Setup(server_lookup=False, model=True, lookup=True),
    "model+ngram, never resting": Setup(model=True, lookup=True, rests=False),
    "model+ngram": Setup(model=True, lookup=True),
    "model+ngram, memory": Setup(model=True, lookup=True, memory=True),
}


def replay(
    experiment: Experiment, setup: Setup, scripts: list[Script], documents: list[Sequence[int]]
) -> tuple[float, float, float]:
    """One phone asks for each reply in turn. Gives tokens a second, the drafter's time for each, and tokens a joule."""
    scenario = replace(experiment.scenario, models=replace(experiment.scenario.models, lookup=setup.lookup))
    source, clock, texts = ReplaySource(scenario, [0.0], scripts, filled=False), Clock(), list(documents)
    (phone,) = build(replace(experiment, scenario=scenario), source, clock)
    source.drafters[0].context *= setup.model
    sure, tree._SURE = tree._SURE, tree._SURE if setup.rests else 2.0
    tokens, seconds = 0, 0.0
    for script in scripts:
        source.drafters[0].start(script)
        phone.corpus = Corpus(texts) if setup.memory else None
        request = Open(TokensPrompt(script.prompt), sampling=script.sampling, max_tokens=script.length)
        record = phone.ask(replace(request, no_lookup=not setup.server_lookup))
        clock.run()
        assert record.tokens == script.tokens
        tokens, seconds = tokens + script.length - 1, seconds + record.commits[-1][0] - record.commits[0][0]
        texts.append(record.tokens)
    tree._SURE = sure
    return tokens / seconds, phone.busy_s / phone.tokens, phone.tokens / phone.stats.meter.energy_j


def narrowed(script: Script, size: int) -> tuple[Script, float]:
    """With only its working vocabulary scored, and the mean share of the head that this takes."""
    tokens, logits, shares = [*script.prompt, *script.tokens], script.drafter.logits.copy(), []
    for index, ids in enumerate(script.drafter.ids):
        if (blocks := working_blocks(tokens[: len(script.prompt) + index], size)) is not None:
            logits[index, ~blocks[ids // BLOCK]] = -80
        shares.append(1.0 if blocks is None else blocks.mean())
    return replace(script, drafter=script.drafter._replace(logits=logits)), fmean(shares)


def setting(link: str, slowdown: float = 1.0) -> Experiment:
    phone = {"phone": {"profile": "zen5-135m", "link": link, "slowdown": slowdown}}
    return prepare(load_scenario("wisv", {"policy": "joint", "mode": "stream", "devices": phone}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with spec_bench.jsonl and humaneval.jsonl")
    parser.add_argument("--sample", type=int, choices=(0, 1), default=1, help="0 is for tuning")
    parser.add_argument("--link", default="rtt=20ms")
    parser.add_argument("--out", type=Path, default="results/learning", help="keeps the recordings")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    tasks = recordings(options.data, options.sample, options.out, options.threads)
    drafter = Llama(pull(DEFAULT_DRAFTER, DRAFTER_QUANT), cache_tokens=16, sequences=1, batch_rows=1, threads=1)
    spell = TokenGuesser(read_tokenizer(drafter).vocabulary.ordinary)
    documents = [spell(each["prompt"] + each["canonical_solution"]) for each in problems(options.data)[40:]]
    for task in ("spec-bench", "chat"):
        scripts, shares = zip(*(narrowed(each, drafter.vocabulary_size) for each in tasks[task]), strict=True)
        cheaper = setting(options.link, 1 - _HEAD_SHARE * (1 - fmean(shares)))
        whole = replay(setting(options.link), SETUPS["model+ngram"], tasks[task], [])
        speed, _, per_joule = np.divide(replay(cheaper, SETUPS["model+ngram"], list(scripts), []), whole)
        print(f"{task}, working vocabulary: {speed:.2f}x the speed, {per_joule:.2f}x the tokens a joule", flush=True)
    print("| |", " | ".join(tasks), f"|\n{'|---' * (len(tasks) + 1)}|")
    alone = {}
    for name, setup in SETUPS.items():
        cache_tokens = []
        for task, scripts in tasks.items():
            speed, busy_s, _ = replay(setting(options.link), setup, scripts, documents)
            cache_tokens.append(
                f"{speed / alone.setdefault(task, speed):.2f}x" + f" ({1e3 * busy_s:.0f} ms)" * setup.model
            )
        print(f"| {name} |", " | ".join(cache_tokens), "|", flush=True)


if __name__ == "__main__":
    main()
