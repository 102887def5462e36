"""How one simulated phone chooses among several servers, and what a handover does to its reply.

Each base station has a server beside it. The stations stand in a row, and their servers repeat: with three servers,
station 3 has server 0 again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from statistics import fmean

from edgespec.core.messages import Plan
from edgespec.drafting.server_ring import least_loaded_first
from edgespec.sim.phone import Phone
from edgespec.sim.route import Deliver, Route
from edgespec.sim.scenario import Scenario
from edgespec.sim.site import Site
from edgespec.sim.virtual_time import Clock


class Association:
    """A phone's `Directory`. It knows only what the servers have last announced, and where the phone is."""

    def __init__(self, scenario: Scenario, device: int, sites: Sequence[Site], route: Route, clock: Clock) -> None:
        self._config = scenario.servers
        self._end_s = scenario.end_s
        self._sites = sites
        self._route = route
        self._clock = clock
        self._rng = Random(f"{scenario.seed} {device}")
        self._first_station = self._rng.randrange(len(sites))
        self._has_chosen = False

    def nearest_server(self) -> int:
        stations_passed = self._route.station(self._clock.now) or 0
        return (self._first_station + stations_passed) % len(self._sites)

    def for_new_reply(self) -> Sequence[Site]:
        if self._has_chosen and self._config.choose == "once" and self._config.association != "nearest":
            return ()
        self._has_chosen = True
        return self.available()

    def available(self) -> Sequence[Site]:
        loads = {site: site.announcement for site in self._sites if site.announcement}
        if self._config.association == "nearest":
            # After the nearest come the stations that lie ahead.
            nearest = self.nearest_server()
            return sorted(loads, key=lambda site: (site.number - nearest) % len(self._sites))
        if self._config.association == "least-loaded" or not loads:
            return least_loaded_first([(site, load.running, load.waiting) for site, load in loads.items()], self._rng)
        # The ranking is the same, but a reply counts as what it is predicted to have left, in average replies.
        unit = fmean(load.mean_reply_tokens for load in loads.values())
        weighted = [(site, load.running_tokens / unit, load.waiting_tokens / unit) for site, load in loads.items()]
        return least_loaded_first(weighted, self._rng)

    def move_at_handovers(self, phone: Phone) -> None:
        """From now on, each handover moves the phone's reply to the new station's server, if that is announced."""
        handover_at = self._route.next_handover_at(self._clock.now)
        if handover_at <= self._end_s:
            self._clock.at(handover_at, partial(self._hand_over, phone))

    def _hand_over(self, phone: Phone) -> None:
        site = self._sites[self.nearest_server()]
        if site.announcement and site is not phone.server:
            phone.resume(*self.available())
        self.move_at_handovers(phone)


class BackhaulRoute(Route):
    """Adds `delay_s` to each direction of `route`, while the phone's call is to a server other than the nearest."""

    def __init__(self, clock: Clock, route: Route, delay_s: float, nearest_server: Callable[[], int]) -> None:
        self._clock = clock
        self._route = route
        self._delay_s = delay_s
        self._nearest_server = nearest_server
        self._server = 0
        # When the last message in each direction leaves the backhaul. None may pass it when the delay falls.
        self._up_done_at = 0.0
        self._down_done_at = 0.0

    def send_up(self, size_bytes: int, deliver: Deliver) -> None:
        self._route.send_up(size_bytes, partial(self._forward_up, self._server, deliver))

    def send_down(self, size_bytes: int, deliver: Deliver) -> None:
        self._down_done_at = max(self._down_done_at, self._arrival(self._server))
        self._clock.at(self._down_done_at, partial(self._route.send_down, size_bytes, deliver))

    def attach(self, server: int) -> None:
        self._server = server
        self._route.attach(server)

    def channel(self, now: float) -> tuple[float, float]:
        return self._route.channel(now)

    def measure(self, now: float) -> dict[str, float]:
        return self._route.measure(now)

    def follow(self, plan: Plan) -> None:
        self._route.follow(plan)

    def release(self) -> None:
        self._route.release()

    def _forward_up(self, server: int, deliver: Deliver) -> None:
        self._up_done_at = max(self._up_done_at, self._arrival(server))
        self._clock.at(self._up_done_at, deliver)

    def _arrival(self, server: int) -> float:
        return self._clock.now + (0.0 if server == self._nearest_server() else self._delay_s)
