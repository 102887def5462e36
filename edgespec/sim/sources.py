"""Where a run's tokens come from: synthetic acceptance, a recording, or the real models.

What a device gets for its n-th request depends on the seed alone, so every policy sees the same draws.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import UsageError, needs_extra
from edgespec.core.interfaces import Candidates, Drafter, Target
from edgespec.core.messages import MAX_WEIGHTS, Open
from edgespec.core.prompt import TokensPrompt
from edgespec.core.sampling import Sampling
from edgespec.models.recorded import RecordedDrafter, RecordedTarget, Script
from edgespec.sim.scenario import Scenario
from edgespec.verifier.lossy import Head

MAX_REAL_USERS = 16
# Ids from here take three bytes on the wire, as most of a real vocabulary's do.
_FIRST_ID = 1 << 14
# Where the first guess is wrong, the chances of the next ones. The rest is for tokens that the drafter does not list.
_RUNNERS_UP = np.array([0.43, 0.16, 0.09, 0.05, 0.03, 0.02, 0.02])
_IDS = np.arange(_FIRST_ID, _FIRST_ID + 1 + len(_RUNNERS_UP), dtype=np.uint32)
# The lower, the more the drafter's confidence differs from token to token.
_CONCENTRATION = 3.0


class Models(Protocol):
    vocabulary: Vocabulary
    target: Target
    cache_tokens: int
    sequences: int
    drafters: Sequence[Drafter]
    head: Head | None


class Source(Models, Protocol):
    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        """Readies the device's drafter for its request, which may have other lengths than those asked for."""


def synthetic_script(rng: np.random.Generator, acceptance: float, seed: int, prompt_tokens: int, length: int) -> Script:
    """A greedy reply. The first guess is right with probability `acceptance`, and the drafter knows how sure it is."""
    mean = min(max(acceptance, 1e-6), 1 - 1e-6)
    first = rng.beta(_CONCENTRATION * mean, _CONCENTRATION * (1 - mean), (length, 1)).clip(1e-9, 1 - 1e-9)
    chances = np.hstack([first, (1 - first) * _RUNNERS_UP])
    ranks = (rng.random((length, 1)) > chances.cumsum(1)).sum(1, keepdims=True)
    logits = np.log(np.minimum(chances, first * 0.9 ** np.arange(len(_IDS))))
    target = Candidates((_FIRST_ID + ranks).astype(np.uint32), np.zeros((length, 1)))
    return Script((_FIRST_ID,) * prompt_tokens, Sampling(seed), target, Candidates(np.tile(_IDS, (length, 1)), logits))


class Tables:
    """Replays `recording`, or with none, makes up a script for each request at its device's acceptance.

    Its head passes the share of mismatches that a trained one would, but at random.
    """

    sequences = 256

    def __init__(
        self, scenario: Scenario, acceptances: list[float], recording: list[Script] | None, filled: bool
    ) -> None:
        self._seed, self._acceptances, self._recording = scenario.seed, acceptances, recording
        self._scripts = {script.sampling.seed: script for script in recording or ()}
        tables = (ids for each in recording or () for ids in (each.target.ids, each.drafter.ids, each.prompt))
        pieces = [b"word"] * (max([2 * _FIRST_ID, *(int(np.max(ids)) for ids in tables)]) + 1 + MAX_WEIGHTS)
        self.vocabulary = Vocabulary(pieces, pieces, frozenset())
        self.target: Target = RecordedTarget(self._scripts)
        self.cache_tokens = scenario.server.cache_tokens
        size = scenario.models.state_size
        self.head: Head | None = Head(np.array([0.0, 0.0, 1.0]), np.zeros(size), np.array([0.0, 1.0]))
        self._drafters = [RecordedDrafter(filled=filled, state_size=size) for _ in acceptances]
        self.drafters: Sequence[Drafter] = self._drafters

    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        if self._recording:
            script = self._recording[_turn(self._seed, device, index, len(self._recording))]
        else:
            rng = np.random.default_rng([self._seed, 3, device, index])
            script = synthetic_script(rng, self._acceptances[device], device, prompt_tokens, reply_tokens)
            self._scripts[device] = script
        self._drafters[device].start(script)
        return Open(TokensPrompt(script.prompt), sampling=script.sampling, max_tokens=min(reply_tokens, script.length))


class Real:
    """Each device has a copy of the drafter. Time still comes from the profiles."""

    def __init__(
        self, scenario: Scenario, users: int, texts: list[str], head: Head | None, max_rows: int, stack: ExitStack
    ) -> None:
        if users > MAX_REAL_USERS:
            raise UsageError(f'models.kind = "real" runs up to {MAX_REAL_USERS} users, not {users}; use a recording')
        with needs_extra("server"):
            from edgespec.models import drafter
            from edgespec.models.target import DecoderTarget
            from edgespec.sim.model_pair import ModelPair

        models, self._seed = scenario.models, scenario.seed
        self._sampling = Sampling(temperature=models.temperature)
        pair = ModelPair(stack, models.target, models.drafter, texts, max_rows, threads=1)
        self._prompts, self.vocabulary, self.head = pair.prompts, pair.vocabulary, head
        if head:
            pair.ready_for(head)
        # A cache of the scenario's size may not fit in this machine, and the replies need no more than this.
        context = min(
            scenario.server.context, max(map(len, pair.prompts)) + int(scenario.workload.reply_tokens.high) + 1
        )
        self.cache_tokens = min(scenario.server.cache_tokens, users * (context + 32) + max_rows)
        self.sequences = pair.target.sequences
        pair.target.resize(self.cache_tokens)
        self.target: Target = DecoderTarget(pair.target, self.sequences)
        copies = [pair.drafter, *(pair.another_drafter() for _ in range(users - 1))]
        for each in copies:
            each.resize(context + drafter.TREE_CACHE_TOKENS)
        self.drafters: Sequence[Drafter] = [drafter.DecoderDrafter(each, context, pair.padding) for each in copies]

    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        prompt = self._prompts[_turn(self._seed, device, index, len(self._prompts))]
        sampling = replace(self._sampling, seed=self._seed << 32 | device << 22 | index)
        return Open(TokensPrompt(prompt), sampling=sampling, max_tokens=reply_tokens)


def _turn(seed: int, device: int, index: int, count: int) -> int:
    """Each device goes through all `count` in an order of its own."""
    return int(np.random.default_rng([seed, 3, device, index // count]).permutation(count)[index % count])
