"""The chain of tokens that a device drafts in one lockstep round, and the rules for where it ends."""

from dataclasses import replace

import numpy as np

from edgespec.core.interfaces import Candidates
from edgespec.core.lockstep_rules import draw
from edgespec.core.messages import MAX_DRAFT_LENGTH, MAX_WEIGHT, WEIGHTED_RULES, Draft, Plan, Rule, Weights
from edgespec.core.sampling import History, distribution, entropy, pick, softmax


class LockstepRound:
    """Call `extend` with the draft model's candidates until the round is `complete`, and then send `draft()`.

    A draft ends at the plan's length, when its probability falls below the plan's floor, or when the draft model's
    entropy has added up to the plan's limit.
    """

    def __init__(self, history: History, end_position: int, plan: Plan, rule: Rule, rng: np.random.Generator) -> None:
        self.tokens: list[int] = []
        self.states: list[bytes] = []
        self.entropies: list[float] = []
        self._history = history
        self._position = len(history.tokens)
        self._max_length = min(plan.draft_length, MAX_DRAFT_LENGTH, end_position - self._position - 1)
        self._plan = plan
        self._rule = rule
        self._rng = rng
        self._weights: list[Weights] = []
        # The product of the draft model's highest probability at each position.
        self._confidence = 1.0
        # A running sum of the entropy above the plan's threshold, which never falls below 0.
        self._excess_entropy = 0.0

    @property
    def complete(self) -> bool:
        return len(self.tokens) >= self._max_length or self._confidence < self._plan.probability_floor

    def extend(self, candidates: Candidates) -> None:
        """Samples the next token, unless the entropy ends the draft here.

        The end is decided before the token is sampled, because dropping a sampled token would bias the reply.
        """
        plan = self._plan
        # These leave out the temperature, since they measure how sure the draft model itself is.
        probabilities = softmax(candidates.logits)
        token_entropy = entropy(probabilities)
        self.entropies.append(token_entropy)
        self._excess_entropy = max(0.0, self._excess_entropy + token_entropy - plan.entropy_threshold)
        if plan.entropy_limit and self._excess_entropy > plan.entropy_limit:
            self._max_length = len(self.tokens)
            return
        self._confidence *= float(probabilities.max())
        self.states.append(candidates.state)
        if self._rule in WEIGHTED_RULES:
            self._sample_from_weights(candidates)
        else:
            self._sample_with_shared_noise(candidates)

    def draft(self) -> Draft:
        states = tuple(self.states) if self._rule == "wisv-full" else ()
        return Draft(self._position, tuple(self.tokens), tuple(self._weights), states)

    def _sample_from_weights(self, candidates: Candidates) -> None:
        """Samples from the very integer weights that the server will get, so that rounding leaves the rule exact."""
        probabilities = distribution(candidates.logits, self._history, self.tokens, candidates.ids)
        weights = np.rint(probabilities * MAX_WEIGHT).astype(np.int64)
        index = draw(weights.astype(np.float64), self._rng)
        self.tokens.append(int(candidates.ids[index]))
        self._weights.append(Weights(tuple(candidates.ids.tolist()), tuple(weights.tolist())))

    def _sample_with_shared_noise(self, candidates: Candidates) -> None:
        history = replace(self._history, tokens=self._history.tokens + self.tokens)
        self.tokens.append(pick(candidates.logits, history, candidates.ids))
