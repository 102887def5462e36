"""Runs one experiment: builds the server, the links and the phones, advances the clock, and samples each phone."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from edgespec.core.interfaces import TimedDrafter
from edgespec.core.messages import MAX_DRAFT_LENGTH, WEIGHTED_RULES, ModelInfo
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.stats import DeviceStats
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.experiment import Experiment
from edgespec.sim.logs import PlanLog, RoundLog, Timeline
from edgespec.sim.phone import Phone, PhoneDrafter
from edgespec.sim.radio.network import Network
from edgespec.sim.results import Result, Row, summarise
from edgespec.sim.route import Route
from edgespec.sim.sources import ModelSet, RealSource, ReplaySource, TokenSource
from edgespec.sim.virtual_time import Clock, SimulatedServer
from edgespec.sim.workload import Workload
from edgespec.sim.workload_check import trace_ends_early_at
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier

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
        plans = PlanLog()
        phones = build(experiment, source, clock, server_drafter, plans)
        rounds = RoundLog(scenario, plans)
        for device, phone in enumerate(phones):
            phone.on_round = partial(rounds.add, device)
        workload = Workload(experiment, clock, phones, source)
        timeline = Timeline(scenario, phones, plans)
        for time_s in timeline.times_s:
            clock.run(time_s)
            timeline.sample(time_s)
            progress(time_s / scenario.end_s)

    plans.fill_in(timeline.rows)
    plans.fill_in(rounds.rows)
    return summarise(
        scenario,
        devices=[_describe_device(experiment, device, phone) for device, phone in enumerate(phones)],
        replies=workload.replies(),
        timeline=timeline.rows,
        rounds=rounds.rows,
        servers=[],
        figures=rounds.summary() | {"trace_ended_s": trace_ends_early_at(scenario, experiment.arrivals)},
        policy_columns=list(plans.column_names.values()),
    )


def build(
    experiment: Experiment,
    models: ModelSet,
    clock: Clock,
    server_drafter: TimedDrafter | None = None,
    plans: PlanLog | None = None,
) -> list[Phone]:
    """Builds one server, and returns the phones that are linked to it."""
    scenario = experiment.scenario
    network = Network(experiment, clock, servers=1)
    routes: dict[str, Route] = {}
    planner = Planner(experiment.policy(), scenario.policy)
    planner.measure_radio = lambda device, now: routes[device].measure(now) if device else {}
    if plans:
        planner.on_plan = plans.add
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
        return RealSource(experiment, stack)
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
