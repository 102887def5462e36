"""One run: builds the server, the links and the phones, lets virtual time pass, and takes readings."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from edgespec.config import schema
from edgespec.core import messages
from edgespec.core.messages import MAX_DRAFT_LENGTH, WEIGHTED_RULES, Mode
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.stats import DeviceStats
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim import sources
from edgespec.sim.experiment import Drawn, Experiment
from edgespec.sim.phone import Phone, PhoneDrafter, Route
from edgespec.sim.radio.cell import Band, Schemes
from edgespec.sim.radio.channel import Channel
from edgespec.sim.radio.links import Medium, TracePipe
from edgespec.sim.results import COUNTS, Result, Row, summarise
from edgespec.sim.traces import Series
from edgespec.sim.virtual_time import Clock, SimulatedServer
from edgespec.sim.workload import Workload
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier
from edgespec.wire.link import Link, parse_link

_READINGS = 120

# Is told what part of the run is done.
Progress = Callable[[float], object]


def simulate(experiment: Experiment, progress: Progress = lambda done: None) -> Result:
    if experiment.scenario.policy == BEST_FIXED:
        return _best_fixed(experiment, progress)
    scenario, drawn = experiment.scenario, experiment.devices
    mode: Mode = "lockstep" if scenario.mode == "lockstep" else "stream"
    clock = Clock()
    with ExitStack() as stack:
        source: sources.Source
        if scenario.models.kind == "real":
            rows = experiment.server.curve(1).max_rows
            source = sources.Real(scenario, len(drawn), experiment.prompts, experiment.head, rows, stack)
        else:
            filled = mode == "lockstep" and scenario.rule in WEIGHTED_RULES
            source = sources.Tables(scenario, [each.acceptance for each in drawn], experiment.recording, filled)
        phones = build(experiment, source, clock)
        workload = Workload(experiment, mode, clock, phones, source)
        timeline = _run(clock, phones, scenario.warmup_s, scenario.duration_s, progress)
    devices = [
        {
            "device": device,
            "group": values.group,
            "weight": phone.stats.weight,
            "acceptance": values.acceptance if scenario.models.kind == "synthetic" else None,
            "pass_s": experiment.profiles[values.group].curve(values.slowdown).seconds(1),
            "budget_w": values.power_budget_w or None,
            "infeasible": phone.stats.meter.infeasible,
        }
        for device, (values, phone) in enumerate(zip(drawn, phones, strict=True))
    ]
    return summarise(
        schema.write(scenario), scenario.warmup_s, scenario.duration_s, devices, workload.replies(), timeline
    )


def build(experiment: Experiment, source: sources.Models, clock: Clock) -> list[Phone]:
    """The phones, each with its link to one server."""
    scenario = experiment.scenario
    curve, context = (
        experiment.server.curve(scenario.server.slowdown),
        min(scenario.server.context, source.cache_tokens),
    )
    verifier = Verifier(
        messages.ModelInfo("target", bytes(16), bytes(16), len(source.vocabulary.pieces), context, exact=True),
        source.vocabulary,
        curve,
        Planner(experiment.policy(), scenario.policy),
        cache_tokens=source.cache_tokens,
        sequences=source.sequences,
        lossy=True,
        head=source.head,
    )
    server = SimulatedServer(
        clock, verifier, source.target, curve, scenario.server.overhead_s, scenario.server.latency_s
    )
    phones, routes = [], _Routes(experiment)
    for device, values in enumerate(experiment.devices):
        group, profile = scenario.devices[values.group], experiment.profiles[values.group]
        curves = profile.curve(values.slowdown), profile.curve(values.slowdown * scenario.models.size_ratio)
        model = PhoneDrafter(source.drafters[device], curves[0], source.vocabulary, curves[1])
        meter = EnergyMeter(replace(profile, radio=group.radio or profile.radio), values.power_budget_w)
        route, stats = routes.make(device, values), DeviceStats(meter, group.weight)
        phones.append(
            Phone(clock, server, route, model, stats, lookup=scenario.models.lookup, top_k=scenario.upload_top_k)
        )
    return phones


class _Routes:
    def __init__(self, experiment: Experiment) -> None:
        self._scenario, self._traces = experiment.scenario, experiment.links
        cell, end_s = self._scenario.cell, self._scenario.warmup_s + self._scenario.duration_s
        self._band = Band(cell, Schemes(experiment.bler) if cell.rate == "mcs" else None, end_s)
        self._medium = Medium(self._scenario.access_point)

    def make(self, device: int, values: Drawn) -> Route:
        cell, trace = self._scenario.cell, self._traces.get(values.group)
        kind = self._scenario.devices[values.group].link
        seed, entropy = self._scenario.seed << 16 | device, [self._scenario.seed, 1, device]
        if kind == "access-point":
            return self._medium.route(seed)
        if kind == "cell" and (trace is None or isinstance(trace, Series)):
            channel = Channel(cell, values.distance_m, values.transmit_power_dbm, values.speed_mps, trace, entropy)
            return self._band.route(channel, values.transmit_power_dbm)
        link = Link(cell.rtt_s) if kind == "cell" else parse_link(kind)
        up, down = link.pipes(seed)
        if trace is None:
            return Route(up, down, lambda now: (link.up_bps if link.up_bps < math.inf else 0.0, 0.0))
        start_s = np.random.default_rng(entropy).random() * float(trace[0][-1])
        recorded = TracePipe(trace[0], start_s, up)
        return Route(recorded, TracePipe(trace[1], start_s, down), lambda now: (recorded.recent_bps(now), 0.0))


def _run(clock: Clock, phones: list[Phone], warmup_s: float, duration_s: float, progress: Progress) -> list[Row]:
    """Takes a reading of each device at even times. Its counts are for the time since the last."""
    before = math.ceil(_READINGS * min(1, warmup_s / duration_s))
    times = [*np.linspace(0, warmup_s, before + 1)[1:], *(warmup_s + np.linspace(0, duration_s, _READINGS + 1)[1:])]
    timeline, counted = [], [_counts(phone, 0.0) for phone in phones]
    for time_s in map(float, times):
        since_s = clock.now
        clock.run(time_s)
        for device, phone in enumerate(phones):
            counts, plan = _counts(phone, time_s), phone.device and phone.device.plan
            _, snr = phone.stats.channel(time_s)
            added = {name: value - counted[device][name] for name, value in counts.items()}
            counted[device] = counts
            timeline.append(
                {"device": device, "time_s": time_s}
                | added
                | {
                    "tokens_per_s": added["tokens"] / (time_s - since_s),
                    "power_w": added["energy_j"] / (time_s - since_s),
                    "backlog_j": phone.stats.meter.backlog_j,
                    "draft_length": plan.draft_length if plan else None,
                    "uplink_share": plan.uplink_share or None if plan else None,
                    "snr_db": 10 * math.log10(snr) if snr else None,
                }
            )
        progress(time_s / times[-1])
    return timeline


def _counts(phone: Phone, now: float) -> Row:
    phone.stats.meter.advance(now)
    return {name: getattr(phone, name) for name in COUNTS} | {"energy_j": phone.stats.meter.energy_j}


def _best_fixed(experiment: Experiment, progress: Progress) -> Result:
    """Tries each length until two in a row are no better. One that keeps to the budgets beats any that does not."""
    scenario, results = experiment.scenario, []

    def merit(result: Result) -> tuple[bool, float]:
        return result.summary["within_budgets"], result.goodput_tokens_per_s

    for length in range(MAX_DRAFT_LENGTH + 1):
        fixed = scenario.with_parameters("fixed", scenario.parameters | {"length": length})
        results.append(simulate(replace(experiment, scenario=fixed)))
        progress(length / (length + 2))
        if length > 2 and max(map(merit, results[-2:])) <= max(map(merit, results[:-2])):
            break
    return max(results, key=merit)
