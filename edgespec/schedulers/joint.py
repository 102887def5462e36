"""The default policy. Rows, uplink and energy each get a price in tokens, which become a floor and a depth per device.

It maximises sum_k w_k * tokens per second, where w_k = weight / (the device's tokens per second)^fairness.
A joule costs Q / V tokens, where Q is the device's energy backlog, so its mean power keeps to its budget.
"""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from edgespec.core.messages import DEFAULT_FLOOR, HINT_BYTES, MAX_DRAFT_LENGTH, PASS_FLOORS, Plan
from edgespec.schedulers.policy import Array, Observations, expected_tokens

_STREAM_DEPTH = 8
# No hint is surer than this, so at a higher row price none gets a row.
_SUREST = 0.95
# A hint's chance rises as commits near it, so it is worth sending at this part of a row's price.
_ROW_PART = 0.1
# The tokens that a device loses, as a part of those that it would commit while a hint delays the rest.
_DELAY_PART = 0.2
# Early passes only lead to the nodes that get rows. So a device that is short of energy does better to rest now and
# then than to draft shallowly, and its floor takes only this part of a pass's price.
_PASS_PART = 0.3
# A device that rests needs this part of the uplink that it would need to draft.
_RESTING_DEMAND = 0.1
_ROW_PRICES = np.linspace(0, 0.9, 7)[:, None, None]


class _Choice(NamedTuple):
    lengths: Array
    floors: Array
    # The best shares are in proportion to these.
    demands: Array


@dataclass(frozen=True)
class Joint:
    # In J^2 per token.
    v: Annotated[float, 1e-6, 1e6] = 0.1
    # 0 is the most goodput, and 1 is proportional fairness.
    fairness: Annotated[float, 0, 4] = 0.0
    max_length: Annotated[int, 1, MAX_DRAFT_LENGTH] = 16
    # In stream mode, the least chance of a path that is worth growing. A higher one saves the device's work.
    # Past 1 / PASS_FLOORS, no pass would be worth it.
    floor: Annotated[float, 0.002, 0.08] = DEFAULT_FLOOR

    def plan(
        self, state: dict[int, float] | None, observations: Observations
    ) -> tuple[dict[int, float], dict[int, Plan]]:
        """The state is each device's last share, from which the next is one step nearer to the best."""
        ids, equal = np.array(list(observations.devices)), observations.equal_shares()
        shares = np.array([(state or {}).get(id_, share) for id_, share in zip(ids.tolist(), equal, strict=True)])
        speeds = observations.column("tokens_per_s")
        speeds = np.where(speeds > 0, speeds, speeds.max() or 1 / observations.step_s(len(ids)))
        weights = observations.column("weight") / speeds**self.fairness
        weights /= weights.mean()
        joule_prices = observations.column("backlog_j") / self.v / weights
        rates_bps = observations.rates_bps(shares)

        choice = _Choice(np.zeros(len(ids), int), np.zeros(len(ids)), np.zeros(len(ids)))
        for mode, choose in (("stream", self._stream), ("lockstep", self._lockstep)):
            if (these := observations.column("mode") == mode).any():
                part = replace(observations, devices={id_: observations.devices[id_] for id_ in ids[these].tolist()})
                chosen = choose(part, weights[these], joule_prices[these], rates_bps[these], speeds[these])
                choice.lengths[these], choice.floors[these] = chosen.lengths, chosen.floors
                demands = chosen.demands * np.sqrt(shares[these] / rates_bps[these])
                choice.demands[these] = demands / (demands.sum() or 1) * equal[these].sum()
        shares = 0.5 * shares + 0.45 * choice.demands + 0.05 * equal
        shares /= shares.sum() or 1
        rows = zip(
            *(each.tolist() for each in (ids, choice.lengths, choice.floors.clip(0, 1), shares, weights)), strict=True
        )
        plans = {id_: Plan(length, floor, share, priority=weight) for id_, length, floor, share, weight in rows}
        return {id_: plan.uplink_share for id_, plan in plans.items()}, plans

    def _stream(
        self, seen: Observations, weights: Array, joule_prices: Array, rates_bps: Array, speeds: Array
    ) -> _Choice:
        """A row costs the tokens that all replies lose while it lengthens their step, at the cheapest count of rows."""
        count = len(weights)
        extra = np.arange(1, max(2, seen.curve.max_rows - count + 1))
        step_s = seen.step_s(count)
        row_prices = max(0.0, ((seen.step_s(count + extra) - step_s) / extra).min()) * weights.sum() / step_s / weights
        pass_prices = joule_prices * seen.column("pass_s") * seen.column("drafting_w")
        hint_prices = 8 * HINT_BYTES * (joule_prices * seen.column("bit_j") + _DELAY_PART * speeds / rates_bps)
        floors = np.maximum(self.floor, _ROW_PART * row_prices + _PASS_PART * pass_prices / PASS_FLOORS + hint_prices)
        # A pass is worth a token at most.
        drafting = (row_prices < _SUREST) & (pass_prices + hint_prices < 1)
        demands = np.sqrt(weights) * np.where(drafting, 1, _RESTING_DEMAND)
        return _Choice(drafting * min(_STREAM_DEPTH, self.max_length), floors, demands)

    def _lockstep(self, seen: Observations, weights: Array, joule_prices: Array, rates_bps: Array, _: Array) -> _Choice:
        """Each device has its own round, with no barrier. Tries row prices, each with the step that it leads to."""
        count, lengths = len(weights), np.arange(self.max_length + 1)[:, None]
        acceptance, pass_s, bits = (seen.column(name) for name in ("acceptance", "pass_s", "token_bits"))
        token_s = pass_s + bits / rates_bps
        token_prices = joule_prices * (pass_s * seen.column("drafting_w") + bits * seen.column("bit_j"))
        gains = expected_tokens(acceptance, lengths) - token_prices * lengths  # [length, device]
        away_s = lengths * token_s + seen.column("rtt_s")
        # A draft waits for half of the step that it finds running, unless it is the only one.
        steps = 1.5 - 0.5 / count
        step_s = np.full((len(_ROW_PRICES), 1, 1), seen.step_s(1, 1))
        for _turn in range(5):
            rounds_s = away_s + steps * step_s  # [price, length, device]
            nets = (gains - _ROW_PRICES / weights * (lengths + 1)) / rounds_s
            chosen = nets.argmax(1, keepdims=True)
            round_s = np.take_along_axis(rounds_s, chosen, 1)
            present = step_s / round_s
            present /= np.minimum(1, present.sum(2, keepdims=True))
            step_s = seen.step_s((present * (chosen + 1)).sum(2, keepdims=True), present.sum(2, keepdims=True))
        round_s = np.take_along_axis(away_s + steps * step_s, chosen, 1)[:, 0]
        gain = gains[chosen[:, 0], np.arange(count)]
        best = (weights * gain / round_s).sum(1).argmax()
        length = chosen[best, 0]
        # Another token pays while the chance that it stands beats its price and the time that it adds to the round.
        prices = _ROW_PRICES[best, 0, 0] / weights + token_prices + token_s * nets[best].max(0).clip(0)
        demands = np.sqrt(weights * gain[best].clip(0) * bits * (length + _RESTING_DEMAND**2)) / round_s[best]
        return _Choice(
            np.minimum(2 * length + (length > 0), self.max_length), prices / np.maximum(acceptance, 0.01), demands
        )
