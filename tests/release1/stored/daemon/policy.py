"""A user's policy: one draft length, which doubles on a strong channel, and half of the channel's rate."""

from dataclasses import dataclass

from edgespec.schedulers import Observation, Observations, Plan


@dataclass(frozen=True)
class Doubling:
    length: int = 1
    barrier_s: float = 0.0
    mode = "lockstep"

    def plan(self, state, observations: Observations):
        return state, {id_: self._plan(device) for id_, device in observations.devices.items()}

    def _plan(self, device: Observation) -> Plan:
        if device.snr > 100:
            return Plan(2 * self.length, uplink_bps=device.uplink_bps / 2)
        return Plan(self.length)
