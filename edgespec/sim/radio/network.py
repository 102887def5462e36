"""Gives each phone the link that its group names."""

import math

import numpy as np

from edgespec.drafting.energy import EnergyMeter
from edgespec.sim.experiment import Experiment
from edgespec.sim.radio.cell import Band, CellRoute
from edgespec.sim.radio.channel import RadioChannel
from edgespec.sim.radio.link_adaptation import LinkAdaptation
from edgespec.sim.radio.mahimahi import TracePipe
from edgespec.sim.radio.wifi import WifiMedium
from edgespec.sim.route import PipeRoute, Route
from edgespec.sim.traces import PacketTrace, Series
from edgespec.sim.virtual_time import Clock
from edgespec.wire.link import Link, parse_link


class Network:
    """Holds what phones share: one Wi-Fi channel, and a cellular band for each of the `servers` to share out."""

    def __init__(self, experiment: Experiment, clock: Clock, servers: int) -> None:
        scenario = experiment.scenario
        self._experiment = experiment
        self._clock = clock
        adaptation = LinkAdaptation(experiment.bler) if scenario.cell.rate == "mcs" else None
        end_s = scenario.warmup_s + scenario.duration_s
        self._bands = [Band(scenario.cell, adaptation, end_s) for _ in range(servers)]
        self._wifi = WifiMedium(scenario.access_point)

    def route(self, device: int, meter: EnergyMeter) -> Route:
        """Links one phone. In a cell, its time on the air is charged to `meter`."""
        scenario = self._experiment.scenario
        parameters = self._experiment.devices[device]
        kind = scenario.devices[parameters.group].link
        trace = self._experiment.link_traces.get(parameters.group)
        packet_seed = scenario.seed << 16 | device
        channel_seed = [scenario.seed, 1, device]

        if kind == "access-point":
            return PipeRoute(self._clock, *self._wifi.pipes(packet_seed), lambda now: scenario.access_point.rate_bps)
        if kind == "cell" and not isinstance(trace, PacketTrace):
            if parameters.snr_db is not None:
                trace = Series(np.zeros(1), np.array([parameters.snr_db]))
            power_dbm = parameters.transmit_power_dbm
            channel = RadioChannel(
                scenario.cell, parameters.distance_m, power_dbm, parameters.speed_mps, trace, channel_seed
            )
            return CellRoute(self._clock, self._bands, channel, power_dbm, meter)

        # The phone has a link of its own. A packet trace in the cell takes only the cell's round trip.
        link = Link(scenario.cell.rtt_s) if kind == "cell" else parse_link(kind)
        up, down = link.pipes(packet_seed)
        if not isinstance(trace, PacketTrace):
            reported_bps = link.up_bps if link.up_bps < math.inf else 0.0
            return PipeRoute(self._clock, up, down, lambda now: reported_bps)
        start_s = np.random.default_rng(channel_seed).random() * float(trace.up_s[-1])
        traced_up = TracePipe(trace.up_s, start_s, up)
        traced_down = TracePipe(trace.down_s, start_s, down)
        return PipeRoute(self._clock, traced_up, traced_down, traced_up.recent_bps)
