"""The order in which a device tries its servers."""

from collections import Counter
from random import Random

from edgespec.drafting.server_ring import ServerRing, least_loaded_first


def test_a_waiting_reply_counts_as_two_that_run():
    assert least_loaded_first([("a", 1, 2), ("b", 4, 0), ("c", 0, 1)], Random(0)) == ["c", "b", "a"]


def test_devices_spread_over_servers_with_equal_loads():
    rng = Random(0)
    firsts = Counter(least_loaded_first([("a", 3, 0), ("b", 3, 0)], rng)[0] for _ in range(200))
    assert min(firsts["a"], firsts["b"]) > 75


def test_new_servers_come_next_and_the_current_one_stays_until_the_device_moves_on():
    ring = ServerRing("abc")
    ring.refresh("cd")
    assert "".join(ring.servers) == "adc"
    ring.move_on()
    ring.refresh("cd")
    assert "".join(ring.servers) == "dc"
