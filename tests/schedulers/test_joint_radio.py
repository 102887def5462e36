"""How the joint policy uses a base station's measurements in lockstep mode."""

import math

import numpy as np
import pytest

from edgespec.core.cost import CostCurve
from edgespec.schedulers import Observation, Observations
from edgespec.schedulers.fading import FadingForecast
from edgespec.schedulers.gelato import Gelato
from edgespec.schedulers.joint import Joint

SLOW_SERVER = CostCurve({1: 0.15, 512: 0.4})
FAST_SERVER = CostCurve({1: 0.03, 512: 0.4})


def phone(name="a", snr=100.0, **changes):
    values = {
        "device": name,
        "mode": "lockstep",
        "shared": True,
        "has_turn": True,
        "snr": snr,
        "instant_snr": snr,
        "uplink_bps": 1e6 * math.log2(1 + snr),
        "max_transmit_power_w": 0.2,
        "amplifier_efficiency": 0.1,
        "acceptance": 0.8,
        "pass_s": 0.005,
        "token_bits": 32_000,
        "rtt_s": 0.01,
    }
    return Observation(**values | changes)


def plans(*phones, curve=SLOW_SERVER):
    return list(Joint().plan(None, Observations(0.0, curve, dict(enumerate(phones))))[1].values())


def test_a_rate_follows_shannons_formula_in_share_power_and_fading():
    observations = Observations(0.0, SLOW_SERVER, {0: phone()})
    # A tenth of the power and half of the gain leave an SNR of 5, which is 20 in a quarter of the band.
    assert observations.rates_bps(np.array([0.25]), 0.02, [50]) == pytest.approx(250e3 * math.log2(21))
    assert observations.transmitting_w(0.02) == pytest.approx(0.2)


def test_a_phone_lowers_its_power_only_when_it_is_short_of_energy():
    rich, poor = plans(phone("a"), phone("b", backlog_j=2.0))
    assert rich.transmit_power_w == 0.2
    assert poor.transmit_power_w < 0.1
    assert poor.draft_length > 0


def test_the_band_goes_to_the_phones_that_will_send_before_the_next_plan():
    phones = phone("a"), phone("b", has_turn=False)
    assert plans(*phones)[0].uplink_share > 0.95
    # With fast steps, both get their turn before the next plan.
    assert [plan.uplink_share for plan in plans(*phones, curve=FAST_SERVER)] == pytest.approx([0.5, 0.5])


def test_gelato_can_share_the_band_equally_among_the_senders():
    observations = Observations(0.0, SLOW_SERVER, {0: phone(), 1: phone(snr=10), 2: phone(has_turn=False)})
    _, planned = Gelato(senders_only=True).plan(None, observations)
    assert [plan.uplink_share for plan in planned.values()] == pytest.approx([0.5, 0.5, 0], abs=0.01)


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_the_forecast_learns_how_much_of_a_fade_lasts(correlation):
    rng = np.random.default_rng(0)
    forecast = FadingForecast()
    fades = [0.0]
    predicted = []
    for index in range(1500):
        fades.append(correlation * fades[-1] + 0.3 * rng.normal())
        observations = Observations(0.1 * index, SLOW_SERVER, {index: phone(instant_snr=100 * math.exp(fades[-1]))})
        predicted.append(math.log(forecast.snrs(observations)[0] / 100))
    # The best forecast of this process is the correlation times its latest value.
    slope, _ = np.polyfit(fades[-800:], predicted[-800:], 1)
    assert slope == pytest.approx(correlation, abs=0.08)
