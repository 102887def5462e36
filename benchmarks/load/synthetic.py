"""A target whose text is known in advance, and the hints that a drafter might send for it."""

import random
import time
from dataclasses import dataclass
from itertools import accumulate

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Hint, Hints, ModelInfo
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.wire import codec

MODEL = ModelInfo("synthetic", b"synthetic", b"synthetic", vocabulary_size=49152, context=4096, exact=True)
CURVE = CostCurve({1: 0.040, 128: 0.100})
PROMPT_TOKENS = 32
# Each position has 20 hints: 4 guesses after the true prefix, and after each of 4 wrong ones.
GUESSES, WRONG_PREFIXES = 4, 4
HINTS_PER_MESSAGE = 13
_GLANCE_S = 0.0005


def next_token(last, position):
    return (last * 7919 + position * 104729) % MODEL.vocabulary_size


def _cpu_s_during(seconds):
    before = time.process_time()
    time.sleep(seconds)
    return time.process_time() - before


class Target:
    """It has no cache, so it is its own result for every tree. `pace` says when a step ends.

    curve: after its cost curve's time. idle: once the daemon has nothing else to do. instant: at once.
    """

    def __init__(self, pace):
        self._pace = pace

    def run(self, batch):
        if self._pace == "curve":
            time.sleep(batch.seconds(CURVE))
        while self._pace == "idle" and _cpu_s_during(_GLANCE_S) > _GLANCE_S / 4:
            pass
        return [self] * len(batch.trees)

    def pick(self, node, history):
        return next_token(history.tokens[-1], len(history.tokens))

    def keep(self, node):
        pass


@dataclass(frozen=True)
class Script:
    prompt: tuple[int, ...]
    tokens: list[int]
    # Each encoded Hints message, after the position of its first hint and the count of them.
    messages: list[tuple[int, int, bytes]]


def make_scripts(mean_tokens, per_message=HINTS_PER_MESSAGE, count=16):
    rng = random.Random(0)
    return [_script(rng, round(mean_tokens * (0.5 + index / (count - 1))), per_message) for index in range(count)]


def _script(rng, length, per_message):
    prompt = tuple(rng.sample(range(MODEL.vocabulary_size), PROMPT_TOKENS))
    positions = range(PROMPT_TOKENS, PROMPT_TOKENS + length)
    tokens = list(accumulate(positions, next_token, initial=prompt[-1]))[1:]
    hints, key, wrong = [], PROMPT_KEY, [rng.getrandbits(32) for _ in range(WRONG_PREFIXES)]
    for position, token in zip(positions, tokens, strict=True):
        here = _guesses(rng, position, key, token)
        for parent in wrong:
            here += _guesses(rng, position, parent, rng.randrange(MODEL.vocabulary_size))
        hints += here
        wrong = [child_key(hint.parent_key, hint.token) for hint in here if hint.token != token][:WRONG_PREFIXES]
        key = child_key(key, token)
    parts = (hints[start : start + per_message] for start in range(0, len(hints), per_message))
    messages = [
        (part[0].position, len(part), codec.encode_up(Hints(tuple(part))).SerializeToString()) for part in parts
    ]
    return Script(prompt, tokens, messages)


def _guesses(rng, position, key, truth):
    """Each is the truth as often as it claims: the first, 60% of the time."""
    first = rng.uniform(0.25, 0.95)
    chances = [first, *((1 - first) * 0.35 / 2**rank for rank in range(GUESSES - 1))]
    tokens = rng.sample(range(MODEL.vocabulary_size), GUESSES + 1)
    tokens[rng.choices(range(GUESSES + 1), [*chances, 1 - sum(chances)])[0]] = truth
    return [Hint(position, key, token, chance) for token, chance in zip(tokens, chances, strict=False)]
