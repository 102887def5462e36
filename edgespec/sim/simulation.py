"""Runs one experiment: builds the server, the links and the phones, advances the clock, and samples each phone."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from edgespec.config import schema
from edgespec.core.interfaces import TimedDrafter
from edgespec.core.messages import MAX_DRAFT_LENGTH, WEIGHTED_RULES, ModelInfo
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.stats import DeviceStats
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.experiment import Experiment
from edgespec.sim.phone import Phone, PhoneDrafter
from edgespec.sim.radio.network import Network
from edgespec.sim.results import PHONE_COUNTERS, Result, Row, summarise
from edgespec.sim.route import Route
from edgespec.sim.sources import ModelSet, RealSource, ReplaySource, TokenSource
from edgespec.sim.virtual_time import Clock, SimulatedServer
from edgespec.sim.workload import Workload
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier

# How many times each phone is sampled after the warm-up.
_SAMPLES = 120

# A callback that receives the fraction of the run that is done.
Progress = Callable[[float], object]


def simulate(experiment: Experiment, progress: Progress = lambda done: None) -> Result:
    """Runs the experiment once. The same experiment always gives the same result on one platform."""
    scenario = experiment.scenario
    if scenario.policy == BEST_FIXED:
        return _search_fixed_lengths(experiment, progress)

    clock = Clock()
    with ExitStack() as stack:
        source = _token_source(experiment, stack)
        server_drafter = None
        if experiment.server_drafter:
            server_drafter = TimedDrafter(
                source.server_drafter(), experiment.server_drafter.curve(scenario.server.slowdown)
            )
        phones = build(experiment, source, clock, server_drafter)
        workload = Workload(experiment, clock, phones, source)
        timeline = _record_timeline(clock, phones, scenario.warmup_s, scenario.duration_s, progress)
    devices = [_describe_device(experiment, device, phone) for device, phone in enumerate(phones)]
    return summarise(
        schema.write(scenario), scenario.warmup_s, scenario.duration_s, devices, workload.replies(), timeline
    )


def build(
    experiment: Experiment, models: ModelSet, clock: Clock, server_drafter: TimedDrafter | None = None
) -> list[Phone]:
    """Builds one server, and returns the phones that are linked to it."""
    scenario = experiment.scenario
    network = Network(experiment, clock, servers=1)
    routes: dict[str, Route] = {}
    planner = Planner(experiment.policy(), scenario.policy)
    planner.measure_radio = lambda device, now: routes[device].measure(now) if device else {}
    server = _build_server(experiment, models, clock, server_drafter, planner)
    phones = []
    for device, parameters in enumerate(experiment.devices):
        group = scenario.devices[parameters.group]
        profile = experiment.profiles[parameters.group]
        drafter = PhoneDrafter(
            models.drafters[device],
            curve=profile.curve(parameters.slowdown),
            vocabulary=models.vocabulary,
            # In the device-only baseline, the phone runs a model of the target's size.
            alone_curve=profile.curve(parameters.slowdown * scenario.models.size_ratio),
        )
        meter = EnergyMeter(replace(profile, radio=group.radio or profile.radio), parameters.power_budget_w)
        stats = DeviceStats(meter, group.weight)
        route = routes[str(device)] = network.route(device, meter)
        model = drafter if group.drafts else None
        lookup = scenario.models.lookup and group.drafts
        phones.append(Phone(clock, server, route, model, stats, lookup=lookup, top_k=scenario.upload_top_k))
    return phones


def _token_source(experiment: Experiment, stack: ExitStack) -> TokenSource:
    scenario = experiment.scenario
    if scenario.models.kind == "real":
        max_rows = experiment.server.curve(1).max_rows
        return RealSource(scenario, len(experiment.devices), experiment.prompts, experiment.head, max_rows, stack)
    acceptances = [parameters.acceptance for parameters in experiment.devices]
    uploads_distributions = scenario.mode == "lockstep" and scenario.rule in WEIGHTED_RULES
    return ReplaySource(scenario, acceptances, experiment.recording, filled=uploads_distributions)


def _build_server(
    experiment: Experiment, models: ModelSet, clock: Clock, drafter: TimedDrafter | None, planner: Planner
) -> SimulatedServer:
    config = experiment.scenario.server
    curve = experiment.server.curve(config.slowdown)
    context = min(config.context, models.cache_tokens)
    verifier = Verifier(
        ModelInfo("target", bytes(16), bytes(16), len(models.vocabulary.pieces), context, exact=True),
        models.vocabulary,
        curve,
        planner,
        cache_tokens=models.cache_tokens,
        sequences=models.sequences,
        lossy=True,
        head=models.head,
        lookup=config.lookup,
        draft_curve=drafter.curve if drafter else None,
    )
    return SimulatedServer(clock, verifier, models.target, curve, config.overhead_s, config.latency_s, drafter)


def _record_timeline(
    clock: Clock, phones: list[Phone], warmup_s: float, duration_s: float, progress: Progress
) -> list[Row]:
    """Runs the clock to the end, and returns a row for each phone at each sampling time."""
    warmup_samples = math.ceil(_SAMPLES * min(1, warmup_s / duration_s))
    warmup_times_s = np.linspace(0, warmup_s, warmup_samples + 1)[1:]
    measured_times_s = warmup_s + np.linspace(0, duration_s, _SAMPLES + 1)[1:]
    times_s = [*warmup_times_s.tolist(), *measured_times_s.tolist()]

    timeline = []
    previous_totals = [_totals(phone, 0.0) for phone in phones]
    for time_s in times_s:
        interval_s = time_s - clock.now
        clock.run(time_s)
        for device, phone in enumerate(phones):
            totals = _totals(phone, time_s)
            increases = {name: total - previous_totals[device][name] for name, total in totals.items()}
            previous_totals[device] = totals
            rates = {"tokens_per_s": increases["tokens"] / interval_s, "power_w": increases["energy_j"] / interval_s}
            timeline.append({"device": device, "time_s": time_s} | increases | rates | _gauges(phone, time_s))
        progress(time_s / times_s[-1])
    return timeline


def _totals(phone: Phone, now: float) -> Row:
    """Returns the phone's counters since the start of the run."""
    phone.stats.meter.advance(now)
    return {name: getattr(phone, name) for name in PHONE_COUNTERS} | {"energy_j": phone.stats.meter.energy_j}


def _gauges(phone: Phone, now: float) -> Row:
    """Returns the phone's state at this moment. A value that does not apply is None."""
    plan = phone.device.plan if phone.device else None
    _, snr = phone.stats.channel(now)
    return {
        "backlog_j": phone.stats.meter.backlog_j,
        "draft_length": plan.draft_length if plan else None,
        "uplink_share": plan.uplink_share if plan and plan.uplink_share else None,
        "snr_db": 10 * math.log10(snr) if snr else None,
    }


def _describe_device(experiment: Experiment, device: int, phone: Phone) -> Row:
    parameters = experiment.devices[device]
    return {
        "device": device,
        "group": parameters.group,
        "weight": phone.stats.weight,
        "acceptance": parameters.acceptance if experiment.scenario.models.kind == "synthetic" else None,
        "pass_s": experiment.profiles[parameters.group].curve(parameters.slowdown).seconds(1),
        "budget_w": parameters.power_budget_w or None,
        "infeasible": phone.stats.meter.infeasible,
    }


def _search_fixed_lengths(experiment: Experiment, progress: Progress) -> Result:
    """Runs the fixed policy at draft lengths 0, 1, 2 and so on, and returns the best run.

    The search stops when two lengths in a row bring no improvement.
    """
    scenario = experiment.scenario
    results = []
    for length in range(MAX_DRAFT_LENGTH + 1):
        fixed = scenario.with_parameters("fixed", scenario.parameters | {"length": length})
        results.append(simulate(replace(experiment, scenario=fixed)))
        progress(length / (length + 2))
        if length > 2 and max(map(_merit, results[-2:])) <= max(map(_merit, results[:-2])):
            break
    return max(results, key=_merit)


def _merit(result: Result) -> tuple[bool, float]:
    """Ranks any run that keeps the power budgets above any that breaks them, and then by goodput."""
    return result.summary["within_budgets"], result.goodput_tokens_per_s
