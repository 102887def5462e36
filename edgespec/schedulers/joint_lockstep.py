"""The joint policy's choice of draft lengths in lockstep mode. joint.py explains the prices.

The right price of a row depends on what all devices do. So the search tries several prices. At each one, every device
picks its own best length, and the price at which they gain the most together is kept.

Devices on a shared uplink then choose again at that price, together with their shares and powers (joint_uplink.py).

All prices are tried at once. A comment gives each array's axes, such as [price, length, device].
"""

import numpy as np

from edgespec.core.messages import Plan
from edgespec.schedulers.fading import FadingForecast
from edgespec.schedulers.joint_terms import DeviceTerms, Limits, select
from edgespec.schedulers.joint_uplink import ServerLoad, plan_uplink
from edgespec.schedulers.policy import Array, Observations, expected_tokens

# [price, 1, 1]
_ROW_PRICES = np.linspace(0, 0.9, 7)[:, None, None]
_FIXED_POINT_ITERATIONS = 5


def plan_lockstep(
    observations: Observations, devices: DeviceTerms, fading: FadingForecast, limits: Limits
) -> dict[int, Plan]:
    """There is no barrier, so each device has rounds of its own."""
    sending = observations.senders()
    shared = observations.column("shared")
    shares = devices.equal_shares * shared.sum() / max(1, (shared & sending).sum())
    plans, load = _choose_lengths(observations, devices, observations.rates_bps(shares), limits.max_length)
    if shared.any():
        observations, devices = select(observations, devices, shared)
        plans |= plan_uplink(observations, devices, load, fading.snrs(observations), sending[shared], limits)
    return plans


def _choose_lengths(
    observations: Observations, devices: DeviceTerms, rates_bps: Array, max_length: int
) -> tuple[dict[int, Plan], ServerLoad]:
    column = observations.column
    # [device]
    weights = devices.weights
    acceptance = column("acceptance")
    pass_s = column("pass_s")
    token_bits = column("token_bits")
    token_s = pass_s + token_bits / rates_bps
    token_prices = devices.joule_prices * (pass_s * column("drafting_w") + token_bits * column("bit_j"))
    count = len(weights)

    # [length, 1]
    candidate_lengths = np.arange(max_length + 1)[:, None]
    # [length, device]: a round's tokens less the price of its energy, and its time outside the server.
    gains = expected_tokens(acceptance, candidate_lengths) - token_prices * candidate_lengths
    away_s = candidate_lengths * token_s + column("rtt_s")
    # A draft also waits for half of the step that it finds running, unless it is the only one.
    steps_per_round = 1.5 - 0.5 / count

    # The step time depends on the lengths, and the best lengths on the step time. Iterate both to a fixed point.
    # [price, 1, 1]
    step_s = np.full((len(_ROW_PRICES), 1, 1), observations.step_s(1, 1))
    for _ in range(_FIXED_POINT_ITERATIONS):
        # [price, length, device]
        rounds_s = away_s + steps_per_round * step_s
        net_rates = (gains - _ROW_PRICES / weights * (candidate_lengths + 1)) / rounds_s
        # [price, 1, device]
        chosen_lengths = net_rates.argmax(1, keepdims=True)
        # The chance that each device has a draft in a given step. Every step has at least one draft.
        in_step = step_s / np.take_along_axis(rounds_s, chosen_lengths, 1)
        in_step /= np.minimum(1, in_step.sum(2, keepdims=True))
        rows = (in_step * (chosen_lengths + 1)).sum(2, keepdims=True)
        step_s = observations.step_s(rows, in_step.sum(2, keepdims=True))

    # [price, device]
    chosen_rounds_s = np.take_along_axis(away_s + steps_per_round * step_s, chosen_lengths, 1)[:, 0]
    chosen_gains = gains[chosen_lengths[:, 0], np.arange(count)]
    best_price = (weights * chosen_gains / chosen_rounds_s).sum(1).argmax()

    # [device]
    best_lengths = chosen_lengths[best_price, 0]
    best_rates = net_rates[best_price].max(0).clip(0)
    # One more token pays while its chance of acceptance exceeds its price, including the time that it adds. The floor
    # ends a doubtful draft at that point, so a confident one may run to about twice the best mean length.
    row_price = float(_ROW_PRICES[best_price, 0, 0])
    prices = row_price / weights + token_prices + token_s * best_rates
    lengths = np.minimum(np.where(best_lengths > 0, 2 * best_lengths + 1, 0), max_length)
    floors = (prices / np.maximum(acceptance, 0.01)).clip(0, 1)
    columns = [array.tolist() for array in (lengths, floors, weights)]
    plans = {
        id_: Plan(length, floor, priority=weight, server_drafts=False)
        for id_, length, floor, weight in zip(observations.devices, *columns, strict=True)
    }
    # Each of the other devices is at the server for about half of the time.
    return plans, ServerLoad(float(step_s[best_price, 0, 0]), row_price, busy=1 - 0.5 ** (count - 1))
