"""Runs one experiment: builds the servers, the links and the phones, advances the clock, and samples each phone."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from edgespec.core.interfaces import ServerDrafter
from edgespec.core.messages import MAX_DRAFT_LENGTH, WEIGHTED_RULES
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.stats import DeviceStats
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.association import Association, BackhaulRoute
from edgespec.sim.experiment import Experiment
from edgespec.sim.logs import PlanLog, RoundLog, Timeline
from edgespec.sim.phone import Phone, PhoneDrafter
from edgespec.sim.radio.network import Network
from edgespec.sim.results import Result, Row, summarise
from edgespec.sim.route import Route
from edgespec.sim.site import Site
from edgespec.sim.sources import ModelSet, RealSource, ReplaySource, TokenSource
from edgespec.sim.virtual_time import Clock
from edgespec.sim.workload import Workload
from edgespec.sim.workload_check import trace_ends_early_at
from edgespec.verifier.planner import Planner

# A callback that receives the fraction of the run that is done.
Progress = Callable[[float], object]


class _System(NamedTuple):
    sites: list[Site]
    phones: list[Phone]
    plans: PlanLog


def simulate(experiment: Experiment, progress: Progress = lambda done: None) -> Result:
    """Runs the experiment once. The same experiment always gives the same result on one platform."""
    scenario = experiment.scenario
    if scenario.policy == BEST_FIXED:
        return _search_fixed_lengths(experiment, progress)

    clock = Clock()
    with ExitStack() as stack:
        source = _token_source(experiment, stack)
        draft_model = source.server_drafter() if experiment.server_drafter else None
        sites, phones, plans = _build_system(experiment, source, clock, draft_model)
        rounds = RoundLog(scenario, plans)
        for device, phone in enumerate(phones):
            phone.on_round = partial(rounds.add, device)
        workload = Workload(experiment, clock, phones, source)
        timeline = Timeline(scenario, phones, plans)
        for time_s in timeline.times_s:
            clock.run(time_s)
            timeline.sample(time_s)
            for site in sites:
                site.sample()
            progress(time_s / scenario.end_s)

    plans.fill_in(timeline.rows)
    plans.fill_in(rounds.rows)
    return summarise(
        scenario,
        devices=[_describe_device(experiment, device, phone) for device, phone in enumerate(phones)],
        replies=workload.replies(),
        timeline=timeline.rows,
        rounds=rounds.rows,
        servers=[site.row() for site in sites],
        figures=rounds.summary() | {"trace_ended_s": trace_ends_early_at(scenario, experiment.arrivals)},
        policy_columns=list(plans.column_names.values()),
    )


def build(
    experiment: Experiment, models: ModelSet, clock: Clock, draft_model: ServerDrafter | None = None
) -> list[Phone]:
    """Builds the servers and the links, and returns the phones, for a caller that makes its own requests."""
    return _build_system(experiment, models, clock, draft_model).phones


def _build_system(experiment: Experiment, models: ModelSet, clock: Clock, draft_model: ServerDrafter | None) -> _System:
    scenario = experiment.scenario
    plans = PlanLog()
    routes: dict[str, Route] = {}

    def make_planner() -> Planner:
        planner = Planner(experiment.policy(), scenario.policy)
        planner.measure_radio = lambda device, now: routes[device].measure(now) if device else {}
        planner.on_plan = plans.add
        return planner

    count = scenario.servers.count
    sites = [Site(number, experiment, models, clock, make_planner, draft_model) for number in range(count)]
    network = Network(experiment, clock, count)
    phones = [
        _build_phone(experiment, device, models, clock, network, sites) for device in range(len(experiment.devices))
    ]
    routes.update({str(device): phone.route for device, phone in enumerate(phones)})
    return _System(sites, phones, plans)


def _build_phone(
    experiment: Experiment, device: int, models: ModelSet, clock: Clock, network: Network, sites: list[Site]
) -> Phone:
    scenario = experiment.scenario
    parameters = experiment.devices[device]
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
    route = network.route(device, meter)
    association = Association(scenario, device, sites, route, clock) if len(sites) > 1 else None
    if association and scenario.servers.backhaul_s:
        route = BackhaulRoute(clock, route, scenario.servers.backhaul_s, association.nearest_server)
    phone = Phone(
        clock,
        sites[0],
        route,
        drafter if group.drafts else None,
        DeviceStats(meter, group.weight),
        lookup=scenario.models.lookup and group.drafts,
        top_k=scenario.upload_top_k,
        directory=association,
    )
    if association and scenario.servers.handover == "move":
        association.move_at_handovers(phone)
    return phone


def _token_source(experiment: Experiment, stack: ExitStack) -> TokenSource:
    scenario = experiment.scenario
    if scenario.models.kind == "real":
        return RealSource(experiment, stack)
    acceptances = [parameters.acceptance for parameters in experiment.devices]
    uploads_distributions = scenario.mode == "lockstep" and scenario.rule in WEIGHTED_RULES
    return ReplaySource(scenario, acceptances, experiment.recording, filled=uploads_distributions)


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
