"""Compares the lossy rules with exact decoding, for accuracy and for speed.

Each question is answered once for every method and every device group of a scenario, where a group stands for a link.
The real models write the text, so the accuracy is measured. The simulator supplies the time.
"""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from edgespec.config.files import write_whole
from edgespec.core.interfaces import Drafter, Target
from edgespec.core.messages import Mode, Open, Rule
from edgespec.core.prompt import TokensPrompt
from edgespec.models.drafter import BATCH_ROWS, SEQUENCES, TREE_CACHE_TOKENS, DecoderDrafter
from edgespec.sim.experiment import Experiment
from edgespec.sim.model_pair import ModelPair
from edgespec.sim.simulation import build
from edgespec.sim.virtual_time import Clock
from edgespec.verifier.lossy import Head
from edgespec.wisv.memoized import MemoizedDrafter, MemoizedTarget
from edgespec.wisv.questions import MAX_REPLY_TOKENS, Question, last_number


class _Method(NamedTuple):
    mode: Mode
    rule: Rule
    # The policy to use in place of the scenario's, if any.
    policy: str | None = None


# The method that the others' accuracy is compared with.
_BASELINE = "exact lockstep"
_METHODS = {
    _BASELINE: _Method("lockstep", "coupled"),
    "margin": _Method("lockstep", "margin"),
    "wisv": _Method("lockstep", "wisv"),
    "wisv-full": _Method("lockstep", "wisv-full"),
    "exact lockstep, joint policy": _Method("lockstep", "coupled", policy="joint"),
    "stream": _Method("stream", "coupled", policy="joint"),
}
_COLUMNS = (
    "link",
    "method",
    "tokens a round",
    "rounds / 100 tokens",
    "s / 100 tokens",
    "s a reply",
    "uplink B a token",
    "relaxed",
    "accuracy",
    "change, in points (95%)",
)


class Outcome(NamedTuple):
    """The result of one reply. It is saved as a JSON list, in this order."""

    tokens: int
    rounds: int
    # The number of mismatches that were accepted.
    relaxed: int
    latency_s: float
    uplink_bytes: int
    correct: bool


# The outcomes of one question, by device group and then by method.
QuestionOutcomes = dict[str, dict[str, Outcome]]


class _MemoizedModels:
    """The models that the simulator runs: a real pair, with a memo that all replies to one question share."""

    sequences = SEQUENCES

    def __init__(self, pair: ModelPair, head: Head) -> None:
        context = max(len(prompt) for prompt in pair.prompts) + MAX_REPLY_TOKENS
        pair.ready_for(head)
        pair.target.resize(context + TREE_CACHE_TOKENS)
        pair.drafter.resize(context + TREE_CACHE_TOKENS)
        self._target_model = MemoizedDrafter(DecoderDrafter(pair.target, context))
        self._draft_model = MemoizedDrafter(DecoderDrafter(pair.drafter, context, pair.padding))

        self.head: Head | None = head
        self.vocabulary = pair.vocabulary
        self.cache_tokens = context + BATCH_ROWS
        self.target: Target = MemoizedTarget(self._target_model, len(pair.vocabulary.pieces))
        self.drafters: Sequence[Drafter] = [self._draft_model]

    def start_question(self) -> None:
        """Frees the memos of the last question, which are of no further use."""
        self._target_model.memo.clear()
        self._draft_model.memo.clear()

    def start_reply(self) -> None:
        self._draft_model.start_reply()


def evaluate(
    experiment: Experiment, head: Head, questions: Sequence[Question], folder: Path, threads: int
) -> list[QuestionOutcomes]:
    """Returns the outcomes of each question.

    They are saved in `folder` as each question ends. A later run reuses them, unless the code, the scenario or the head
    has changed.
    """
    folder /= f"outcomes-{replace(experiment, head=head).digest()}"
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {question: _load_outcomes(folder / f"{question.digest}.json") for question in questions}
    missing = [question for question, saved in outcomes.items() if not saved]
    if missing:
        names = experiment.scenario.models
        texts = [question.prompt for question in missing]
        with ExitStack() as stack:
            pair = ModelPair(stack, names.target, names.drafter, texts, BATCH_ROWS, threads)
            models = _MemoizedModels(pair, head)
            for question, prompt in zip(tqdm(missing, unit="question", disable=None), pair.prompts, strict=True):
                outcomes[question] = _run_question(experiment, models, question, prompt)
                write_whole(folder / f"{question.digest}.json", json.dumps(outcomes[question]).encode())
    return list(outcomes.values())


def _run_question(
    experiment: Experiment, models: _MemoizedModels, question: Question, prompt: tuple[int, ...]
) -> QuestionOutcomes:
    models.start_question()
    outcomes: QuestionOutcomes = {}
    for group in experiment.scenario.devices:
        outcomes[group] = {
            name: _run_reply(experiment, models, group, method, question, prompt) for name, method in _METHODS.items()
        }
    return outcomes


def _run_reply(
    experiment: Experiment,
    models: _MemoizedModels,
    group: str,
    method: _Method,
    question: Question,
    prompt: tuple[int, ...],
) -> Outcome:
    """Simulates one reply for one phone of `group`, which has the server to itself."""
    one_phone = {group: replace(experiment.scenario.devices[group], count=1)}
    # The seed depends only on the question, so the link draws the same delays under every method.
    seed = int(question.digest[:8], 16)
    scenario = replace(experiment.scenario, devices=one_phone, users=None, seed=seed)
    if method.policy:
        scenario = replace(scenario, policy=method.policy)
        experiment = replace(experiment, policy_source=None)

    models.start_reply()
    clock = Clock()
    (phone,) = build(replace(experiment, scenario=scenario), models, clock)
    request = Open(
        TokensPrompt(prompt),
        max_tokens=MAX_REPLY_TOKENS,
        mode=method.mode,
        rule=method.rule,
        no_lookup=not scenario.server.lookup,
    )
    record = phone.ask(request)
    clock.run()
    if record.refusal:
        raise record.refusal

    text = "".join(commit.text for _, commit in record.commits)
    finished_at, _ = record.commits[-1]
    return Outcome(
        tokens=phone.tokens,
        rounds=len(record.commits),
        relaxed=phone.relaxed,
        latency_s=finished_at,
        uplink_bytes=phone.uplink_bytes,
        correct=last_number(text) == question.answer,
    )


def _load_outcomes(path: Path) -> QuestionOutcomes:
    """Returns an empty dict if the file is missing or damaged, so that its question is run again."""
    try:
        saved = json.loads(path.read_bytes())
        return {group: {name: Outcome(*methods[name]) for name in _METHODS} for group, methods in saved.items()}
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        return {}


def paired_interval(correct: Sequence[bool], baseline_correct: Sequence[bool]) -> tuple[float, float]:
    """Returns a 95% confidence interval for an accuracy minus the baseline's, on the same questions.

    This is Bonett and Price's adjusted Wald interval, which adds one imaginary question gained and one lost.
    """
    count = len(correct) + 2
    gained = (np.greater(correct, baseline_correct).sum() + 1) / count
    lost = (np.less(correct, baseline_correct).sum() + 1) / count
    difference = gained - lost
    half_width = 1.96 * math.sqrt((gained + lost - difference**2) / count)
    return max(-1.0, difference - half_width), min(1.0, difference + half_width)


def table(outcomes: Sequence[QuestionOutcomes]) -> str:
    """Formats the outcomes of all questions as a Markdown table, with a row for each link and method."""
    lines = [_table_row(_COLUMNS), "|---" * len(_COLUMNS) + "|"]
    for group, methods in outcomes[0].items():
        baseline = [question[group][_BASELINE] for question in outcomes]
        for method in methods:
            replies = [question[group][method] for question in outcomes]
            lines.append(_table_row([group, method, *_summarize(replies, baseline)]))
    return "\n".join(lines)


def _table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _summarize(replies: Sequence[Outcome], baseline: Sequence[Outcome]) -> list[str]:
    """Returns one method's figures. Replies differ in length between rules, so rounds and time are per 100 tokens."""
    tokens, rounds, relaxed, latency_s, uplink_bytes, correct = np.sum(replies, axis=0)
    return [
        f"{tokens / rounds:.2f}",
        f"{100 * rounds / tokens:.1f}",
        f"{100 * latency_s / tokens:.2f}",
        f"{latency_s / len(replies):.2f}",
        f"{uplink_bytes / tokens:.0f}",
        f"{relaxed / tokens:.1%}",
        f"{correct / len(replies):.1%}",
        # A method that accepted no mismatch wrote the baseline's text, so it has no change to report.
        _accuracy_change(replies, baseline) if relaxed else "",
    ]


def _accuracy_change(replies: Sequence[Outcome], baseline: Sequence[Outcome]) -> str:
    """Formats the change in accuracy from the baseline, in percentage points, with its confidence interval."""
    correct = [reply.correct for reply in replies]
    baseline_correct = [reply.correct for reply in baseline]
    change = 100 * (sum(correct) - sum(baseline_correct)) / len(replies)
    low, high = paired_interval(correct, baseline_correct)
    return f"{change:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
