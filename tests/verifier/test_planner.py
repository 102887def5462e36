import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec.core.errors import UsageError
from edgespec.core.messages import Opened, Plan, Report
from edgespec.schedulers.baselines import Fixed
from edgespec.schedulers.registry import BUILT_IN, load_policy
from edgespec.verifier.plan_check import checked_plan
from edgespec.verifier.planner import Planner
from edgespec.wire.link import parse_link
from tests.fakes import Hashing, World, guesser, plain, request

EXAMPLE = Path(__file__).parents[2] / "schedulers/entropy_history.py"


def policy_that(returns):
    source = f"""
from edgespec.schedulers import Plan
class Mine:
    def plan(self, state, seen):
        return {returns}
"""
    return load_policy("mine.py", {}, source)


@pytest.mark.parametrize(
    ("returns", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero at line 5"),
        ("__import__('sys').exit()", "SystemExit"),
        ("None", "TypeError"),
        ("None, {}", "no Plan for device"),
        ("None, dict.fromkeys(seen.devices, 3)", "no Plan for device"),
        ("None, dict.fromkeys(seen.devices, Plan(-1))", "draft_length is -1"),
        ("None, dict.fromkeys(seen.devices, Plan(2.5))", "draft_length is 2.5"),
        ("None, dict.fromkeys(seen.devices, Plan(2, float('nan')))", "probability_floor is nan"),
        ("None, dict.fromkeys(seen.devices, Plan(2, uplink_share=0.8))", "sum of the shares is 1.6"),
        ("None, dict.fromkeys(seen.devices, Plan(2, transmit_power_w=-10))", "transmit_power_w is -10"),
        ("None, dict.fromkeys(seen.devices, Plan(2, columns=[1]))", "columns are a list"),
        ("None, dict.fromkeys(seen.devices, Plan(2, columns={'=1+1': 1}))", "the column '=1+1' is not named"),
        ("None, dict.fromkeys(seen.devices, Plan(2, columns={'arm': 'left'}))", "the column arm is 'left'"),
        ("None, dict.fromkeys(seen.devices, Plan(2, columns={f'c{i}': i for i in range(33)}))", "33 columns"),
    ],
)
def test_a_policy_that_fails_is_named_once_and_the_default_takes_over(returns, words):
    faults = []
    world = World(planner=Planner(policy_that(returns), "mine.py", 1e6, faults.append))
    records = [world.phone(guesser()).ask(request(seed)) for seed in range(2)]
    world.clock.run()
    (fault,) = faults
    assert "mine.py" in fault
    assert words in fault
    assert [record.tokens for record in records] == [plain(Hashing(), request(seed)) for seed in range(2)]
    assert all(record.accepted > 10 for record in records)


def test_a_policy_may_answer_in_numpys_numbers_and_carries_its_state():
    returns = "(state or 0) + 1, dict.fromkeys(seen.devices, Plan(__import__('numpy').int64((state or 0) // 10 % 2)))"
    record = World(policy=policy_that(returns)).reply(request(mode="lockstep", max_tokens=200), guesser(0))
    assert 40 < record.accepted < 90


@pytest.mark.parametrize(
    "number", [np.int64, np.uint8, np.float32, np.float64, np.array, lambda value: np.array([value])]
)
def test_a_plan_in_any_of_numpys_types_becomes_one_that_json_can_hold(number):
    columns = {"queue": number(3), "unknown": np.nan}
    given = Plan(number(2), number(1), alone=np.False_, transmit_power_w=number(4), columns=columns)
    stored = json.loads(json.dumps(vars(checked_plan(7, {np.int64(7): given}))))
    assert stored == vars(Plan(2, 1.0, transmit_power_w=4.0, columns={"queue": 3.0}))
    assert type(stored["draft_length"]) is int


def test_the_powers_of_water_filling_and_an_infinite_column_are_taken():
    weak, dead = (checked_plan(0, {0: Plan(1, transmit_power_w=w, columns={"arm": np.inf})}) for w in (0.0, np.inf))
    assert 0 < weak.transmit_power_w < 1e-9 < 1000 < dead.transmit_power_w < np.inf
    assert weak.columns == {}


@pytest.mark.parametrize(
    ("source", "words"),
    [("def (", "SyntaxError"), ("import nowhere", "ModuleNotFoundError.*line 1"), ("x = 1", "0 public classes")],
)
def test_a_file_that_is_no_policy_is_refused_with_the_cause(source, words):
    with pytest.raises(UsageError, match=words):
        load_policy("mine.py", {}, source)


def test_parameters_are_checked_by_name():
    assert load_policy(str(EXAMPLE), {"history": "3"}, EXAMPLE.read_text()).history == 3
    with pytest.raises(UsageError, match="did you mean max_length"):
        load_policy("gelato", {"maxlength": 3})
    with pytest.raises(UsageError, match=r"policy\.barrier='2min' is out of range"):
        load_policy("fixed", {"barrier": "2min"})


class Watching(Fixed):
    def plan(self, state, observations):
        SEEN.append(observations)
        return super().plan(state, observations)


SEEN = []


def test_a_policy_does_not_see_replies_that_are_queued():
    world = World(Hashing(cache_tokens=150), context=140, policy=Watching())
    for seed in range(4):
        world.phone().ask(request(seed, [1] * 90, 30))
    world.clock.run(0.5)
    SEEN.clear()
    world.clock.run()
    assert {len(each.devices) for each in SEEN} == {1}


def test_a_lockstep_device_forgets_a_slow_opening():
    up, down = parse_link("rtt=20ms").pipes(0)
    late = SimpleNamespace(arrival=lambda size, now: up.arrival(size, max(now, 3)))
    World(policy=Watching()).reply(request(mode="lockstep"), guesser(), pipes=(late, down))
    assert SEEN[-1].column("rtt_s") == pytest.approx(0.02)


EXTREMES = {name: st.sampled_from([0, 1e-40, 1e-3, 1, 1e12]) for name in vars(Report())} | {
    "uplink_bps": st.sampled_from([0, 1, 1e6, 1e12]),
    "snr": st.sampled_from([0, 1e-7, 1, 1e12]),
    "acceptance": st.sampled_from([0, 0.5, 1]),
    "weight": st.sampled_from([0.01, 1, 100]),
    "has_model": st.booleans(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BUILT_IN)
@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.tuples(st.builds(Report, **EXTREMES), st.sampled_from(["stream", "lockstep"])), min_size=1, max_size=4),
    st.sampled_from([1e3, float("inf")]),
)
def test_no_report_that_a_device_may_send_breaks_a_built_in_policy(name, devices, uplink_bps):
    verifier = World(planner=Planner(BUILT_IN[name](), name, uplink_bps)).verifier
    for id_, (report, mode) in enumerate(devices):
        assert isinstance(verifier.receive(id_, request(report=report, mode=mode), 0)[-1][1], Opened)


RADIO_EXTREMES = {
    "instant_snr": st.sampled_from([1e-7, 1, 1e12]),
    "instant_age_s": st.sampled_from([0, 70]),
    "max_transmit_power_w": st.sampled_from([0, 1e-7, 1000]),
    "amplifier_efficiency": st.sampled_from([0.01, 1]),
    "circuit_power_w": st.sampled_from([0, 1000]),
}


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.builds(Report, **EXTREMES), st.fixed_dictionaries(RADIO_EXTREMES)), min_size=1, max_size=4)
)
def test_no_measurement_that_a_radio_controller_may_send_breaks_the_default_policy(devices):
    verifier = World(planner=Planner(BUILT_IN["joint"]())).verifier
    verifier.planner.measure_radio = lambda device, now: devices[int(device)][1]
    for id_, (report, _) in enumerate(devices):
        opening = request(report=report, mode="lockstep", device=str(id_))
        assert isinstance(verifier.receive(id_, opening, now=id_)[-1][1], Opened)
