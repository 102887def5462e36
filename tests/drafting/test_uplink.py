"""The window of unacknowledged hints."""

from edgespec.core.messages import Commit
from edgespec.drafting.uplink import Uplink


def room_after_each(round_trips_s):
    """Sends one message for each round trip, and returns the room for hints after each acknowledgement."""
    uplink = Uplink(rtt_s=0.02)
    rooms = []
    for number, round_trip_s in enumerate(round_trips_s, 1):
        uplink.record_message(1, 0, now=number)
        uplink.acknowledge(Commit(0, (), "", received=number, step_s=0.04), now=number + round_trip_s)
        rooms.append(uplink.room_for_hints(number + round_trip_s))
    return rooms


def test_the_window_opens_again_on_a_route_that_has_become_longer():
    rooms = room_after_each([0.08] * 35)
    assert min(rooms) < 10
    assert rooms[-1] > 100


def test_the_window_stays_small_while_the_round_trip_keeps_growing():
    assert room_after_each([0.05 * number for number in range(1, 18)])[-1] < 10
