import itertools
import math
import random
from dataclasses import astuple, replace

import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.wire.link import PRESETS, Link, parse_link


def delays(link, size_bytes=100, count=40_000):
    """Returns the delays of messages that are sent too far apart to queue behind each other."""
    pipe = link.pipes(0)[0]
    return np.array([pipe.arrival(size_bytes, n * 1e4) - n * 1e4 for n in range(count)])


def test_settings_are_read_into_si_units():
    link = parse_link("rtt=20ms,jitter=5ms,loss=1%,up=32kbit,down=1.5gbit")
    assert astuple(link) == pytest.approx((0.02, 0.005, 0.01, 32e3, 1.5e9))


def test_what_is_not_set_is_perfect():
    assert parse_link("up=5mbit") == Link(rtt_s=0, jitter_s=0, loss=0, up_bps=5e6, down_bps=math.inf)


def test_settings_override_a_preset_in_any_case_and_spacing():
    assert parse_link(" LTE , RTT = 1 s,") == replace(PRESETS["lte"], rtt_s=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" , ", "the link is empty"),
        ("wify", "unknown link 'wify'; did you mean wifi"),
        ("20ms", "wifi, 5g, lte, 3g, satellite, or settings such as rtt=20ms"),
        ("jiter=5ms", "unknown link setting 'jiter'; did you mean jitter"),
        ("rtt=20ms,lte", "one preset, before its settings"),
        ("wifi,lte", "one preset"),
        ("rtt=1ms,rtt=2ms", "sets rtt twice"),
        ("rtt", "cannot read rtt"),
        ("rtt=20", "us, ms, s"),
        ("rtt=1,5ms", "cannot read rtt='1'"),
        ("loss=0.01", r"unit \(%\)"),
        ("up=5mbps", "kbit, mbit"),
        ("rtt=11s", "0ms to 10s"),
        ("jitter=-1ms", "0ms to 10s"),
        ("loss=31%", "0% to 30%"),
        ("up=0", "1kbit to 100gbit"),
        ("down=101gbit", "1kbit to 100gbit"),
    ],
)
def test_a_mistake_is_named_with_the_way_out(text, words):
    with pytest.raises(UsageError, match=words):
        parse_link(text)


def test_any_text_gives_a_working_link_or_one_line():
    rng = random.Random(0)
    words = ["rtt=", "loss=", "up=", "lte", ",", "=", "0", "30", "-", "e9", ".", "ms", "s", "%", "kbit", "\n", "é"]
    for _ in range(5000):
        try:
            link = parse_link("".join(rng.choices(words, k=rng.randint(0, 5))))
        except UsageError as error:
            assert "\n" not in str(error)
        else:
            assert 0 <= link.pipes(0)[0].arrival(10_000, 0) < math.inf


def test_a_perfect_link_takes_no_time():
    assert Link().pipes(0)[0].arrival(1_000_000, 3.0) == 3.0


@pytest.mark.parametrize("size_bytes", [0, 1, 1448, 1449, 100_000])
def test_a_message_takes_half_a_round_trip_and_its_bits_at_that_directions_rate(size_bytes):
    up, down = Link(rtt_s=0.02, up_bps=32e3, down_bps=1e6).pipes(0)
    assert up.arrival(size_bytes, 5) == pytest.approx(5.01 + size_bytes * 8 / 32e3)
    assert down.arrival(size_bytes, 5) == pytest.approx(5.01 + size_bytes * 8 / 1e6)


def test_messages_queue_and_idle_time_is_not_saved_up():
    up, _ = Link(rtt_s=0.2, up_bps=8e3).pipes(0)
    assert [up.arrival(1000, now) for now in (0, 0, 0.5, 100)] == pytest.approx([1.1, 2.1, 3.1, 101.1])


def test_jitter_is_uniform_and_each_direction_has_half():
    quartiles = np.quantile(delays(Link(rtt_s=0.1, jitter_s=0.04)), [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([0.03, 0.04, 0.05, 0.06, 0.07], abs=5e-4)


def test_a_loss_costs_a_round_trip_and_each_further_one_a_doubling_timeout():
    late_s = (delays(Link(rtt_s=0.1, loss=0.3)) - 0.05).round(4)
    for losses, cost_s in enumerate([0, 0.1, 0.1 + 0.3, 0.1 + 0.3 + 0.6]):
        assert np.mean(late_s == round(cost_s, 4)) == pytest.approx(0.7 * 0.3**losses, rel=0.12)


def test_a_long_message_is_late_when_any_of_its_segments_is_lost():
    late = delays(Link(rtt_s=0.1, loss=0.05), size_bytes=14_480, count=10_000) > 0.06
    assert late.mean() == pytest.approx(1 - 0.95**10, abs=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_no_link_reorders_or_beats_its_rate_or_its_shortest_delay(seed):
    rng = random.Random(seed)
    link = Link(rng.uniform(0, 0.2), rng.uniform(0, 0.2), rng.uniform(0, 0.3), 10 ** rng.uniform(3, 9))
    up, _ = link.pipes(seed)
    shortest_s, previous, total_bytes = max(0, link.rtt_s - link.jitter_s) / 2, 0, 0
    for now in itertools.accumulate(rng.expovariate(20) for _ in range(200)):
        size_bytes = rng.randrange(5000)
        total_bytes += size_bytes
        arrival = up.arrival(size_bytes, now)
        assert arrival >= previous
        assert arrival + 1e-6 >= max(now + 8 * size_bytes / link.up_bps, 8 * total_bytes / link.up_bps) + shortest_s
        previous = arrival


def test_a_seed_replays_whatever_the_other_direction_carries():
    def uplink_arrivals(seed, down_bytes):
        up, down = PRESETS["3g"].pipes(seed)
        return [(up.arrival(100, now), down.arrival(down_bytes, now))[0] for now in range(50)]

    assert uplink_arrivals(1, 0) == uplink_arrivals(1, 9000) != uplink_arrivals(2, 0)
