"""Labelling mismatches, and fitting a head to them."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from edgespec import UsageError
from edgespec.core.sampling import Sampling
from edgespec.sim.model_pair import ModelPair
from edgespec.wisv.examples import Examples, collect
from edgespec.wisv.questions import Question, last_number
from edgespec.wisv.training import fit
from tests.fakes import plain, request
from tests.wisv.models import DRAFTER, TARGET


def synthetic_questions(rng, count):
    """Each has 30 examples, whose label depends on one feature of each model and on a little noise."""
    questions = []
    for _ in range(count):
        target_features = rng.normal(5, 2, (30, 12))
        draft_states = rng.normal(-3, 9, (30, 8))
        signal = (target_features[:, 7] - 5) / 2 - (draft_states[:, 2] + 3) / 9
        questions.append(Examples(target_features, draft_states, changed=signal > rng.normal(0, 0.3, 30)))
    return questions


def test_a_head_learns_a_planted_signal_and_accepts_the_share_that_suits_the_link():
    rng = np.random.default_rng(0)
    fitted = fit(synthetic_questions(rng, 40), b"", ())
    assert fitted.head_auc > 0.95
    assert fitted.margin_auc < 0.6

    unseen = [example for examples in synthetic_questions(rng, 40) for example in zip(*examples, strict=True)]
    for badness, share in (0, 0.1), (0.5, 0.35):
        accepted = [changed for features, state, changed in unseen if fitted.head.passes(features, state, badness)]
        assert len(accepted) / len(unseen) == pytest.approx(share, abs=0.08)
        # Few of the accepted mismatches change the answer.
        assert np.mean(accepted) < 0.1


def test_fitting_refuses_fewer_questions_than_folds():
    with pytest.raises(UsageError, match="more questions"):
        fit(synthetic_questions(np.random.default_rng(0), 4), b"", ())


@pytest.mark.long
def test_labels_match_plain_decoding_with_the_draft_token_substituted(monkeypatch):
    length = 48
    monkeypatch.setattr("edgespec.wisv.examples.MAX_REPLY_TOKENS", length)
    question = Question("A farm has 17 hens and sells 5. Each of the rest lays 3 eggs. How many eggs is that?", 0)
    with ExitStack() as stack:
        pair = ModelPair(stack, TARGET, DRAFTER, [question.prompt], 64, 1)
        pair.target.resize(256)
        pair.drafter.resize(256)
        (prompt,) = pair.prompts
        ends = pair.vocabulary.ends

        def continuation(model, start, count):
            if not count:
                return []
            greedy = replace(request(prompt=[*prompt, *start], max_tokens=count), sampling=Sampling())
            return plain(model, greedy, ends)

        def answer(tokens):
            return last_number(b"".join(pair.vocabulary.pieces[token] for token in tokens).decode())

        reply = continuation(pair.target, [], length)
        expected_labels = []
        for position, token in enumerate(reply):
            (draft_token,) = continuation(pair.drafter, reply[:position], 1)
            if draft_token != token and draft_token not in ends and token not in ends:
                start = [*reply[:position], draft_token]
                rewritten = start + continuation(pair.target, start, length - len(start))
                expected_labels.append(answer(rewritten) != answer(reply))

        # Only a question that is answered correctly gives examples, so the model's own answer is declared correct.
        ((_, examples),) = collect(pair, [question._replace(answer=answer(reply))])
    assert expected_labels
    assert sorted(examples.changed) == sorted(expected_labels)
