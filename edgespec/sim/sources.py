"""The three sources of a run's tokens: synthetic logits, recorded logits, or the real models.

A device's n-th request depends only on the seed, so every policy is given the same requests. Whatever the source,
virtual time comes from the profiles' cost curves.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import UsageError, needs_extra
from edgespec.core.interfaces import Candidates, Drafter, ServerDrafter, Target
from edgespec.core.messages import MAX_WEIGHTS, Open
from edgespec.core.prompt import TokensPrompt
from edgespec.core.sampling import Sampling
from edgespec.models.recorded import RecordedDrafter, RecordedServerDrafter, RecordedTarget, Script
from edgespec.sim.experiment import Experiment
from edgespec.sim.scenario import Scenario
from edgespec.sim.workload_check import longest_requests
from edgespec.verifier.lossy import Head

MAX_REAL_USERS = 16
# Synthetic token ids start here, so that each takes three bytes on the wire, as most of a real vocabulary's do.
_FIRST_ID = 1 << 14
# The probability that the drafter's second, third and later guesses are right, given that its first is wrong.
# They add up to less than 1, because the right token is sometimes not among the guesses.
_RUNNER_UP_CHANCES = np.array([0.43, 0.16, 0.09, 0.05, 0.03, 0.02, 0.02])
_GUESS_IDS = np.arange(_FIRST_ID, _FIRST_ID + 1 + len(_RUNNER_UP_CHANCES), dtype=np.uint32)
# The drafter's confidence at each token follows a beta distribution. A lower concentration makes it vary more.
_CONFIDENCE_CONCENTRATION = 3.0


class ModelSet(Protocol):
    """The models of a run: a target with its KV cache's size, and a drafter for each device."""

    vocabulary: Vocabulary
    target: Target
    cache_tokens: int
    sequences: int
    drafters: Sequence[Drafter]
    head: Head | None


class TokenSource(ModelSet, Protocol):
    """A set of models that also supplies the prompts to run them on."""

    def server_drafter(self) -> ServerDrafter:
        """Returns the draft model for a server that drafts."""

    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        """Returns the device's request number `index`, and prepares its drafter for it.

        A recorded or real prompt has a length of its own, and its reply may end before `reply_tokens`.
        """


def synthetic_script(rng: np.random.Generator, acceptance: float, seed: int, prompt_tokens: int, length: int) -> Script:
    """Makes up a greedy reply in which the drafter's first guess is right with probability `acceptance`.

    The drafter is well calibrated: at each position, the target's token is drawn from the drafter's probabilities.
    """
    mean = min(max(acceptance, 1e-6), 1 - 1e-6)
    confidence = rng.beta(_CONFIDENCE_CONCENTRATION * mean, _CONFIDENCE_CONCENTRATION * (1 - mean), (length, 1))
    confidence = confidence.clip(1e-9, 1 - 1e-9)
    chances = np.hstack([confidence, (1 - confidence) * _RUNNER_UP_CHANCES])

    # A rank past the last guess gives a token that the drafter does not list.
    right_ranks = (rng.random((length, 1)) > chances.cumsum(1)).sum(1, keepdims=True)
    target = Candidates((_FIRST_ID + right_ranks).astype(np.uint32), np.zeros((length, 1)))

    # The cap keeps the guesses in order, even where the first has little confidence.
    cap = confidence * 0.9 ** np.arange(len(_GUESS_IDS))
    drafter = Candidates(np.tile(_GUESS_IDS, (length, 1)), np.log(np.minimum(chances, cap)))
    return Script((_FIRST_ID,) * prompt_tokens, Sampling(seed), target, drafter)


class ReplaySource:
    """Replays logits from `recording`. Without one, it makes them up for each request, at the device's acceptance rate.

    `filled` pads the drafter's candidates to the size of a lockstep upload, so that uploads have their real size.
    """

    sequences = 256

    def __init__(
        self, scenario: Scenario, acceptances: list[float], recording: list[Script] | None, filled: bool
    ) -> None:
        self._seed = scenario.seed
        self._acceptances = acceptances
        self._recording = recording or []
        # The target finds a reply's script by its sampling seed. A synthetic reply's seed is its device's index.
        self._scripts = {script.sampling.seed: script for script in self._recording}
        self.vocabulary = _placeholder_vocabulary(self._recording)
        self.target: Target = RecordedTarget(self._scripts)
        self.cache_tokens = scenario.server.cache_tokens

        state_size = scenario.models.state_size
        self._drafters = [RecordedDrafter(filled=filled, state_size=state_size) for _ in acceptances]
        self.drafters: Sequence[Drafter] = self._drafters
        # This WISV head reads only RecordedTarget's random feature. So it accepts the same share of mismatches as a
        # trained head would, but picks them at random.
        self.head: Head | None = Head(np.array([0.0, 0.0, 1.0]), np.zeros(state_size), np.array([0.0, 1.0]))

    def server_drafter(self) -> ServerDrafter:
        return RecordedServerDrafter(self._scripts)

    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        if self._recording:
            script = self._recording[_shuffled_choice(self._seed, device, index, len(self._recording))]
        else:
            rng = np.random.default_rng([self._seed, 3, device, index])
            script = synthetic_script(rng, self._acceptances[device], device, prompt_tokens, reply_tokens)
            self._scripts[device] = script
        self._drafters[device].start(script)
        return Open(TokensPrompt(script.prompt), sampling=script.sampling, max_tokens=min(reply_tokens, script.length))


class RealSource:
    """Runs the real target model, and a copy of the real draft model for each device. `stack` closes them."""

    def __init__(self, experiment: Experiment, stack: ExitStack) -> None:
        scenario = experiment.scenario
        users = len(experiment.devices)
        head = experiment.head
        max_rows = experiment.server.curve(1).max_rows
        if users > MAX_REAL_USERS:
            raise UsageError(f'models.kind = "real" runs up to {MAX_REAL_USERS} users, not {users}; use a recording')
        with needs_extra("server"):
            from edgespec.models import drafter
            from edgespec.models.target import DecoderTarget
            from edgespec.sim.model_pair import ModelPair

        self._seed = scenario.seed
        self._temperature = scenario.models.temperature
        pair = ModelPair(
            stack, scenario.models.target, scenario.models.drafter, experiment.prompts, max_rows, threads=1
        )
        self._pair = pair
        self._prompts = pair.prompts
        self.vocabulary = pair.vocabulary
        self.head = head
        if head:
            pair.ready_for(head)

        # The scenario's KV cache may not fit in this machine's memory, so allocate only what the replies can use.
        longest_reply = max(request.reply_tokens for request in longest_requests(scenario, experiment.arrivals))
        longest_sequence = max(map(len, pair.prompts)) + longest_reply + 1
        context = min(scenario.server.context, longest_sequence)
        self.cache_tokens = min(scenario.server.cache_tokens, users * (context + 32) + max_rows)
        self.sequences = pair.target.sequences
        pair.target.resize(self.cache_tokens)
        self.target: Target = DecoderTarget(pair.target, self.sequences)

        copies = [pair.drafter, *(pair.another_drafter() for _ in range(users - 1))]
        for each in copies:
            each.resize(context + drafter.TREE_CACHE_TOKENS)
        # A profile times passes over the whole vocabulary. Pruning would cost accuracy here, and save no time.
        self.drafters: Sequence[Drafter] = [
            drafter.DecoderDrafter(each, context, pair.padding, may_prune=False) for each in copies
        ]

    def server_drafter(self) -> ServerDrafter:
        return self._pair.server_drafter()

    def request(self, device: int, index: int, prompt_tokens: int, reply_tokens: int) -> Open:
        prompt = self._prompts[_shuffled_choice(self._seed, device, index, len(self._prompts))]
        sampling = Sampling(seed=self._seed << 32 | device << 22 | index, temperature=self._temperature)
        return Open(TokensPrompt(prompt), sampling=sampling, max_tokens=reply_tokens)


def _placeholder_vocabulary(recording: list[Script]) -> Vocabulary:
    """Makes a vocabulary that covers every id in use, and has spare ids at its end for padding uploads."""
    highest_id = 2 * _FIRST_ID
    for script in recording:
        for ids in (script.target.ids, script.drafter.ids, script.prompt):
            highest_id = max(highest_id, int(np.max(ids)))
    pieces = [b"word"] * (highest_id + 1 + MAX_WEIGHTS)
    return Vocabulary(pieces, pieces, frozenset())


def _shuffled_choice(seed: int, device: int, index: int, count: int) -> int:
    """Picks one of `count` items for a request. Each device goes through them all, shuffled anew for each cycle."""
    cycle, place = divmod(index, count)
    order = np.random.default_rng([seed, 3, device, cycle]).permutation(count)
    return int(order[place])
