"""The default policy, which shares out the target's rows, the uplink and the devices' energy together.

Theory of operation
-------------------

The policy maximises the sum over devices of w * tokens per second, where

    w = the device's weight / (its tokens per second) ^ fairness

Drafting spends three scarce things. Each gets a price in tokens, so that they can be weighed against the tokens that a
draft is expected to win:

- A row in the target's batch makes the step longer. It costs the tokens that all replies lose in that time.
- A joule costs Q / V tokens, as in Lyapunov drift-plus-penalty control. Q is the device's energy backlog, which grows
  while the device runs over its power budget. So the price rises until the mean power keeps to the budget.
- A bit on the uplink costs its energy, and delays whatever is sent after it.

A drafted token is worth its path probability, which is the chance that it and all its ancestors are accepted. So in
stream mode the prices add up to a *probability floor*: the device drafts and sends only what is likelier than that.
It stops drafting when no hint could pay for a row, or no pass of its draft model for its energy. In lockstep mode the
policy also picks the draft length with the most tokens per second after the prices are paid (joint_lockstep.py).

A server with a draft model of its own prices its passes itself. While it finds them worth running, a device whose hints
come several steps late adds next to nothing, so that device rests.

Upload time is inversely proportional to the share of the uplink, so in stream mode the best shares are proportional to
the square root of what each device gains from a faster upload. Each call moves the shares half way there. Hints are so
small that they always go at full power. A lockstep draft can be a thousand times larger, so there the policy forecasts
the fading (fading.py), and picks each share and transmit power together with the length (joint_uplink.py).
"""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from edgespec.core.messages import DEFAULT_FLOOR, HINT_BYTES, MAX_DRAFT_LENGTH, MIN_PASS_VALUE_IN_FLOORS, Plan
from edgespec.schedulers.fading import FadingForecast
from edgespec.schedulers.joint_lockstep import plan_lockstep
from edgespec.schedulers.joint_terms import DeviceTerms, Limits, select
from edgespec.schedulers.policy import Array, Observations

_STREAM_DRAFT_LENGTH = 8
# Hardly any hint is likelier than this, so at a higher row price drafting is of no use.
_MAX_HINT_PROBABILITY = 0.95
# A hint's path probability rises as its ancestors are committed. So it is worth sending once that probability
# reaches this fraction of a row's price.
_ROW_PRICE_FRACTION = 0.1
# While a hint is being sent, later ones wait. The device loses this part of the tokens that it commits in that time.
_DELAY_LOSS_FRACTION = 0.2
# A tree's first passes only lead to the nodes that get rows. So a device that is short of energy does better to stop
# now and then than to draft shallow trees, and only this part of a pass's price goes into its floor.
_PASS_PRICE_FRACTION = 0.3
# A device rests if the server drafts for it before over this share of steps, and its round trip is over this many.
_SERVER_DRAFTING_SHARE = 0.5
_MAX_USEFUL_RTT_STEPS = 3.5
# A device that does not draft demands this fraction of the uplink that it would demand for drafting.
_IDLE_DEMAND = 0.1


@dataclass
class _State:
    # The current share of the uplink of each reply in stream mode.
    stream_shares: dict[int, float] = field(default_factory=dict)
    fading: FadingForecast = field(default_factory=FadingForecast)


@dataclass(frozen=True)
class Joint:
    # The weight V of tokens against energy, in J^2 per token.
    v: Annotated[float, 1e-6, 1e6] = 0.1
    # 0 gives the most goodput, and 1 is proportional fairness.
    fairness: Annotated[float, 0, 4] = 0.0
    max_length: Annotated[int, 1, MAX_DRAFT_LENGTH] = 16
    # The lowest probability floor in stream mode. A higher one saves the devices work. Above the upper limit, no
    # pass of the draft model would be worth running (see MIN_PASS_VALUE_IN_FLOORS).
    floor: Annotated[float, 0.002, 0.08] = DEFAULT_FLOOR
    # If false, lockstep devices always transmit at their highest power.
    power_control: bool = True

    def plan(self, state: _State | None, observations: Observations) -> tuple[_State, dict[int, Plan]]:
        state = state or _State()
        devices = self._derive(observations)
        streams = observations.column("mode") == "stream"
        plans: dict[int, Plan] = {}
        if streams.any():
            plans |= self._plan_stream(*select(observations, devices, streams), state.stream_shares)
        state.stream_shares = {id_: plan.uplink_share for id_, plan in plans.items()}
        if not streams.all():
            limits = Limits(self.max_length, self.power_control)
            plans |= plan_lockstep(*select(observations, devices, ~streams), state.fading, limits)
        return state, plans

    def _derive(self, observations: Observations) -> DeviceTerms:
        measured = observations.column("tokens_per_s")
        # A reply with no speed yet is taken to match the fastest one, or if there is none, to get one token a step.
        assumed = measured.max() or 1 / observations.step_s(len(measured))
        tokens_per_s = np.where(measured > 0, measured, assumed)
        weights = observations.column("weight") / tokens_per_s**self.fairness
        weights /= weights.mean()
        joule_prices = observations.column("backlog_j") / self.v / weights
        return DeviceTerms(weights, joule_prices, tokens_per_s, observations.equal_shares())

    def _plan_stream(
        self, observations: Observations, devices: DeviceTerms, last_shares: dict[int, float]
    ) -> dict[int, Plan]:
        column = observations.column
        ids = list(observations.devices)
        shares = np.array([last_shares.get(id_, share) for id_, share in zip(ids, devices.equal_shares, strict=True)])
        rates_bps = observations.rates_bps(shares)
        count = len(devices.weights)
        step_s = observations.step_s(count)
        # The cost curve can be sawtoothed, so a row's time is its mean over the cheapest number of extra rows.
        extra_rows = np.arange(1, max(2, observations.curve.max_rows - count + 1))
        row_s = max(0.0, ((observations.step_s(count + extra_rows) - step_s) / extra_rows).min())

        row_prices = row_s * devices.weights.sum() / step_s / devices.weights
        pass_prices = devices.joule_prices * column("pass_s") * column("drafting_w")
        bit_energy_prices = devices.joule_prices * column("bit_j")
        bit_delay_prices = _DELAY_LOSS_FRACTION * devices.tokens_per_s / rates_bps
        hint_prices = 8 * HINT_BYTES * (bit_energy_prices + bit_delay_prices)

        # A pass runs when it is worth a fixed multiple of the floor, so this floor makes it worth its price.
        pass_floors = _PASS_PRICE_FRACTION * pass_prices / MIN_PASS_VALUE_IN_FLOORS
        prices = _ROW_PRICE_FRACTION * row_prices + pass_floors + hint_prices
        hints_can_pay = row_prices < _MAX_HINT_PROBABILITY
        is_late = column("has_model") & (column("rtt_s") > _MAX_USEFUL_RTT_STEPS * step_s)
        is_outdone = is_late & (column("server_drafting") > _SERVER_DRAFTING_SHARE)
        # One pass of the draft model can win at most one token.
        drafting = hints_can_pay & (pass_prices + hint_prices < 1) & ~is_outdone
        lengths = np.where(drafting, min(_STREAM_DRAFT_LENGTH, self.max_length), 0)
        floors = prices.clip(self.floor, 1)
        demands = np.sqrt(devices.weights * shares / rates_bps) * np.where(drafting, 1, _IDLE_DEMAND)
        shares = _move_shares(shares, demands, devices.equal_shares)
        columns = [array.tolist() for array in (lengths, floors, shares, devices.weights, hints_can_pay)]
        return {
            id_: Plan(length, floor, share, priority=weight, server_drafts=server_drafts)
            for id_, length, floor, share, weight, server_drafts in zip(ids, *columns, strict=True)
        }


def _move_shares(shares: Array, demands: Array, equal_shares: Array) -> Array:
    """Moves the shares half way to those that are in proportion to `demands`."""
    band = equal_shares.sum()
    best_shares = band * demands / (demands.sum() or 1)
    # A little of the equal share stays in the mix, so that no device is cut off.
    shares = 0.5 * shares + 0.45 * best_shares + 0.05 * equal_shares
    return np.asarray(np.minimum(1, band * shares / (shares.sum() or 1)))
