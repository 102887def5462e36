"""Model-labelled examples: would the target's answer change if a mismatched draft token stood?

The target answers a question greedily. If it is right, then at places where the drafter would have said something else,
that token is put in, and the target writes the rest again.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgespec.core.sampling import Floats, History, Sampling
from edgespec.models import plain
from edgespec.models.target import features
from edgespec.sim.model_pair import ModelPair
from edgespec.wisv.questions import MAX_TOKENS, Question, last_number

# So many questions are answered together, and each gives up to so many examples.
_GROUP = 16
_MISMATCHES = 32


class Examples(NamedTuple):
    """One question's, a row each."""

    target: Floats
    drafter: Floats
    changed: Floats


class _Mismatch(NamedTuple):
    position: int
    token: int
    state: Floats


def collect(pair: ModelPair, questions: Sequence[Question]) -> Iterator[tuple[Question, Examples]]:
    """`pair.prompts` are the questions'."""
    context = max(map(len, pair.prompts)) + MAX_TOKENS
    pair.target.resize(_GROUP * context + _MISMATCHES * MAX_TOKENS)
    pair.drafter.resize(context)
    pair.target.keep_states()
    pair.drafter.keep_states()
    for start in range(0, len(questions), _GROUP):
        prompts = pair.prompts[start : start + _GROUP]
        replies = dict(enumerate(History(Sampling(), len(prompt), list(prompt)) for prompt in prompts))
        plain.begin(pair.target, replies)
        answers = _answers(pair, replies)
        for sequence, reply in replies.items():
            question = questions[start + sequence]
            found = _mismatches(pair, reply) if answers[sequence] == question.answer else []
            chosen = random.Random(question.digest).sample(found, min(len(found), _MISMATCHES))
            yield question, _label(pair, sequence, reply, chosen, question.answer)
            pair.target.remove(sequence, 0)


def _answers(pair: ModelPair, replies: dict[int, History]) -> list[float | None]:
    for _ in plain.write(pair.target, replies, MAX_TOKENS, pair.vocabulary.ends):
        pass
    pieces = pair.vocabulary.pieces
    texts = (b"".join(pieces[token] for token in each.tokens[each.prompt_length :]) for each in replies.values())
    return [last_number(text.decode(errors="replace")) for text in texts]


def _mismatches(pair: ModelPair, reply: History) -> list[_Mismatch]:
    found, ordinary = [], pair.vocabulary.ordinary
    rows = plain.read(pair.drafter, 0, reply.tokens[:-1], reply.prompt_length - 1)
    for position, (logits, state) in enumerate(rows, reply.prompt_length):
        guess, token = int(logits[: len(ordinary)].argmax()), reply.tokens[position]
        if guess != token and ordinary[guess] and ordinary[token]:
            found.append(_Mismatch(position, guess, state))
    pair.drafter.remove(0, 0)
    return found


def _label(pair: ModelPair, source: int, reply: History, mismatches: list[_Mismatch], answer: float) -> Examples:
    target, tokens, rows, others = pair.target, reply.tokens, [], {}
    for sequence, (position, token, _) in enumerate(mismatches, _GROUP):
        target.copy(source, sequence, position - 1)
        logits = target.decode([tokens[position - 1], token], [position - 1, position], [[sequence]] * 2, [True] * 2)
        rows.append(features(logits[0], token, tokens[position], target.state(1)))
        others[sequence] = replace(reply, tokens=[*tokens[:position], token, int(logits[1].argmax())])
    changed = [each != answer for each in _answers(pair, others)]
    for sequence in others:
        target.remove(sequence, 0)
    return Examples(*(np.array(each, np.float32) for each in (rows, [each.state for each in mismatches], changed)))
