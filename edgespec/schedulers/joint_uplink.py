"""The joint policy's choice for lockstep devices on a shared uplink: a draft length, a share and a power together.

A busy server begins a step as soon as the last one ends. So a draft that misses a step by a millisecond waits for the
whole of the next, and a round's time is a staircase in its upload time.

The band gets a price, like a row or a joule. At each price, every device picks the length, share and power with the
most tokens per second after all prices are paid. The lowest price at which the shares fit in the band is kept.

All choices are tried at once. A comment gives each array's axes, such as [length, share, power, device].
"""

from typing import NamedTuple

import numpy as np

from edgespec.core.messages import Plan
from edgespec.schedulers.joint_terms import DeviceTerms, Limits
from edgespec.schedulers.policy import RESTING_SHARE, Array, Observations, expected_tokens

# The shares to try, as multiples of an equal one, and the powers, as fractions of the highest.
_SHARE_FACTORS = np.array([0.05, 0.25, 0.4, 0.55, 0.75, 1, 1.3, 1.7, 2.2, 3])
_POWER_FRACTIONS = 10 ** (-np.array([0, 3, 6, 10, 15]) / 10)
# The band's prices to try. At 1, an equal share costs a device all the tokens that it can get.
_BAND_PRICES = np.append(0, np.geomspace(0.02, 3, 24))
# The shares are coarse, so they may add up to this much of the band. They are then scaled to fill it.
_OVERBOOKING = 1.05
# What a round with no tokens uploads. Any other has its headers in `token_bits`.
_EMPTY_DRAFT_BITS = 800
# The standard deviation of a draft's arrival: a part of its upload time, and a part of a step.
_UPLOAD_JITTER = 0.15
_STEP_JITTER = 0.02
# A draft may run on while it is confident, which is as if its acceptance rate were raised to a power. Where a token
# takes longer to upload than to draft, the share was sized for the mean length, so the draft may run on less.
_CONFIDENT_EXPONENT = 0.3
_UPLOAD_BOUND_EXPONENT = 0.75


class ServerLoad(NamedTuple):
    """What all devices' drafts together do to the server."""

    step_s: float
    # The tokens that all replies lose for one more row.
    row_price: float
    # The chance that a draft finds a step running.
    busy: float


def plan_uplink(
    observations: Observations, devices: DeviceTerms, load: ServerLoad, snrs: Array, sending: Array, limits: Limits
) -> dict[int, Plan]:
    """`snrs` is the forecast for each device's upload, and `sending` says which will upload before the next plan."""
    column = observations.column
    each = np.arange(len(snrs))
    band = devices.equal_shares.sum()
    equal_share = band / max(1, sending.sum())
    # [share]
    shares = np.minimum(band, _SHARE_FACTORS * equal_share)
    # [power, device]. These are 0 where the power cannot be set.
    fractions = _POWER_FRACTIONS if limits.power_control else _POWER_FRACTIONS[:1]
    powers_w = fractions[:, None] * column("max_transmit_power_w")

    # [share, power, device]
    rates_bps = observations.rates_bps(shares[:, None, None], powers_w, snrs)
    bit_j = np.where(powers_w > 0, observations.transmitting_w(powers_w) / rates_bps, column("bit_j"))
    token_j = column("pass_s") * column("drafting_w") + column("token_bits") * bit_j
    row_prices = load.row_price / devices.weights
    token_prices = devices.joule_prices * token_j + row_prices

    # [length, share, power, device]
    lengths = np.arange(limits.max_length + 1)[:, None, None, None]
    acceptance = column("acceptance")
    upload_s = np.maximum(lengths * column("token_bits"), _EMPTY_DRAFT_BITS) / rates_bps
    rounds_s = _round_s(lengths * column("pass_s") + column("rtt_s"), upload_s, load)
    round_prices = lengths * token_prices + row_prices
    net_rates = (expected_tokens(acceptance, lengths) - round_prices) / rounds_s

    # [share, length and power, device]
    rates_by_share = net_rates.swapaxes(0, 1).reshape(len(shares), -1, len(each))
    # [device]: the index of each one's choice.
    share = _divide_band(devices.weights * rates_by_share.max(1), shares / equal_share, sending)
    length, power = np.divmod(rates_by_share.argmax(1)[share, each], len(powers_w))

    # [length, device]
    rounds_s = rounds_s[:, share, power, each]
    is_upload_bound = column("token_bits") / rates_bps[share, power, each] > column("pass_s")
    confident_acceptance = acceptance ** np.where(is_upload_bound, _UPLOAD_BOUND_EXPONENT, _CONFIDENT_EXPONENT)
    confident_tokens = expected_tokens(confident_acceptance, lengths[:, 0, 0])
    confident_rates = (confident_tokens - round_prices[:, share, power, each]) / rounds_s

    # [device]. One more token pays while its chance of acceptance exceeds its price, including the time that it adds.
    longest = np.where(length > 0, np.maximum(length, confident_rates.argmax(0)), 0)
    token_s = (rounds_s[longest, each] - rounds_s[0]) / np.maximum(longest, 1)
    prices = token_prices[share, power, each] + token_s * net_rates[length, share, power, each].clip(0)
    floors = (prices / np.maximum(acceptance, 0.01)).clip(0, 1)
    planned_shares = shares[share] * np.where(sending, 1, RESTING_SHARE)
    planned_shares *= band / planned_shares.sum()
    columns = [array.tolist() for array in (longest, floors, planned_shares, devices.weights, powers_w[power, each])]
    return {
        id_: Plan(length, floor, min(1, share), priority=weight, server_drafts=False, transmit_power_w=power_w or None)
        for id_, length, floor, share, weight, power_w in zip(observations.devices, *columns, strict=True)
    }


def _round_s(other_s: Array, upload_s: Array, load: ServerLoad) -> Array:
    """Returns the expected time of a round that spends `upload_s` uploading, and `other_s` drafting and travelling."""
    # These are counted in steps.
    away = (other_s + upload_s) / load.step_s
    jitter = _UPLOAD_JITTER * upload_s / load.step_s + _STEP_JITTER
    # This is `away` rounded up, with a soft edge. The tanh is close to a normal distribution's CDF.
    nearest = np.round(away)
    staircase = nearest + 0.5 + 0.5 * np.tanh(0.85 * (away - nearest) / jitter)
    # With a jitter of a step or so, the staircase becomes a ramp: the draft waits for half a step.
    sharpness = np.exp(-4 * jitter**2)
    verified_at = np.maximum(1, sharpness * staircase + (1 - sharpness) * (away + 0.5))
    return np.asarray(load.step_s * (1 + away + load.busy * (verified_at - away)))


def _divide_band(values: Array, factors: Array, sending: Array) -> Array:
    """Returns the index of each device's share.

    `values` is what each share is worth, by [share, device]. `factors` gives the shares as multiples of an equal one.
    """
    prices = _BAND_PRICES * abs(values.max(0)).mean()
    # [price, device]
    picks = (values - prices[:, None, None] * factors[:, None]).argmax(1)
    overbooked = (factors[picks] * sending).sum(1) > _OVERBOOKING * sending.sum()
    return np.asarray(picks[min(overbooked.sum(), len(prices) - 1)])
