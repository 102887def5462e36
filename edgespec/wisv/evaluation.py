"""Answers questions with the real models in virtual time, under each rule and over each of a scenario's links."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from edgespec.config.files import write_whole
from edgespec.core.interfaces import Drafter, Target
from edgespec.core.messages import Mode, Open, Rule
from edgespec.core.prompt import TokensPrompt
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, TREE_CELLS, DecoderDrafter
from edgespec.sim.experiment import Experiment
from edgespec.sim.model_pair import ModelPair
from edgespec.sim.simulation import build
from edgespec.sim.virtual_time import Clock
from edgespec.verifier.lossy import Head
from edgespec.wisv.questions import MAX_TOKENS, Question, last_number
from edgespec.wisv.remembered import RememberedDrafter, RememberedTarget

EXACT = "exact lockstep"
# (mode, rule, a policy in place of the scenario's)
_METHODS: dict[str, tuple[Mode, Rule, str | None]] = {
    EXACT: ("lockstep", "coupled", None),
    "margin": ("lockstep", "margin", None),
    "wisv": ("lockstep", "wisv", None),
    "wisv-full": ("lockstep", "wisv-full", None),
    "exact lockstep, joint policy": ("lockstep", "coupled", "joint"),
    "stream": ("stream", "coupled", "joint"),
}


class Outcome(NamedTuple):
    tokens: int
    rounds: int
    relaxed: int
    latency_s: float
    uplink_bytes: int
    right: bool


# For each question, by group and then by method.
Outcomes = list[dict[str, dict[str, Outcome]]]


class _Source:
    sequences = SEQUENCES

    def __init__(self, pair: ModelPair, head: Head) -> None:
        self.head: Head | None = head
        self.vocabulary, context = pair.vocabulary, max(map(len, pair.prompts)) + MAX_TOKENS
        self.cache_tokens = context + BATCH_ROWS
        pair.ready_for(head)
        pair.target.resize(context + TREE_CELLS)
        pair.drafter.resize(context + TREE_CELLS)
        self.large = RememberedDrafter(DecoderDrafter(pair.target, context))
        self.small = RememberedDrafter(DecoderDrafter(pair.drafter, context, pair.padding))
        self.target: Target = RememberedTarget(self.large, len(pair.vocabulary.pieces))
        self.drafters: Sequence[Drafter] = [self.small]


def evaluate(experiment: Experiment, head: Head, questions: Sequence[Question], folder: Path, threads: int) -> Outcomes:
    """Each question's outcomes are saved as they come, and are made again only if the code or a setting changes."""
    folder /= f"outcomes-{replace(experiment, head=head).digest()}"
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, models = {each: _read(folder / f"{each.digest}.json") for each in questions}, experiment.scenario.models
    if missing := [question for question, saved in outcomes.items() if not saved]:
        with ExitStack() as stack:
            pair = ModelPair(
                stack, models.target, models.drafter, [each.prompt for each in missing], BATCH_ROWS, threads
            )
            source = _Source(pair, head)
            for question, prompt in zip(tqdm(missing, unit="question", disable=None), pair.prompts, strict=True):
                source.large.known.clear()
                source.small.known.clear()
                outcomes[question] = {
                    group: {name: _reply(experiment, source, group, name, question, prompt) for name in _METHODS}
                    for group in experiment.scenario.devices
                }
                write_whole(folder / f"{question.digest}.json", json.dumps(outcomes[question]).encode())
    return list(outcomes.values())


def _reply(
    experiment: Experiment, source: _Source, group: str, method: str, question: Question, prompt: tuple[int, ...]
) -> Outcome:
    """One phone has the server to itself. Its link draws the same delays under every method."""
    (mode, rule, policy), scenario, clock = _METHODS[method], experiment.scenario, Clock()
    alone = {group: replace(scenario.devices[group], count=1)}
    scenario = replace(scenario, devices=alone, users=None, seed=int(question.digest[:8], 16))
    if policy:
        experiment, scenario = replace(experiment, policy_source=None), replace(scenario, policy=policy)
    source.small.read = 0
    (phone,) = build(replace(experiment, scenario=scenario), source, clock)
    record = phone.ask(
        Open(TokensPrompt(prompt), max_tokens=MAX_TOKENS, mode=mode, rule=rule, no_lookup=not scenario.server.lookup)
    )
    clock.run()
    if record.refusal:
        raise record.refusal
    right = last_number("".join(commit.text for _, commit in record.commits)) == question.answer
    return Outcome(phone.tokens, len(record.commits), phone.relaxed, record.commits[-1][0], phone.uplink_bytes, right)


def paired_interval(ours: Sequence[bool], theirs: Sequence[bool]) -> tuple[float, float]:
    """A 95% interval for the difference of two accuracies on the same questions (Bonett and Price's adjusted Wald)."""
    count = len(ours) + 2
    gained, lost = ((np.greater(*each).sum() + 1) / count for each in ((ours, theirs), (theirs, ours)))
    half = 1.96 * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(-1.0, gained - lost - half), min(1.0, gained - lost + half)


def table(outcomes: Outcomes) -> str:
    """In Markdown. Lengths differ between rules, so rounds and latency are given for 100 tokens."""
    lines = [
        "| link | method | tokens a round | rounds / 100 tokens | s / 100 tokens | s a reply | uplink B a token "
        "| relaxed | accuracy | change, in points (95%) |",
        "|---" * 10 + "|",
    ]
    for group, methods in outcomes[0].items():
        exact = [each[group][EXACT].right for each in outcomes]
        for method in methods:
            runs = [each[group][method] for each in outcomes]
            tokens, rounds, relaxed, latency_s, uplink_bytes, right = np.sum(runs, 0)
            low, high = paired_interval([each.right for each in runs], exact)
            change = f"{100 * (right - sum(exact)) / len(runs):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
            lines.append(
                f"| {group} | {method} | {tokens / rounds:.2f} | {100 * rounds / tokens:.1f} "
                f"| {100 * latency_s / tokens:.2f} | {latency_s / len(runs):.2f} | {uplink_bytes / tokens:.0f} "
                f"| {relaxed / tokens:.1%} | {right / len(runs):.1%} | {change * bool(relaxed)} |"
            )
    return "\n".join(lines)


def _read(path: Path) -> dict[str, dict[str, Outcome]]:
    with suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
        groups = json.loads(path.read_bytes()).items()
        return {group: {name: Outcome(*methods[name]) for name in _METHODS} for group, methods in groups}
    return {}
