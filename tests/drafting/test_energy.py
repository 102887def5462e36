"""The energy that a device counts, by its profile or by its battery."""

import pytest

from edgespec.config.profile import Profile
from edgespec.device import battery
from edgespec.drafting.energy import EnergyMeter

PHONE = Profile({"1": 0.01, "8": 0.02}, idle_power_w=0.5, drafting_power_w=5, radio="lte")


def test_energy_covers_idling_drafting_the_radio_and_its_tail():
    meter = EnergyMeter(PHONE)
    meter.open(0)
    meter.drafted(2, now=3)
    meter.carried(125_000, 250_000, now=5)
    meter.close(10)
    meter.advance(15)
    meter.advance(100)
    radio_j = 1.28804 * 10 + 0.43839 * 1 + 0.05197 * 2 + 1.060 * 11.576
    assert meter.energy_j == pytest.approx(0.5 * 100 + 5 * 2 + radio_j)


def test_the_backlog_drains_at_the_budget_and_saves_no_credit():
    meter = EnergyMeter(PHONE, budget_w=1.5)
    meter.advance(0)
    meter.advance(100)
    meter.drafted(1, now=100)
    meter.advance(102)
    assert meter.backlog_j == pytest.approx(5 - 2 * (1.5 - 0.5))
    assert (meter.infeasible, EnergyMeter(PHONE, budget_w=1.8).infeasible) == (True, False)


def test_the_batterys_reading_replaces_the_profile():
    meter = EnergyMeter(PHONE)
    meter.open(0)
    meter.measured_w = 3
    meter.drafted(2, now=10)
    assert meter.energy_j == 30


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"power_now": "2500000"}, 2.5),
        ({"current_now": "-500000", "voltage_now": "4000000"}, 2.0),
        ({"current_now": "-500", "voltage_now": "4000000"}, 2.0),
        ({"current_now": "2500", "voltage_now": "4000"}, 10.0),
        ({"current_now": "50000", "voltage_now": "4000"}, 0.2),
        ({"power_now": "2500000", "status": "Charging"}, None),
        ({"power_now": "2500000", "scope": "Device"}, None),
        ({"power_now": ""}, None),
        ({}, None),
    ],
)
def test_a_battery_counts_only_while_it_feeds_the_device(tmp_path, monkeypatch, values, expected):
    monkeypatch.setattr(battery, "SUPPLIES", tmp_path)
    (tmp_path / "BAT0").mkdir()
    for name, value in ({"type": "Battery", "status": "Discharging"} | values).items():
        (tmp_path / "BAT0" / name).write_text(f"{value}\n")
    assert battery.battery_w() == expected
