"""One lockstep round on the device: a chain of tokens, each with the integer weights that it was really drawn from."""

from dataclasses import replace

import numpy as np

from edgespec.core.interfaces import Candidates
from edgespec.core.lockstep_rules import draw
from edgespec.core.messages import MAX_DRAFT_LENGTH, MAX_WEIGHT, WEIGHTED_RULES, Draft, Plan, Rule, Weights
from edgespec.core.sampling import History, distribution, entropy, pick, softmax


class LockstepRound:
    def __init__(self, history: History, end_position: int, plan: Plan, rule: Rule, rng: np.random.Generator) -> None:
        self.tokens: list[int] = []
        self.states: list[bytes] = []
        self.entropies: list[float] = []
        self._history = history
        self._position = len(history.tokens)
        self._length = min(plan.draft_length, MAX_DRAFT_LENGTH, end_position - self._position - 1)
        self._plan = plan
        self._rule = rule
        self._rng = rng
        self._weights: list[Weights] = []
        self._probability = 1.0
        self._doubt = 0.0

    @property
    def complete(self) -> bool:
        return len(self.tokens) >= self._length or self._probability < self._plan.probability_floor

    def extend(self, candidates: Candidates) -> None:
        """Draws a token, unless the draft ends here. That is decided first: dropping a drawn token biases the reply."""
        plan, (ids, logits, state) = self._plan, candidates
        # The model's own doubt, whatever the temperature.
        beliefs = softmax(logits)
        self.entropies.append(entropy(beliefs))
        self._doubt = max(0.0, self._doubt + self.entropies[-1] - plan.entropy_threshold)
        if plan.entropy_limit and self._doubt > plan.entropy_limit:
            self._length = len(self.tokens)
            return
        self._probability *= float(beliefs.max())
        self.states.append(state)
        if self._rule not in WEIGHTED_RULES:
            history = replace(self._history, tokens=self._history.tokens + self.tokens)
            self.tokens.append(pick(logits, history, ids))
        else:
            weights = np.rint(distribution(logits, self._history, self.tokens, ids) * MAX_WEIGHT).astype(np.int64)
            self.tokens.append(int(ids[draw(weights.astype(np.float64), self._rng)]))
            self._weights.append(Weights(tuple(ids.tolist()), tuple(weights.tolist())))

    def draft(self) -> Draft:
        states = tuple(self.states) if self._rule == "wisv-full" else ()
        return Draft(self._position, tuple(self.tokens), tuple(self._weights), states)
