"""A target whose text is known in advance, and the hints that a draft model might send for that text."""

import random
import time
from dataclasses import dataclass
from typing import NamedTuple, Self

from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import Batch
from edgespec.core.messages import Hint, Hints, ModelInfo
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.sampling import History
from edgespec.wire import codec

MODEL = ModelInfo("synthetic", b"synthetic", b"synthetic", vocabulary_size=49152, context=4096, exact=True)
CURVE = CostCurve({1: 0.040, 128: 0.100})
PACES = ("curve", "idle", "instant")
PROMPT_TOKENS = 32
HINTS_PER_MESSAGE = 13
# Each position has 20 hints: 4 guesses after the true prefix, and 4 after each of 4 wrong prefixes.
_GUESSES = 4
_WRONG_PREFIXES = 4
_SCRIPTS = 16
_IDLE_POLL_S = 0.0005


def next_token(last_token: int, position: int) -> int:
    return (last_token * 7919 + position * 104729) % MODEL.vocabulary_size


class SyntheticTarget:
    """A target with no weights and no KV cache. Having no state, it also serves as the result of every tree.

    `pace` says when a step ends: `curve` after the time that the cost curve gives, `idle` once the daemon has nothing
    else to do, and `instant` at once.
    """

    def __init__(self, pace: str) -> None:
        self._pace = pace

    def run(self, batch: Batch) -> list[Self]:
        if self._pace == "curve":
            time.sleep(batch.seconds(CURVE))
        elif self._pace == "idle":
            _wait_until_idle()
        return [self] * len(batch.trees)

    def pick(self, node: int, history: History) -> int:
        return next_token(history.tokens[-1], len(history.tokens))

    def keep(self, node: int) -> None:
        pass


def _wait_until_idle() -> None:
    """Sleeps until the process's other threads use less than a quarter of a core."""
    while True:
        cpu_before_s = time.process_time()
        time.sleep(_IDLE_POLL_S)
        if time.process_time() - cpu_before_s <= _IDLE_POLL_S / 4:
            return


class HintMessage(NamedTuple):
    """An encoded Hints message."""

    first_position: int
    hint_count: int
    data: bytes


@dataclass(frozen=True)
class HintScript:
    """A prompt, the target's reply to it, and all the hints for that reply in order of position."""

    prompt: tuple[int, ...]
    tokens: list[int]
    messages: list[HintMessage]


def make_hint_scripts(mean_tokens: int, per_message: int = HINTS_PER_MESSAGE) -> list[HintScript]:
    """Returns scripts whose lengths are spread evenly from half of `mean_tokens` to one and a half times it."""
    rng = random.Random(0)
    lengths = [round(mean_tokens * (0.5 + index / (_SCRIPTS - 1))) for index in range(_SCRIPTS)]
    return [_make_script(rng, length, per_message) for length in lengths]


def _make_script(rng: random.Random, length: int, per_message: int) -> HintScript:
    prompt = tuple(rng.sample(range(MODEL.vocabulary_size), PROMPT_TOKENS))
    tokens = []
    hints = []
    token = prompt[-1]
    true_key = PROMPT_KEY
    wrong_keys = [rng.getrandbits(32) for _ in range(_WRONG_PREFIXES)]
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + length):
        token = next_token(token, position)
        tokens.append(token)
        guesses = _make_guesses(rng, position, true_key, token)
        for wrong_key in wrong_keys:
            guesses += _make_guesses(rng, position, wrong_key, rng.randrange(MODEL.vocabulary_size))
        hints += guesses
        wrong_guesses = [hint for hint in guesses if hint.token != token][:_WRONG_PREFIXES]
        wrong_keys = [child_key(hint.parent_key, hint.token) for hint in wrong_guesses]
        true_key = child_key(true_key, token)

    messages = []
    for start in range(0, len(hints), per_message):
        part = tuple(hints[start : start + per_message])
        messages.append(HintMessage(part[0].position, len(part), codec.encode_up(Hints(part)).SerializeToString()))
    return HintScript(prompt, tokens, messages)


def _make_guesses(rng: random.Random, position: int, parent_key: int, true_token: int) -> list[Hint]:
    """Returns calibrated hints: each one is the true token with the probability that it states.

    On average, the first one is right 60% of the time.
    """
    first_chance = rng.uniform(0.25, 0.95)
    chances = [first_chance, *((1 - first_chance) * 0.35 / 2**rank for rank in range(_GUESSES - 1))]
    # The one extra token is not sent. It stands for the case in which every guess is wrong.
    tokens = rng.sample(range(MODEL.vocabulary_size), _GUESSES + 1)
    (true_rank,) = rng.choices(range(_GUESSES + 1), [*chances, 1 - sum(chances)])
    tokens[true_rank] = true_token
    return [Hint(position, parent_key, token, chance) for token, chance in zip(tokens[:-1], chances, strict=True)]
