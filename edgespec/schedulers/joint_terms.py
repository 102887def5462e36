"""What the joint policy (joint.py) gives to the choice for each decoding mode."""

from dataclasses import replace
from typing import NamedTuple

from edgespec.schedulers.policy import Array, Observations


class DeviceTerms(NamedTuple):
    """What is derived from the observations of all devices together. Each array has one entry for each device."""

    # The objective's w, scaled to a mean of 1.
    weights: Array
    joule_prices: Array
    tokens_per_s: Array
    # The devices of each mode divide what these add up to.
    equal_shares: Array


class Limits(NamedTuple):
    """The policy's parameters that narrow a lockstep device's choices."""

    max_length: int
    power_control: bool


def select(observations: Observations, terms: DeviceTerms, chosen: Array) -> tuple[Observations, DeviceTerms]:
    """Returns the same for only the devices at which `chosen` is true."""
    devices = dict(item for item, is_chosen in zip(observations.devices.items(), chosen, strict=True) if is_chosen)
    return replace(observations, devices=devices), DeviceTerms(*(column[chosen] for column in terms))
