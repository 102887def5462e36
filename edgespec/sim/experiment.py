"""Turns a scenario into an experiment, by loading and checking every file that it names.

An experiment can be pickled and run on a worker that has none of those files.
"""

import difflib
import hashlib
import logging
import pickle
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import edgespec
from edgespec.config import catalog, files, schema
from edgespec.config.profile import Profile
from edgespec.core.errors import UsageError
from edgespec.core.messages import HEAD_RULES
from edgespec.models.recorded import Script
from edgespec.schedulers.policy import Policy
from edgespec.schedulers.registry import BEST_FIXED, BUILT_IN, load_policy
from edgespec.server.head_file import read_head
from edgespec.sim import traces
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import read_recording
from edgespec.sim.scenario import CellConfig, DeviceGroup, Scenario, plain_copy, policy_key
from edgespec.sim.workload_check import check_workload
from edgespec.verifier.lossy import Head
from edgespec.wire.link import parse_link

SHARED_LINKS = ("cell", "access-point")
# These keys of the cell, with their fields, matter only to an SNR that is worked out from a distance.
_LINK_BUDGET_KEYS = {
    "building": "building",
    "noise": "noise_dbm",
    "noise_figure": "noise_figure_db",
    "path_loss": "path_loss",
    "exponent": "exponent",
    "shadowing": "shadowing_db",
}

LinkTrace = traces.Series | traces.PacketTrace


class DeviceParameters(NamedTuple):
    """One device's values, drawn from the ranges of its group. A power budget of 0 means that it has none."""

    group: str
    slowdown: float
    acceptance: float
    power_budget_w: float
    distance_m: float
    transmit_power_dbm: float
    speed_mps: float
    snr_db: float | None


@dataclass(frozen=True)
class Experiment:
    """A scenario, together with the contents of its files."""

    scenario: Scenario
    server: Profile
    # The draft model on the server's machine, if the server runs one.
    server_drafter: Profile | None
    # These two are keyed by the name of the device group.
    profiles: dict[str, Profile]
    link_traces: dict[str, LinkTrace]
    # The Python source of the policy, if it is a user's file.
    policy_source: str | None
    arrivals: list[traces.Arrival] | None
    bler: dict[int, traces.Series] | None
    recording: list[Script] | None
    prompts: list[str]
    head: Head | None

    @cached_property
    def devices(self) -> list[DeviceParameters]:
        """Each device's parameters. They depend only on the seed, the device's index and its group."""
        devices = []
        for device, name in enumerate(self.scenario.groups()):
            rng = np.random.default_rng([self.scenario.seed, 0, device])
            devices.append(_draw_parameters(name, self.scenario.devices[name], rng))
        return devices

    def policy(self) -> Policy:
        """Makes a new instance of the scenario's policy."""
        scenario = self.scenario
        # A policy may change a list that it was given, and the scenario is stored after the run.
        parameters = deepcopy(scenario.parameters)
        if scenario.policy == BEST_FIXED:
            return load_policy("fixed", parameters)
        return load_policy(scenario.policy, parameters, self.policy_source)

    def digest(self) -> str:
        """Returns a hash of the scenario, its files and edgespec's code. A stored run is reused while it matches."""
        inputs = pickle.dumps(replace(self, scenario=schema.write(self.scenario)))
        return hashlib.sha256(code_digest() + inputs).hexdigest()[:20]


@cache
def code_digest() -> bytes:
    """Hashes every Python file of the package. The result does not depend on where the package is installed."""
    sources = sorted(Path(edgespec.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _draw_parameters(name: str, group: DeviceGroup, rng: np.random.Generator) -> DeviceParameters:
    # A group with no budget takes a draw for it all the same, so that setting one changes no other value.
    power_budget_w = group.power_budget_w or schema.Span(0, 0)
    return DeviceParameters(
        group=name,
        slowdown=group.slowdown.at(rng.random()),
        acceptance=group.acceptance.at(rng.random()),
        power_budget_w=power_budget_w.at(rng.random()),
        distance_m=group.distance_m.at(rng.random()),
        transmit_power_dbm=group.transmit_power_dbm.at(rng.random()),
        speed_mps=group.speed_mps.at(rng.random()),
        snr_db=group.snr_db.at(rng.random()) if group.snr_db else None,
    )


def prepare(scenario: Scenario) -> Experiment:
    """Loads the scenario's files, checks that its settings fit together, and fills in the policy's defaults."""
    experiment = _load_files(scenario)
    check_workload(scenario, experiment.arrivals, experiment.recording)
    _check_combinations(scenario)
    _check_other_policies(scenario)
    for warning in _settings_without_effect(experiment):
        logging.getLogger("edgespec").warning("%s", warning)
    policy = experiment.policy()
    if scenario.mode == "auto":
        # Reading the scenario again validates the mode that a user's policy names.
        scenario = schema.read(Scenario, schema.write(scenario) | {"mode": getattr(policy, "mode", "stream")})
    return replace(experiment, scenario=_with_policy_defaults(scenario, policy))


def _load_files(scenario: Scenario) -> Experiment:
    models = scenario.models
    recording = None
    if models.kind == "recording":
        recording = read_recording(catalog.find(models.recording, "recording", "sim", ".npz"))
    prompts = load_prompts(Path(models.prompts) if models.prompts else None)
    groups = scenario.devices.items()
    draft_profile = scenario.server.draft_profile
    return Experiment(
        scenario,
        server=catalog.read_profile(scenario.server.profile, "server"),
        server_drafter=catalog.read_profile(draft_profile, "device") if draft_profile else None,
        profiles={name: catalog.read_profile(group.profile, "device") for name, group in groups},
        link_traces={name: trace for name, group in groups if (trace := _read_link_trace(name, group))},
        policy_source=files.read_text(Path(scenario.policy)) if scenario.policy.endswith(".py") else None,
        arrivals=traces.read_arrivals(Path(scenario.workload.trace)) if scenario.workload.trace else None,
        bler=traces.read_bler(Path(scenario.cell.bler_table)) if scenario.cell.bler_table else None,
        recording=recording,
        prompts=[prompt.text for prompt in prompts],
        head=read_head(Path(models.wisv_head)) if models.wisv_head else None,
    )


def _read_link_trace(name: str, group: DeviceGroup) -> LinkTrace | None:
    """Checks the group's `link`, and reads its trace if it has one."""
    if group.link not in SHARED_LINKS:
        try:
            parse_link(group.link)
        except UsageError as error:
            raise UsageError(f"devices.{name}.link is neither cell nor access-point, and {error}") from None
    if group.snr_db and (group.link != "cell" or group.trace):
        raise UsageError(f'devices.{name}.snr needs link = "cell" and no trace; set those, or set it to "none"')
    if not group.trace:
        return None
    trace = traces.read_link(Path(group.trace))
    if group.link == "access-point" or (isinstance(trace, traces.Series) and group.link != "cell"):
        advice = 'a CSV trace needs link = "cell", and a Mahimahi trace a link such as "rtt=40ms"'
        raise UsageError(f"devices.{name}.trace does not go with link {group.link!r}; {advice}")
    return trace


def _check_combinations(scenario: Scenario) -> None:
    """Refuses a setting that needs another one."""
    models = scenario.models
    if models.memory and not models.lookup:
        raise UsageError("only lookup draws on models.memory; set models.lookup = true too")
    if scenario.rule == "margin" and models.kind == "synthetic":
        raise UsageError('the margin rule reads the target\'s logits; set models.kind to "recording" or "real"')
    if models.kind == "real" and scenario.rule in HEAD_RULES and not models.wisv_head:
        raise UsageError(f"real models need a head for {scenario.rule}; set models.wisv_head to a file of `wisv train`")
    if models.kind != "real" and models.wisv_head:
        raise UsageError('models.wisv_head needs real hidden states; set models.kind = "real" too')
    if scenario.cell.bler_table and scenario.cell.rate != "mcs":
        raise UsageError('cell.bler_table has no effect at Shannon\'s rate; set cell.rate = "mcs" too')
    if scenario.servers.handover == "move" and scenario.servers.association != "nearest":
        raise UsageError('servers.handover = "move" follows the stations; set servers.association = "nearest" too')
    if models.kind == "real" and (scenario.servers.count > 1 or scenario.failures):
        raise UsageError('models.kind = "real" has one server, which cannot fail; use a recording')


def _settings_without_effect(experiment: Experiment) -> Iterator[str]:
    scenario = experiment.scenario
    for name, group in scenario.devices.items():
        if group.power_budget_w and group.drafts and not experiment.profiles[name].drafting_power_w:
            yield f"devices.{name} has a power budget, but its profile drafts for free; give that a drafting_power"
    in_cell = [group for group in scenario.devices.values() if group.link == "cell"]
    if in_cell and all(group.snr_db or group.trace for group in in_cell):
        for key, field_name in _LINK_BUDGET_KEYS.items():
            if getattr(scenario.cell, field_name) != getattr(CellConfig, field_name):
                yield f"cell.{key} has no effect on an SNR that snr or a trace gives; remove one or the other"
    if scenario.servers.count == 1 and scenario.servers.backhaul_s:
        yield "servers.backhaul has no effect with one server; remove it, or raise servers.count"
    for name, failure in scenario.failures.items():
        if failure.at_s >= scenario.end_s:
            yield f"failures.{name}.at is after the run's end at {scenario.end_s:g} s; lower it, or lengthen the run"


def _check_other_policies(scenario: Scenario) -> None:
    """Checks the tables under `policies` that this run does not use, so that a mistake in one does not go unseen."""
    for name, parameters in scenario.policies.items():
        if name == policy_key(scenario.policy):
            continue
        if name in BUILT_IN:
            load_policy(name, parameters)
        elif close_names := difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0.85):
            raise UsageError(f"policies.{name} names no policy; did you mean {close_names[0]}?")


def _with_policy_defaults(scenario: Scenario, policy: Policy) -> Scenario:
    """Writes the policy's default parameters into the scenario, so that the stored scenario shows them."""
    if scenario.policy == BEST_FIXED:
        return scenario
    try:
        parameters = plain_copy(schema.write(policy))
        if not isinstance(parameters, dict):
            return scenario
        scalars = {key: value for key, value in parameters.items() if isinstance(value, str | int | float)}
        schema.read(type(policy), scalars)
    except (UsageError, TypeError, ValueError, OverflowError):
        # A user's policy may have defaults that cannot be written as settings and read back.
        return scenario
    return scenario.with_parameters(scenario.policy, scenario.parameters | scalars)
