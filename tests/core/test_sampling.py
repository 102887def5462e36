import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec.core.errors import UsageError
from edgespec.core.noise import gumbel, hash32
from edgespec.core.sampling import History, Sampling, distribution, pick


def by_the_specification(logits, history):
    """Each surviving token's score, by the steps of protos/README.md."""
    s, logits = history.sampling, [float(each) for each in logits]
    for token in set(history.tokens):
        logits[token] *= 1 / s.repetition_penalty if logits[token] > 0 else s.repetition_penalty
    reply = history.tokens[history.prompt_length :]
    for token in set(reply):
        logits[token] -= reply.count(token) * s.frequency_penalty + s.presence_penalty
    order = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    if not s.temperature:
        return {order[0]: 0.0}
    scores = {token: (logits[token] - logits[order[0]]) / s.temperature for token in order[: s.top_k or None]}
    kept, mass, total = {}, 0.0, sum(map(math.exp, scores.values()))
    for token, score in scores.items():
        if not kept or s.top_p == 1 or mass < s.top_p:
            kept[token] = score
        mass += math.exp(score) / total
    return {token: score for token, score in kept.items() if not s.min_p or score >= math.log(s.min_p)}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.builds(
        Sampling,
        seed=st.integers(0, 2**64 - 1),
        temperature=st.sampled_from([0, 0.1, 0.7, 1, 30]),
        top_k=st.sampled_from([0, 1, 3, 40, 5000]),
        top_p=st.sampled_from([1, 0, 0.31, 0.953]),
        min_p=st.sampled_from([0, 0.05, 1]),
        repetition_penalty=st.sampled_from([1, 0.5, 2]),
        frequency_penalty=st.sampled_from([0, -1, 2]),
        presence_penalty=st.sampled_from([0, 0.5]),
    ),
    st.sampled_from([2, 7, 600]),
    st.booleans(),
)
def test_sampling_follows_the_specification(sampling, size, ties):
    rng = np.random.default_rng(sampling.seed)
    logits = (3 * rng.standard_normal(size)).astype(np.float32)
    logits = logits.round() if ties else logits
    history = History(sampling, 4, rng.choice(np.argsort(-logits)[:5], 9).tolist())
    scores = by_the_specification(logits, history)
    noise = gumbel(hash32(sampling.seed, 9, np.arange(size, dtype=np.uint32)))
    assert pick(logits, history) == max(sorted(scores), key=lambda token: scores[token] + noise[token])
    expected = np.array([math.exp(scores.get(token, -math.inf)) for token in range(size)])
    assert distribution(logits, history) == pytest.approx(expected / expected.sum())


@pytest.mark.parametrize("top_p", [1, 0.95])
def test_a_large_vocabulary_gives_the_token_that_scoring_every_one_gives(top_p):
    logits = np.random.default_rng(0).normal(0, 0.3, 50_000).astype(np.float32)
    logits[123] = 11  # Nearly all trail it by over 10, and together they are as likely.
    scores = by_the_specification(logits, History(Sampling(0, 1.0, top_p=top_p), 0, []))
    ids = np.array(sorted(scores), np.uint32)
    plain = np.array([scores[token] for token in ids.tolist()])
    picks = [pick(logits, History(Sampling(seed, 1.0, top_p=top_p), 0, [])) for seed in range(60)]
    assert picks == [ids[(plain + gumbel(hash32(seed, 0, ids))).argmax()] for seed in range(60)]
    assert 10 < picks.count(123) < 50


def test_a_long_tail_gets_its_share():
    logits = np.full(30_000, -10.5, np.float32)
    logits[0] = 0
    misses = sum(pick(logits, History(Sampling(seed, 1.0), 0, [])) != 0 for seed in range(1000))
    tail = 29_999 * math.exp(-10.5)
    assert misses / 1000 == pytest.approx(tail / (1 + tail), abs=0.05)


def test_one_sure_token_among_150000_is_picked_5000_times():
    logits = np.zeros(150_000, np.float32)
    logits[77_777] = 30
    history = History(Sampling(1, 1.0), 0, [])
    for _ in range(5000):
        history.tokens.append(pick(logits, history))
    assert set(history.tokens) == {77_777}


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": math.nan}, {"top_p": 1.1}, {"top_k": 1.5}, {"seed": -1}, {"min_p": "0.1"}],
    ids=str,
)
def test_an_impossible_setting_is_named(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        Sampling(**setting)
