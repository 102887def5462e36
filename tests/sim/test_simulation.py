"""Whole runs, against results that can be worked out by hand."""

import numpy as np
import pytest

from edgespec import sim
from tests.sim.runs import SHORT, column

# In the `one_phone` scenario, a lockstep round with a draft of four tokens takes 4 * 10 + 20 + 40 ms.
FOUR_TOKEN_DRAFTS = {"policy": "fixed", "policy.length": 4, "mode": "lockstep"}
ROUND_S = 0.1


def tokens_per_round(acceptance, draft_length):
    """The expected number of tokens from one verified draft (Leviathan et al., 2023, equation 1)."""
    return (1 - acceptance ** (draft_length + 1)) / (1 - acceptance)


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_lockstep_goodput_and_power_match_their_closed_forms(one_phone, rule):
    result = sim.run(one_phone, FOUR_TOKEN_DRAFTS | {"rule": rule})
    assert result.goodput_tokens_per_s == pytest.approx(tokens_per_round(0.8, 4) / ROUND_S, rel=0.03)

    idle_w = 1
    wifi_w = 0.13286
    # The draft model draws 4 W for 40 ms of each round.
    drafting_w = 4 * 0.04 / ROUND_S
    assert result.devices[0]["power_w"] == pytest.approx(idle_w + wifi_w + drafting_w, rel=0.02)


def test_the_server_alone_gives_one_token_a_step(one_phone):
    result = sim.run(one_phone, SHORT | {"policy": "server-only"})
    assert result.goodput_tokens_per_s == pytest.approx(1 / 0.04, rel=0.01)


def test_the_device_alone_runs_a_model_of_the_targets_size_and_uploads_nothing(one_phone):
    result = sim.run(one_phone, SHORT | {"policy": "device-only", "models.size_ratio": 5})
    assert result.goodput_tokens_per_s == pytest.approx(1 / (5 * 0.01), rel=0.01)
    assert result.devices[0]["uplink_bytes"] == 0


@pytest.mark.long
def test_the_search_finds_the_best_fixed_length(one_phone):
    changes = {"policy": "best-fixed", "mode": "lockstep", "devices.one.acceptance": 0.6, "duration": "100s"}
    result = sim.run(one_phone, changes)
    # Goodput peaks at a length of 3, whose round takes 90 ms. At 2 and 4 it is within 3% of that.
    assert result.scenario["policies"]["fixed"]["length"] in (2, 3, 4)
    assert result.goodput_tokens_per_s == pytest.approx(tokens_per_round(0.6, 3) / 0.09, rel=0.05)


def test_each_uploaded_probability_costs_four_bytes(one_phone):
    def bytes_per_drafted_token(top_k):
        result = sim.run(one_phone, SHORT | FOUR_TOKEN_DRAFTS | {"upload_top_k": top_k})
        rounds = 8 / ROUND_S
        return result.devices[0]["uplink_bytes"] / (4 * rounds)

    assert bytes_per_drafted_token(1024) - bytes_per_drafted_token(24) == pytest.approx(4 * 1000, rel=0.03)


def test_every_policy_meets_the_same_devices_channels_and_requests():
    joint = sim.run("crowd", SHORT | {"policy": "joint", "users": 12})
    multi_spin = sim.run("crowd", SHORT | {"policy": "multi-spin", "users": 12})
    assert joint.goodput_tokens_per_s != multi_spin.goodput_tokens_per_s
    assert np.array_equal(column(joint.devices, "acceptance"), column(multi_spin.devices, "acceptance"))
    assert np.array_equal(column(joint.timeline, "snr_db"), column(multi_spin.timeline, "snr_db"))
    assert np.array_equal(column(joint.replies, "asked_s"), column(multi_spin.replies, "asked_s"))


def test_poisson_arrivals_have_exponential_gaps_at_their_rate():
    changes = {
        "policy": "server-only",
        "users": 4,
        "workload.rate": "20/s",
        "workload.prompt_tokens": 1,
        "workload.reply_tokens": 1,
    }
    gaps_s = np.diff(column(sim.run("crowd", changes).replies, "asked_s"))
    assert gaps_s.mean() == pytest.approx(1 / 20, rel=0.1)
    assert gaps_s.std() == pytest.approx(1 / 20, rel=0.1)


def test_a_reply_survives_an_outage_that_outlasts_the_servers_timeout():
    changes = {"cell.outage_rate": "3/min", "cell.outage": "70s", "duration": "4min", "warmup": "0s"}
    finished = [reply for reply in sim.run("gelato", changes).replies if reply["latency_s"]]
    assert any(reply["longest_gap_s"] > 70 and reply["tokens"] >= 400 for reply in finished)


def test_a_server_that_drafts_for_a_plain_client_takes_the_time_of_its_passes(one_phone):
    # With a perfect draft model, n passes of 10 ms and a step of 40 ms give n + 1 tokens, which tends to 100 a second.
    changes = {"devices.one.drafts": False, "devices.one.acceptance": 1, "policy": "joint", "mode": "stream"}
    profile = sim.run(one_phone, SHORT).scenario["devices"]["one"]["profile"]
    plain = sim.run(one_phone, SHORT | changes)
    drafted = sim.run(one_phone, SHORT | changes | {"server.draft_profile": profile})
    assert plain.goodput_tokens_per_s == pytest.approx(1 / 0.04, rel=0.01)
    assert 3 / 0.06 < drafted.goodput_tokens_per_s < 9 / 0.12
    assert drafted.devices[0]["busy_s"] == 0
