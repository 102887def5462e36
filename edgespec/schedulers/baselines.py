"""Baseline policies: a fixed draft length, the server alone, and the device alone."""

from dataclasses import dataclass
from typing import Annotated

from edgespec.core.messages import MAX_DRAFT_LENGTH, Plan
from edgespec.schedulers.policy import Observations

_DEFAULT_LENGTHS = {"stream": 8, "lockstep": 3}


@dataclass(frozen=True)
class Fixed:
    """Gives every device the same draft length, and an equal share of the uplink."""

    length: Annotated[int, 0, MAX_DRAFT_LENGTH] | None = None
    barrier_s: Annotated[float, "0s", "10s"] = 0.0

    def plan(self, state: None, observations: Observations) -> tuple[None, dict[int, Plan]]:
        plans = {
            mode: Plan(length if self.length is None else self.length) for mode, length in _DEFAULT_LENGTHS.items()
        }
        return None, {id_: plans[device.mode] for id_, device in observations.devices.items()}


class ServerOnly:
    """Nobody drafts, so the target model decodes one token a step."""

    def plan(self, state: None, observations: Observations) -> tuple[None, dict[int, Plan]]:
        return None, dict.fromkeys(observations.devices, Plan(0))


class DeviceOnly:
    """Each device writes its reply with its own model, and nothing verifies it."""

    def plan(self, state: None, observations: Observations) -> tuple[None, dict[int, Plan]]:
        return None, dict.fromkeys(observations.devices, Plan(0, alone=True))
