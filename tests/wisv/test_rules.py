"""The WISV rules from end to end, in the simulator and in a real daemon."""

import pytest

import edgespec
from edgespec import sim
from tests.conftest import serving
from tests.wisv.models import DRAFTER, STATE_SIZE, TARGET, write_lenient_head


def simulate(rule):
    return sim.run("wisv", {"rule": rule, "duration": "30s"})


def test_wisv_accepts_more_mismatches_on_a_poor_link_and_uploads_less_than_wisv_full():
    wisv = simulate("wisv")
    good_link, poor_link = (device["relaxed"] / device["tokens"] for device in wisv.devices)
    assert 0 < 1.5 * good_link < poor_link

    full = simulate("wisv-full")
    assert full.summary["uplink_bytes_per_token"] > 2 * wisv.summary["uplink_bytes_per_token"]


def test_the_exact_rule_and_stream_mode_accept_no_mismatch():
    assert simulate("coupled").summary["relaxed_share"] == 0
    assert sim.run("wisv", {"mode": "stream", "duration": "5s"}).summary["relaxed_share"] == 0


@pytest.mark.long
def test_a_daemon_accepts_mismatches_only_for_requests_that_name_a_lossy_rule(tmp_path):
    head = write_lenient_head(tmp_path / "head.json")
    with (
        serving("--policy=fixed", "--lossy", "--wisv-head", head, target=TARGET) as daemon,
        edgespec.connect(daemon.address, drafter=DRAFTER) as client,
    ):

        def generate(rule):
            reply = client.generate(
                "Tell me a story.", mode="lockstep", rule=rule, seed=1, temperature=0, max_tokens=24
            )
            list(reply)
            return reply.totals

        exact = generate("coupled")
        wisv = generate("wisv")
        full = generate("wisv-full")

    assert exact.relaxed == 0
    assert wisv.relaxed == full.relaxed > 0
    assert wisv.tokens == full.tokens != exact.tokens
    # `wisv` uploads a float16 hidden state for each mismatch, and `wisv-full` one for every draft token.
    mismatch_state_bytes = 2 * STATE_SIZE * wisv.relaxed
    assert exact.uplink_bytes < mismatch_state_bytes < wisv.uplink_bytes < full.uplink_bytes
