"""A scenario with every file that it names read and checked, so that it can run on a machine that lacks them."""

import difflib
import hashlib
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgespec.config import catalog, files, schema
from edgespec.config.profile import Profile
from edgespec.core.errors import UsageError
from edgespec.core.messages import HEAD_RULES
from edgespec.core.sampling import Floats
from edgespec.models.recorded import Script
from edgespec.schedulers.policy import Policy
from edgespec.schedulers.registry import BEST_FIXED, BUILT_IN, load_policy
from edgespec.server.head_file import read_head
from edgespec.sim import traces
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import read_recording
from edgespec.sim.scenario import Group, Scenario, policy_key
from edgespec.verifier.lossy import Head
from edgespec.wire.link import parse_link

MAX_REQUESTS = 1_000_000
SHARED_LINKS = ("cell", "access-point")

Trace = traces.Series | tuple[Floats, Floats]


class Drawn(NamedTuple):
    """A device's values, from its group's ranges."""

    group: str
    slowdown: float
    acceptance: float
    power_budget_w: float
    distance_m: float
    transmit_power_dbm: float
    speed_mps: float


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    server: Profile
    # By group.
    profiles: dict[str, Profile]
    links: dict[str, Trace]
    policy_source: str | None
    arrivals: list[traces.Arrival] | None
    bler: dict[int, traces.Series] | None
    recording: list[Script] | None
    prompts: list[str]
    head: Head | None

    @cached_property
    def devices(self) -> list[Drawn]:
        drawn, scenario = [], self.scenario
        for device, name in enumerate(scenario.groups()):
            rng = np.random.default_rng([scenario.seed, 0, device])
            spans = (getattr(scenario.devices[name], key) or schema.Span(0, 0) for key in Drawn._fields[1:])
            drawn.append(Drawn(name, *(span.at(rng.random()) for span in spans)))
        return drawn

    def policy(self) -> Policy:
        scenario = self.scenario
        if scenario.policy == BEST_FIXED:
            return load_policy("fixed", scenario.parameters)
        return load_policy(scenario.policy, scenario.parameters, self.policy_source)

    def digest(self) -> str:
        """Changes with all that a run depends on."""
        inputs = pickle.dumps(replace(self, scenario=schema.write(self.scenario)))
        return hashlib.sha256(_code() + inputs).hexdigest()[:20]


@cache
def _code() -> bytes:
    sources = sorted(Path(files.__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def prepare(scenario: Scenario) -> Experiment:
    cell, workload, models = scenario.cell, scenario.workload, scenario.models
    recorded = models.kind == "recording"
    experiment = Experiment(
        scenario,
        server=catalog.read_profile(scenario.server.profile, "server"),
        profiles={name: catalog.read_profile(group.profile, "device") for name, group in scenario.devices.items()},
        links={name: trace for name, group in scenario.devices.items() if (trace := _read_link(name, group))},
        policy_source=files.read_text(Path(scenario.policy)) if scenario.policy.endswith(".py") else None,
        arrivals=traces.read_arrivals(Path(workload.trace)) if workload.trace else None,
        bler=traces.read_bler(Path(cell.bler_table)) if cell.bler_table else None,
        recording=read_recording(catalog.find(models.recording, "recording", "sim", ".npz")) if recorded else None,
        prompts=[each.text for each in load_prompts(Path(models.prompts) if models.prompts else None)],
        head=read_head(Path(models.wisv_head)) if models.wisv_head else None,
    )
    _check_sizes(experiment)
    if models.memory and not models.lookup:
        raise UsageError("only lookup draws on models.memory; set models.lookup = true too")
    if scenario.rule == "margin" and models.kind == "synthetic":
        raise UsageError('the margin rule reads the target\'s logits; set models.kind to "recording" or "real"')
    if models.kind == "real" and scenario.rule in HEAD_RULES and not experiment.head:
        raise UsageError(f"real models need a head for {scenario.rule}; set models.wisv_head to a file of `wisv train`")
    if models.kind != "real" and experiment.head:
        raise UsageError('models.wisv_head needs real hidden states; set models.kind = "real" too')
    if cell.bler_table and cell.rate != "mcs":
        raise UsageError('cell.bler_table has no effect at Shannon\'s rate; set cell.rate = "mcs" too')
    for name, parameters in scenario.policies.items():
        if name in BUILT_IN and name != policy_key(scenario.policy):
            load_policy(name, parameters)
        elif name != policy_key(scenario.policy) and (close := difflib.get_close_matches(name, BUILT_IN, 1, 0.85)):
            raise UsageError(f"policies.{name} names no policy; did you mean {close[0]}?")
    policy = experiment.policy()
    if scenario.mode == "auto":
        scenario = schema.read(Scenario, schema.write(scenario) | {"mode": getattr(policy, "mode", "stream")})
    # Spells the defaults out, unless a policy of the user's has some that cannot be written as settings.
    with suppress(UsageError, TypeError):
        if scenario.policy != BEST_FIXED and isinstance(parameters := schema.write(policy), dict):
            plain = {key: value for key, value in parameters.items() if isinstance(value, str | int | float)}
            schema.read(type(policy), plain)
            scenario = scenario.with_parameters(scenario.policy, scenario.parameters | plain)
    return replace(experiment, scenario=scenario)


def _read_link(name: str, group: Group) -> Trace | None:
    if group.link not in SHARED_LINKS:
        try:
            parse_link(group.link)
        except UsageError as error:
            raise UsageError(f"devices.{name}.link is neither cell nor access-point, and {error}") from None
    if not group.trace:
        return None
    trace = traces.read_link(Path(group.trace))
    if group.link == "access-point" or (isinstance(trace, traces.Series) and group.link != "cell"):
        kinds = 'a CSV trace needs link = "cell", and a Mahimahi trace a link such as "rtt=40ms"'
        raise UsageError(f"devices.{name}.trace does not go with link {group.link!r}; {kinds}")
    return trace


def _check_sizes(experiment: Experiment) -> None:
    scenario = experiment.scenario
    workload, context = scenario.workload, scenario.server.context
    key, longest = "workload.prompt_tokens", round(workload.prompt_tokens.high)
    if experiment.recording:
        key, longest = "models.recording", max(len(script.prompt) for script in experiment.recording)
    elif experiment.arrivals:
        key, longest = "workload.trace", max(arrival.prompt_tokens for arrival in experiment.arrivals)
    if longest >= context and scenario.models.kind != "real":
        raise UsageError(f"{key} has a prompt of {longest} tokens, but server.context is {context}; raise that")
    if (
        workload.arrivals == "poisson"
        and workload.rate_per_s * (scenario.warmup_s + scenario.duration_s) > MAX_REQUESTS
    ):
        raise UsageError(f"workload.rate gives over {MAX_REQUESTS} requests; lower it, or the duration")
