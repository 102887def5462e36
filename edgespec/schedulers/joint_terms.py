"""What the joint policy (joint.py) gives to the choice for each decoding mode, and what it gets back."""

from typing import NamedTuple

from edgespec.schedulers.policy import Array

# A device that does not draft demands this fraction of the uplink that it would demand for drafting.
IDLE_DEMAND = 0.1


class DeviceTerms(NamedTuple):
    """What is derived from the observations before a mode's own choice. Each array has one entry for each device."""

    # The objective's w, scaled to a mean of 1.
    weights: Array
    joule_prices: Array
    # The uplink rates at the current shares.
    rates_bps: Array
    tokens_per_s: Array


class ModeChoice(NamedTuple):
    lengths: Array
    floors: Array
    # The best shares of the uplink are in proportion to these.
    demands: Array
