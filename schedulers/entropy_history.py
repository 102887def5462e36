"""An example policy that sets each device's draft length from the history of its draft model's entropy.

The draft model's recent entropies predict how often its next tokens will be accepted. The policy sorts each entropy
into a level, and calls the last few levels a pattern. It learns the acceptance rate that has followed each pattern, and
lets a device draft for as long as the whole draft is still likely enough to be accepted.

This is our interpretation of the idea in AHASD (arXiv:2604.25326), without that paper's hardware. To run it:

    edgespec sim compare mixed-cell --policy schedulers/entropy_history.py --policy gelato
    edgespec serve --target MODEL --policy schedulers/entropy_history.py --set least_chance=0.3
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from edgespec.schedulers import Observations, Plan

# The entropies, in nats, that separate the levels low, medium and high.
LEVELS = (0.7, 1.4)


class Seen(NamedTuple):
    """A reply's pattern and its token counts, as of the last call to `plan` that found new tokens."""

    pattern: tuple[int, ...] = ()
    tokens: int = 0
    accepted: int = 0


@dataclass
class State:
    # For each pattern: how many tokens were generated after it, and how many of those were accepted draft tokens.
    # Both counts decay, so that recent tokens matter most.
    table: dict[tuple[int, ...], tuple[float, float]] = field(default_factory=dict)
    devices: dict[int, Seen] = field(default_factory=dict)


@dataclass(frozen=True)
class EntropyHistory:
    """The fields are the parameters. In the simulator, `--set policy.history=3` sets one, and `--vary` sweeps it."""

    # The number of entropy levels in a pattern.
    history: int = 2
    # A draft is as long as it can be while the chance that all of it is accepted stays above this.
    least_chance: float = 0.25
    max_length: int = 8
    # The decoding mode that the simulator uses for this policy, unless the scenario names one.
    mode = "lockstep"

    def plan(self, state: State | None, observations: Observations) -> tuple[State, dict[int, Plan]]:
        state = state or State()
        # Forget the replies that have ended, and add the new ones.
        state.devices = {id_: state.devices.get(id_, Seen()) for id_ in observations.devices}
        plans = {}
        for id_, device in observations.devices.items():
            seen = state.devices[id_]
            if device.tokens > seen.tokens:
                tokens, accepted = state.table.get(seen.pattern, (0, 0))
                tokens, accepted = tokens + device.tokens - seen.tokens, accepted + device.accepted - seen.accepted
                state.table[seen.pattern] = 0.98 * tokens, 0.98 * accepted
                pattern = (*seen.pattern, sum(device.entropy > level for level in LEVELS))[-self.history :]
                seen = state.devices[id_] = Seen(pattern, device.tokens, device.accepted)
            tokens, accepted = state.table.get(seen.pattern, (0, 0))
            # The device's own estimate counts as 10 tokens, so it dominates until the pattern has been seen often.
            chance = min(0.99, max(0.01, (accepted + 10 * device.acceptance) / (tokens + 10)))
            length = min(self.max_length, max(1, int(math.log(self.least_chance) / math.log(chance))))
            # The plan names no uplink share, so the devices divide the uplink equally.
            plans[id_] = Plan(length, entropy_threshold=LEVELS[-1], entropy_limit=0.5)
        return state, plans
