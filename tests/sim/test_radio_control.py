"""What a policy can see and do in a simulated cell, from a user's own file."""

import math

import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from tests.sim.runs import column

BRIEF = {"duration": "3s", "warmup": "0s", "users": 3, "upload_top_k": 32}
WATCHER = """
import numpy as np

from edgespec.schedulers import Plan


class Watcher:
    def plan(self, state, observations):
        state = state or {}
        plans = {}
        for id_, each in observations.devices.items():
            replies = state.setdefault(each.device, set())
            replies.add(id_)
            columns = {
                "name": int(each.device),
                "older": each.group == "older",
                "replies": len(replies),
                "fade": each.instant_snr / each.snr,
            }
            plans[id_] = Plan(np.int64(2), transmit_power_w=np.float32(0.0625), columns=columns)
        return state, plans
"""


@pytest.fixture
def watcher(tmp_path):
    (tmp_path / "watcher.py").write_text(WATCHER)
    return {"policy": tmp_path / "watcher.py"}


def test_a_policy_knows_each_device_and_its_group_from_reply_to_reply(watcher, tmp_path):
    short_replies = {"warmup": "1.5s", "duration": "1s", "workload.reply_tokens": 5, "workload.think": "0s"}
    result = sim.run("mixed-cell", BRIEF | watcher | short_replies, out=tmp_path / "out")
    for device in result.devices:
        assert device["policy_name"] == device["device"]
        assert device["policy_older"] == (device["group"] == "older")
        assert device["transmit_power_w"] == 0.0625
    assert max(column(result.rounds, "reply")) >= 2
    # The latest plan may already be for the device's next reply.
    assert all(row["policy_replies"] - row["reply"] in (1, 2) for row in result.rounds)


def test_a_set_snr_is_the_mean_around_which_a_policy_sees_the_fading(watcher):
    changes = BRIEF | watcher | {"devices.*.snr": "7dB", "cell.carrier": "30GHz"}
    faded = sim.run("cell-edge", changes)
    steady = sim.run("cell-edge", changes | {"cell.fading": "none"})
    assert faded.summary["snr_db"] == steady.summary["snr_db"] == pytest.approx(7)
    assert set(column(steady.rounds, "policy_fade")) == {1}
    assert column(faded.rounds, "policy_fade").std() > 0.4


def test_an_snr_is_refused_for_a_device_outside_the_cell():
    with pytest.raises(UsageError, match=r"devices\.staff\.snr needs link"):
        sim.run("office-gpu", {"devices.staff.snr": "7dB"})


def test_a_phone_with_a_radio_of_its_own_pays_for_its_time_on_the_air():
    changes = {
        "policy": "fixed",
        "duration": "5s",
        "warmup": "2s",
        "users": 1,
        "cell.fading": "none",
        "devices.*.snr": "0dB",
        "devices.*.transmit_power": "50dBm",
        "devices.*.radio": {"amplifier_efficiency": "50%"},
    }
    (phone,) = sim.run("cell-edge", changes).devices
    # At 0 dB, a band of 1 MHz carries 1 Mbit/s. The profile idles at 0.5 W, with 1.288 W for its radio, and drafts
    # with 5.7 W more.
    airtime_s = 8 * phone["uplink_bytes"] / (1e6 * math.log2(2))
    assert phone["energy_j"] == pytest.approx(200 * airtime_s + 5.7 * phone["busy_s"] + 1.788 * 5, rel=0.08)


def test_one_key_of_a_radio_can_be_set_for_all_groups_and_the_rest_stay_the_profiles():
    result = sim.run("mixed-cell", BRIEF | {"duration": "0.1s", "devices.*.radio.amplifier_efficiency": "20%"})
    radio = result.scenario["devices"]["older"]["radio"]
    assert (radio["amplifier_efficiency"], radio["active_power"], radio["tail"]) == (0.2, "1.28804W", "11.576s")


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"devices.*.snr": "7dB", "cell.building": "high-loss"}, "cell.building has no effect"),
        ({"servers.backhaul": "10ms"}, "servers.backhaul has no effect"),
        ({"failures.late.at": "1min"}, "failures.late.at is after the run's end"),
    ],
)
def test_a_setting_without_effect_gives_a_warning(changes, warning, caplog):
    sim.run("cell-edge", BRIEF | {"duration": "0.1s"} | changes)
    assert warning in caplog.text


def test_a_reply_that_stalls_until_the_end_has_that_as_its_longest_gap(one_phone):
    (reply,) = sim.run(one_phone, {"duration": "4s", "warmup": "0s", "failures.crash.at": "2s"}).replies
    assert reply["longest_gap_s"] == pytest.approx(2, abs=0.1)
