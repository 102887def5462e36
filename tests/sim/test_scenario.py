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


@pytest.mark.parametrize("name", ["multi-spin", "gelato", "mixed-cell", "commute", "crowd", "office-gpu"])
def test_a_resolved_scenario_reads_back_the_same(name):
    scenario = prepare(load_scenario(name, {})).scenario
    assert schema.read(Scenario, tomllib.loads(tomli_w.dumps(schema.write(scenario)))) == scenario


def test_units_are_read_as_people_write_them():
    changes = {"cell.bandwidth": "2.5 mhz", "cell.rtt": "500µs", "devices.*.speed": ["36km/h", "20 m/s"], "users": "3"}
    scenario = load_scenario("commute", changes | {"policy": "gelato", "policy.v": "2", "cell.path_loss": "UMi"})
    assert scenario.cell.path_loss == "umi"
    assert (scenario.cell.bandwidth_hz, scenario.cell.rtt_s, scenario.users) == (2.5e6, 0.0005, 3)
    assert {group.speed_mps for group in scenario.devices.values()} == {Span(10, 20)}
    assert prepare(scenario).policy().v == 2


def test_any_number_of_users_keeps_the_mix():
    groups = load_scenario("commute", {"devices.bus.count": 12, "users": 100}).groups()
    assert Counter(groups) == {"train": 25, "bus": 75}


@pytest.mark.parametrize(
    ("key", "value", "words"),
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
def test_a_mistake_names_its_key(key, value, words):
    with pytest.raises(UsageError, match=words):
        prepare(load_scenario("mixed-cell", {key: value}))


def test_a_policys_file_keeps_its_parameters_whatever_its_name_and_defaults(tmp_path):
    (tmp_path / "best-effort.py").write_text(
        "from dataclasses import dataclass\n@dataclass\nclass P:\n x: int = 0\n limit: float = float('inf')\n"
        " waits_s: tuple = (1, 2)\n def plan(self): ..."
    )
    changes = {"policy": tmp_path / "best-effort.py", "policy.x": 1, "policies.my_gelato.v": 1}
    assert prepare(load_scenario("gelato", changes)).policy().x == 1


def test_a_key_that_is_given_beats_a_file_of_channel_parameters(tmp_path):
    (tmp_path / "p.json").write_text('{"sigmaSF": 4, "corrDistSF": 10, "muK": 9, "sigmaK": 5}')
    cell = load_scenario("gelato", {"cell.parameters": tmp_path / "p.json", "cell.shadowing": "2dB"}).cell
    assert (cell.shadowing_db, cell.shadowing_distance_m, cell.fading) == (2, 10, "rician")


def test_paths_are_relative_to_the_file_however_it_was_saved(tmp_path):
    (tmp_path / "mine.toml").write_bytes(built_in("server/profiles")["a100-7b"].read_bytes())
    (tmp_path / "s.toml").write_text('[server]\r\nprofile = "mine.toml"\r\n', "utf-16")
    assert prepare(load_scenario(tmp_path / "s.toml", {})).server.steps_s["1"] == 0.01354


@pytest.mark.parametrize(("text", "words"), [("duration = 60s", "needs quotes"), ("format = 2", "upgrade")])
def test_a_file_that_cannot_be_read_says_what_to_do(tmp_path, text, words):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_scenario(tmp_path / "s.toml", {})
