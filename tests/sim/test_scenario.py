"""Reading a scenario: its units, its paths, and the errors for mistakes in it."""

import tomllib
from collections import Counter

import pytest
import tomli_w

from edgespec.config import schema
from edgespec.config.catalog import built_in
from edgespec.config.schema import Span
from edgespec.core.errors import UsageError
from edgespec.sim.experiment import prepare
from edgespec.sim.scenario import Scenario, load_scenario
from tests.sim.runs import SCENARIOS

# No setting can express the last two defaults.
POLICY_WITH_ODD_DEFAULTS = """
from dataclasses import dataclass

@dataclass
class BestEffort:
    x: int = 0
    limit: float = float("inf")
    waits_s: tuple = (1, 2)

    def plan(self): ...
"""


@pytest.mark.parametrize("name", [*SCENARIOS, "handover", "failover", "short-first"])
def test_a_resolved_scenario_reads_back_the_same(name):
    scenario = prepare(load_scenario(name, {})).scenario
    text = tomli_w.dumps(schema.write(scenario))
    assert schema.read(Scenario, tomllib.loads(text)) == scenario


def test_values_are_read_as_people_write_them():
    changes = {
        "cell.bandwidth": "2.5 mhz",
        "cell.rtt": "500µs",
        "cell.path_loss": "UMi",
        "devices.*.speed": ["36km/h", "20 m/s"],
        "users": "3",
        "policy": "gelato",
        "policy.v": "2",
    }
    scenario = load_scenario("commute", changes)
    assert scenario.cell.bandwidth_hz == 2.5e6
    assert scenario.cell.rtt_s == 0.0005
    assert scenario.cell.path_loss == "umi"
    assert {group.speed_mps for group in scenario.devices.values()} == {Span(10, 20)}
    assert scenario.users == 3
    assert prepare(scenario).policy().v == 2


def test_any_number_of_users_keeps_the_proportions_of_the_groups():
    groups = load_scenario("commute", {"devices.bus.count": 12, "users": 100}).groups()
    assert Counter(groups) == {"train": 25, "bus": 75}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("cell.bandwith", "1MHz", "unknown key 'cell.bandwith'; did you mean bandwidth"),
        ("cell.bandwidth", "10", r"cell.bandwidth='10'; give a number and its unit \(Hz"),
        ("cell.bandwidth", "-1MHz", "cell.bandwidth='-1MHz' is out of range"),
        ("cell.fading", "raleigh", "did you mean rayleigh"),
        ("cell", "3", "cell must be a table"),
        ("duration.x", "3", "cannot set duration.x"),
        ("devices.older.acceptance", "1.2", "devices.older.acceptance"),
        ("devices.older.distance", "9m..2m", "LOW..HIGH"),
        ("devices.older.count", "1.5", "whole number"),
        ("devices.olde.count", "1", "did you mean older"),
        ("devices.*.count", "0", "add up to 0"),
        ("devices.older.link", "cel", "devices.older.link is neither"),
        ("devices.older.profile", "iphone", "did you mean iphone17"),
        ("devices.older.trace", "missing.csv", "cannot read .*missing.csv"),
        ("workload.prompt_tokens", "20000", "server.context is 16384"),
        ("workload.arrivals", "trace", "go together"),
        ("policy", "multispin", "did you mean multi-spin"),
        ("policy.fairnes", "1", "did you mean fairness"),
        ("policies.gelatto.v", "1", "did you mean gelato"),
        ("users", "1e9", "from 1 to 1000"),
    ],
)
def test_a_mistake_names_its_key(key, value, message):
    with pytest.raises(UsageError, match=message):
        prepare(load_scenario("mixed-cell", {key: value}))


def test_a_users_policy_gets_its_parameters_whatever_its_name_and_defaults(tmp_path):
    # Both names resemble built-in policies, and must not be taken for typing mistakes.
    (tmp_path / "best-effort.py").write_text(POLICY_WITH_ODD_DEFAULTS)
    changes = {"policy": tmp_path / "best-effort.py", "policy.x": 1, "policies.my_gelato.v": 1}
    assert prepare(load_scenario("gelato", changes)).policy().x == 1


def test_a_scenarios_own_key_overrides_a_file_of_channel_parameters(tmp_path):
    (tmp_path / "channel.json").write_text('{"sigmaSF": 4, "corrDistSF": 10, "muK": 9, "sigmaK": 5}')
    cell = load_scenario("gelato", {"cell.parameters": tmp_path / "channel.json", "cell.shadowing": "2dB"}).cell
    assert cell.shadowing_db == 2
    assert cell.shadowing_distance_m == 10
    assert cell.fading == "rician"


def test_paths_are_relative_to_the_scenarios_file_even_one_that_windows_saved(tmp_path):
    (tmp_path / "mine.toml").write_bytes(built_in("server/profiles")["a100-7b"].read_bytes())
    (tmp_path / "scenario.toml").write_text('[server]\r\nprofile = "mine.toml"\r\n', "utf-16")
    experiment = prepare(load_scenario(tmp_path / "scenario.toml", {}))
    assert experiment.server.steps_s["1"] == 0.01354


@pytest.mark.parametrize(("text", "message"), [("duration = 60s", "needs quotes"), ("format = 2", "upgrade")])
def test_a_file_that_cannot_be_read_says_what_to_do(tmp_path, text, message):
    (tmp_path / "scenario.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_scenario(tmp_path / "scenario.toml", {})
