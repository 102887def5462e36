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
policy also picks the draft length with the most tokens per second after the prices are paid.

Upload time is inversely proportional to the share of the uplink, so the best shares are proportional to the square
root of what each device gains from a faster upload. Each call moves the shares half way there.
"""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from edgespec.core.messages import DEFAULT_FLOOR, HINT_BYTES, MAX_DRAFT_LENGTH, PASS_FLOORS, Plan
from edgespec.schedulers.policy import Array, Observations, expected_tokens

_STREAM_DRAFT_LENGTH = 8
# No hint is likelier than this, so at a higher row price none gets a row.
_MAX_HINT_PROBABILITY = 0.95
# A hint's path probability rises as its ancestors are committed. So it is worth sending at this part of a row's price.
_ROW_PRICE_FRACTION = 0.1
# While a hint is being sent, later ones wait. The device loses this part of the tokens that it commits in that time.
_DELAY_LOSS_FRACTION = 0.2
# A tree's first passes only lead to the nodes that get rows. So a device that is short of energy does better to stop
# now and then than to draft shallow trees, and only this part of a pass's price goes into its floor.
_PASS_PRICE_FRACTION = 0.3
# A device that does not draft needs this part of the uplink that it would need for drafting.
_IDLE_DEMAND = 0.1
# The row prices that the lockstep search tries. The axes are [price, length, device].
_ROW_PRICES = np.linspace(0, 0.9, 7)[:, None, None]
_FIXED_POINT_ITERATIONS = 5


class _Devices(NamedTuple):
    """What is derived from the observations before a mode's own choice. Each array has one entry for each device."""

    # The objective's w, scaled to a mean of 1.
    weights: Array
    joule_prices: Array
    # The uplink rates at the current shares.
    rates_bps: Array
    tokens_per_s: Array


class _Choice(NamedTuple):
    lengths: Array
    floors: Array
    # The best shares of the uplink are in proportion to these.
    demands: Array


@dataclass(frozen=True)
class Joint:
    # The weight V of tokens against energy, in J^2 per token.
    v: Annotated[float, 1e-6, 1e6] = 0.1
    # 0 gives the most goodput, and 1 is proportional fairness.
    fairness: Annotated[float, 0, 4] = 0.0
    max_length: Annotated[int, 1, MAX_DRAFT_LENGTH] = 16
    # The lowest probability floor in stream mode. A higher one saves the devices work. Above 1 / PASS_FLOORS, no pass
    # of the draft model would be worth running.
    floor: Annotated[float, 0.002, 0.08] = DEFAULT_FLOOR

    def plan(
        self, state: dict[int, float] | None, observations: Observations
    ) -> tuple[dict[int, float], dict[int, Plan]]:
        """The state is each device's current share of the uplink."""
        ids = list(observations.devices)
        equal_shares = observations.equal_shares()
        last_shares = state or {}
        shares = np.array([last_shares.get(id_, share) for id_, share in zip(ids, equal_shares, strict=True)])
        devices = self._derive(observations, shares)

        lengths = np.zeros(len(ids), int)
        floors = np.zeros(len(ids))
        best_shares = np.zeros(len(ids))
        for mode, choose in (("stream", self._choose_stream), ("lockstep", self._choose_lockstep)):
            in_mode = observations.column("mode") == mode
            if not in_mode.any():
                continue
            observed = {id_: device for id_, device in observations.devices.items() if device.mode == mode}
            choice = choose(replace(observations, devices=observed), _Devices(*(column[in_mode] for column in devices)))
            lengths[in_mode] = choice.lengths
            floors[in_mode] = choice.floors
            # The devices of each mode divide what equal shares would give them together.
            demands = choice.demands * np.sqrt(shares[in_mode] / devices.rates_bps[in_mode])
            best_shares[in_mode] = demands / (demands.sum() or 1) * equal_shares[in_mode].sum()

        # A little of the equal share stays in the mix, so that no device is cut off.
        shares = 0.5 * shares + 0.45 * best_shares + 0.05 * equal_shares
        shares /= shares.sum() or 1
        columns = (lengths.tolist(), floors.clip(0, 1).tolist(), shares.tolist(), devices.weights.tolist())
        plans = {
            id_: Plan(length, floor, share, priority=weight)
            for id_, length, floor, share, weight in zip(ids, *columns, strict=True)
        }
        return {id_: plan.uplink_share for id_, plan in plans.items()}, plans

    def _derive(self, observations: Observations, shares: Array) -> _Devices:
        measured = observations.column("tokens_per_s")
        # A reply with no speed yet is taken to match the fastest one, or if there is none, to get one token a step.
        assumed = measured.max() or 1 / observations.step_s(len(measured))
        tokens_per_s = np.where(measured > 0, measured, assumed)
        weights = observations.column("weight") / tokens_per_s**self.fairness
        weights /= weights.mean()
        joule_prices = observations.column("backlog_j") / self.v / weights
        return _Devices(weights, joule_prices, observations.rates_bps(shares), tokens_per_s)

    def _choose_stream(self, observations: Observations, devices: _Devices) -> _Choice:
        column = observations.column
        count = len(devices.weights)
        step_s = observations.step_s(count)
        # The cost curve can be sawtoothed, so a row's time is its mean over the cheapest number of extra rows.
        extra_rows = np.arange(1, max(2, observations.curve.max_rows - count + 1))
        row_s = max(0.0, ((observations.step_s(count + extra_rows) - step_s) / extra_rows).min())

        row_prices = row_s * devices.weights.sum() / step_s / devices.weights
        pass_prices = devices.joule_prices * column("pass_s") * column("drafting_w")
        bit_energy_prices = devices.joule_prices * column("bit_j")
        bit_delay_prices = _DELAY_LOSS_FRACTION * devices.tokens_per_s / devices.rates_bps
        hint_prices = 8 * HINT_BYTES * (bit_energy_prices + bit_delay_prices)

        prices = _ROW_PRICE_FRACTION * row_prices + _PASS_PRICE_FRACTION * pass_prices / PASS_FLOORS + hint_prices
        # One pass of the draft model can win at most one token.
        drafting = (row_prices < _MAX_HINT_PROBABILITY) & (pass_prices + hint_prices < 1)
        return _Choice(
            lengths=np.where(drafting, min(_STREAM_DRAFT_LENGTH, self.max_length), 0),
            floors=np.maximum(self.floor, prices),
            demands=np.sqrt(devices.weights) * np.where(drafting, 1, _IDLE_DEMAND),
        )

    def _choose_lockstep(self, observations: Observations, devices: _Devices) -> _Choice:
        """Tries several row prices, and keeps the one at which the devices' own best lengths gain the most together.

        There is no barrier, so each device has rounds of its own. The step time depends on the lengths, and the best
        lengths depend on the step time, so the two are iterated to a fixed point.
        """
        column = observations.column
        weights = devices.weights
        count = len(weights)
        acceptance = column("acceptance")
        pass_s = column("pass_s")
        bits = column("token_bits")
        token_s = pass_s + bits / devices.rates_bps
        token_prices = devices.joule_prices * (pass_s * column("drafting_w") + bits * column("bit_j"))

        # By [length, device]: a round's tokens less the price of its energy, and its time outside the server.
        lengths = np.arange(self.max_length + 1)[:, None]
        gains = expected_tokens(acceptance, lengths) - token_prices * lengths
        away_s = lengths * token_s + column("rtt_s")
        # A draft also waits for half of the step that it finds running, unless it is the only one.
        steps_per_round = 1.5 - 0.5 / count

        step_s = np.full((len(_ROW_PRICES), 1, 1), observations.step_s(1, 1))
        for _ in range(_FIXED_POINT_ITERATIONS):
            rounds_s = away_s + steps_per_round * step_s
            net_rates = (gains - _ROW_PRICES / weights * (lengths + 1)) / rounds_s
            chosen = net_rates.argmax(1, keepdims=True)
            # The chance that each device has a draft in a given step. Every step has at least one draft.
            in_step = step_s / np.take_along_axis(rounds_s, chosen, 1)
            in_step /= np.minimum(1, in_step.sum(2, keepdims=True))
            rows = (in_step * (chosen + 1)).sum(2, keepdims=True)
            step_s = observations.step_s(rows, in_step.sum(2, keepdims=True))

        # By [price, device], at the lengths that were chosen.
        round_s = np.take_along_axis(away_s + steps_per_round * step_s, chosen, 1)[:, 0]
        gain = gains[chosen[:, 0], np.arange(count)]
        best = (weights * gain / round_s).sum(1).argmax()
        length = chosen[best, 0]

        # One more token pays while its chance of acceptance exceeds its price, including the time that it adds. The
        # floor ends a doubtful draft at that point, so a confident one may run to about twice the best mean length.
        prices = _ROW_PRICES[best, 0, 0] / weights + token_prices + token_s * net_rates[best].max(0).clip(0)
        return _Choice(
            lengths=np.minimum(np.where(length > 0, 2 * length + 1, 0), self.max_length),
            floors=prices / np.maximum(acceptance, 0.01),
            demands=np.sqrt(weights * gain[best].clip(0) * bits * (length + _IDLE_DEMAND**2)) / round_s[best],
        )
