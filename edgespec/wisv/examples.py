"""Makes the head's training examples. Each says whether accepting one mismatch would change the reply's answer.

The examples are model-labelled. The target model answers a question greedily. If its answer is right, we find the
positions at which the draft model would have picked another token. At each one we substitute the draft token, let the
target model write the rest of the reply again, and see whether the answer has changed.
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
from edgespec.wisv.questions import MAX_REPLY_TOKENS, Question, last_number

# The questions of a batch take the target's first sequence ids. The rewritten replies take those that follow.
_QUESTIONS_PER_BATCH = 16
_MAX_EXAMPLES_PER_QUESTION = 32


class Examples(NamedTuple):
    """The examples from one question. Each array has a row for each mismatch. They are saved in this order."""

    # The logit gap, the entropy, and the target model's hidden state after the draft token.
    target_features: Floats
    # The draft model's hidden state before the draft token.
    draft_states: Floats
    # The label: 1 if accepting the draft token changed the answer, and otherwise 0.
    changed: Floats


class _Mismatch(NamedTuple):
    position: int
    draft_token: int
    draft_state: Floats


def collect(pair: ModelPair, questions: Sequence[Question]) -> Iterator[tuple[Question, Examples]]:
    """Yields each question with its examples. `pair.prompts` must hold the prompts of `questions`, in the same order.

    A question that the target model answers wrongly has no examples.
    """
    context = max(len(prompt) for prompt in pair.prompts) + MAX_REPLY_TOKENS
    pair.target.resize(_QUESTIONS_PER_BATCH * context + _MAX_EXAMPLES_PER_QUESTION * MAX_REPLY_TOKENS)
    pair.drafter.resize(context)
    pair.target.keep_states()
    pair.drafter.keep_states()

    for start in range(0, len(questions), _QUESTIONS_PER_BATCH):
        prompts = pair.prompts[start : start + _QUESTIONS_PER_BATCH]
        replies = {sequence: History(Sampling(), len(prompt), list(prompt)) for sequence, prompt in enumerate(prompts)}
        plain.prefill_histories(pair.target, replies)
        answers = _decode_answers(pair, replies)
        for sequence, reply in replies.items():
            question = questions[start + sequence]
            mismatches = _find_mismatches(pair, reply) if answers[sequence] == question.answer else []
            count = min(len(mismatches), _MAX_EXAMPLES_PER_QUESTION)
            chosen = random.Random(question.digest).sample(mismatches, count)
            yield question, _label_mismatches(pair, sequence, reply, chosen, question.answer)
            pair.target.remove(sequence, 0)


def _decode_answers(pair: ModelPair, replies: dict[int, History]) -> dict[int, float | None]:
    """Decodes the replies to their ends with the target model. Returns the answer of each, by sequence id."""
    for _ in plain.generate(pair.target, replies, MAX_REPLY_TOKENS, pair.vocabulary.ends):
        pass
    answers = {}
    for sequence, reply in replies.items():
        pieces = [pair.vocabulary.pieces[token] for token in reply.tokens[reply.prompt_length :]]
        answers[sequence] = last_number(b"".join(pieces).decode(errors="replace"))
    return answers


def _find_mismatches(pair: ModelPair, reply: History) -> list[_Mismatch]:
    """Runs the draft model over a finished reply, and returns the positions at which it would pick another token."""
    is_ordinary = pair.vocabulary.ordinary
    mismatches = []
    outputs = plain.prefill(pair.drafter, 0, reply.tokens[:-1], reply.prompt_length - 1)
    for position, (logits, state) in enumerate(outputs, reply.prompt_length):
        draft_token = int(logits[: len(is_ordinary)].argmax())
        target_token = reply.tokens[position]
        # The lossy rules never add or drop a control token, so the head need not learn about those.
        if draft_token != target_token and is_ordinary[draft_token] and is_ordinary[target_token]:
            mismatches.append(_Mismatch(position, draft_token, state))
    pair.drafter.remove(0, 0)
    return mismatches


def _label_mismatches(
    pair: ModelPair, reply_sequence: int, reply: History, mismatches: list[_Mismatch], right_answer: float
) -> Examples:
    """Rewrites the reply from each mismatch on, in one batch. Each rewrite shares the reply's KV cache up to there."""
    target = pair.target
    target_features = []
    rewrites = {}
    for sequence, (position, draft_token, _) in enumerate(mismatches, _QUESTIONS_PER_BATCH):
        target.copy(reply_sequence, sequence, position - 1)
        # The token before the mismatch is run again, because the features need its logits.
        tokens = [reply.tokens[position - 1], draft_token]
        logits_before, logits_after = target.decode(tokens, [position - 1, position], [[sequence]] * 2, [True] * 2)
        target_features.append(features(logits_before, draft_token, reply.tokens[position], target.state(1)))
        next_token = int(logits_after.argmax())
        rewrites[sequence] = replace(reply, tokens=[*reply.tokens[:position], draft_token, next_token])

    answers = _decode_answers(pair, rewrites)
    for sequence in rewrites:
        target.remove(sequence, 0)
    return Examples(
        target_features=np.array(target_features, np.float32),
        draft_states=np.array([mismatch.draft_state for mismatch in mismatches], np.float32),
        changed=np.array([answer != right_answer for answer in answers.values()], np.float32),
    )
