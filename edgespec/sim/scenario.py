"""A scenario's keys, with their defaults and limits. docs/reference/scenarios.md explains each one."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from edgespec.config import catalog, schema
from edgespec.config.paths import user_path
from edgespec.config.profile import RadioName
from edgespec.config.schema import Span
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest
from edgespec.core.messages import MAX_WEIGHTS, Rule
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.traces import read_channel_parameters

MAX_USERS = 1000
MAX_CONTEXT = 1 << 17
# The keys whose values may be paths.
_PATH_KEYS = ("profile", "trace", "recording", "prompts", "bler_table", "parameters", "wisv_head")


@dataclass(frozen=True)
class Server:
    profile: str = "rtx4090-8b"
    slowdown: Annotated[float, 0.01, 100] = 1.0
    overhead_s: Annotated[float, "0s", "1s"] = 0.0
    latency_s: Annotated[float, "0s", "10s"] = 0.0
    context: Annotated[int, 16, MAX_CONTEXT] = 16384
    cache_tokens: Annotated[int, 16, 1e9] = 262_144
    lookup: bool = False


@dataclass(frozen=True)
class Models:
    kind: Literal["synthetic", "recording", "real"] = "synthetic"
    lookup: bool = False
    memory: bool = False
    size_ratio: Annotated[float, 1, 1000] = 13.0
    recording: str = "smollm2"
    target: str = DEFAULT_TARGET
    drafter: str = DEFAULT_DRAFTER
    prompts: str | None = None
    temperature: Annotated[float, 0, 100] = 0.7
    wisv_head: str | None = None
    state_size: Annotated[int, 1, 16384] = 576


@dataclass(frozen=True)
class Workload:
    arrivals: Literal["closed", "poisson", "trace"] = "closed"
    think_s: Annotated[Span, "0s", "60min"] = Span(0, 0)
    rate_per_s: Annotated[float, "0.001/s", "1000/s"] = 1.0
    trace: str | None = None
    speed: Annotated[float, 0.001, 1000] = 1.0
    prompt_tokens: Annotated[Span, 1, MAX_CONTEXT] = Span(30, 200)
    reply_tokens: Annotated[Span, 1, MAX_CONTEXT] = Span(100, 400)


@dataclass(frozen=True)
class Cell:
    bandwidth_hz: Annotated[float, "10kHz", "10GHz"] = 10e6
    carrier_hz: Annotated[float, "0.5GHz", "100GHz"] = 3.5e9
    noise_dbm: Annotated[float, "-200dBm", "-100dBm"] = -174.0
    station_power_dbm: Annotated[float, "0dBm", "70dBm"] = 40.0
    rtt_s: Annotated[float, "0s", "10s"] = 0.010
    path_loss: Literal["log-distance", "umi", "uma"] = "log-distance"
    loss_at_one_metre_db: Annotated[float, "0dB", "100dB"] = 30.0
    exponent: Annotated[float, 1, 8] = 3.5
    sight: Literal["random", "los", "nlos"] = "random"
    shadowing_db: Annotated[float, "0dB", "20dB"] | None = None
    shadowing_distance_m: Annotated[float, "1m", "1km"] | None = None
    fading: Literal["rayleigh", "rician", "none"] = "rayleigh"
    k_factor_db: Annotated[float, "-30dB", "40dB"] = 9.0
    parameters: str | None = None
    rate: Literal["shannon", "mcs"] = "shannon"
    bler_table: str | None = None
    retransmission_s: Annotated[float, "0s", "1s"] = 0.008
    station_spacing_m: Annotated[float, "20m", "100km"] = 1000.0
    handover_s: Annotated[float, "0s", "10s"] = 0.050
    outage_rate_per_s: Annotated[float, "0/s", "10/s"] = 0.0
    outage_s: Annotated[Span, "0s", "10min"] = Span(1, 5)


@dataclass(frozen=True)
class AccessPoint:
    rate_bps: Annotated[float, "100kbit", "100gbit"] = 100e6
    rtt_s: Annotated[float, "0s", "10s"] = 0.002
    other_stations: Annotated[int, 0, 200] = 0


@dataclass(frozen=True)
class Group:
    count: Annotated[int, 0, MAX_USERS] = 1
    profile: str = "iphone17-gpu"
    slowdown: Annotated[Span, 0.01, 100] = Span(1, 1)
    acceptance: Annotated[Span, 0, 1] = Span(0.7, 0.7)
    power_budget_w: Annotated[Span, "1mW", "1000W"] | None = None
    weight: Annotated[float, 0.01, 100] = 1.0
    radio: RadioName | None = None
    link: str = "cell"
    trace: str | None = None
    distance_m: Annotated[Span, "1m", "100km"] = Span(100, 500)
    transmit_power_dbm: Annotated[Span, "-40dBm", "50dBm"] = Span(10, 15)
    speed_mps: Annotated[Span, "0km/h", "600km/h"] = Span(0, 0)


@dataclass(frozen=True)
class Scenario:
    format: int = 1
    description: str = ""
    duration_s: Annotated[float, "0.1s", "1440min"] = 60.0
    warmup_s: Annotated[float, "0s", "1440min"] = 5.0
    seed: Annotated[int, 0, 2**32 - 1] = 0
    users: Annotated[int, 1, MAX_USERS] | None = None
    policy: str = "joint"
    mode: Literal["auto", "stream", "lockstep"] = "auto"
    rule: Rule = "rejection"
    upload_top_k: Annotated[int, 1, MAX_WEIGHTS] = 32
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    server: Server = field(default_factory=Server)
    models: Models = field(default_factory=Models)
    workload: Workload = field(default_factory=Workload)
    cell: Cell = field(default_factory=Cell)
    access_point: AccessPoint = field(default_factory=AccessPoint)
    devices: dict[str, Group] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.devices:
            if not re.fullmatch(r"\w[\w -]{0,39}", name):
                raise UsageError(f"devices has a group named {name!r}; use up to 40 letters, digits, spaces, - and _")
        if not 1 <= (count := sum(group.count for group in self.devices.values())) <= MAX_USERS:
            raise UsageError(f"the counts under devices add up to {count}; give 1 to {MAX_USERS} in all")
        if self.server.context > self.server.cache_tokens:
            raise UsageError("server.context is over server.cache_tokens; the cache must hold a whole reply")
        if (self.workload.arrivals == "trace") != bool(self.workload.trace):
            raise UsageError('workload.trace and workload.arrivals = "trace" go together; set both or neither')

    @property
    def parameters(self) -> dict[str, Any]:
        return self.policies.get(policy_key(self.policy), {})

    def with_parameters(self, policy: str, parameters: Mapping[str, Any]) -> "Scenario":
        return replace(self, policy=policy, policies={**self.policies, policy_key(policy): dict(parameters)})

    def groups(self) -> list[str]:
        """Each device's group. The groups take turns by their counts, so any number of users has the same mix."""
        turns = [
            ((index + 0.5) / group.count, name) for name, group in self.devices.items() for index in range(group.count)
        ]
        order = [name for _, name in sorted(turns, key=lambda turn: turn[0])]
        return [order[index % len(order)] for index in range(self.users or len(order))]


def policy_key(policy: str) -> str:
    """The name of its table under `policies`."""
    return Path(policy).stem if policy.endswith(".py") else "fixed" if policy == BEST_FIXED else policy


def load_scenario(name: str | Path, changes: Mapping[str, Any]) -> Scenario:
    """Paths in the file are relative to it, and those in `changes` to the current folder."""
    path = name if isinstance(name, Path) else catalog.find(name, "scenario", "sim")
    table = _anchored(read_toml(path), path.absolute().parent)
    table.setdefault("devices", {"phones": {"count": 20}})
    # The policy's name first, since `policy.KEY` is short for `policies.NAME.KEY`.
    for key, value in sorted(changes.items(), key=lambda change: change[0] != "policy"):
        names = key.split(".")
        if names[0] == "policy" and names[1:]:
            names[:1] = ["policies", policy_key(str(table.get("policy", Scenario.policy)))]
        value = str(value) if isinstance(value, Path) else copy.deepcopy(value)
        _assign(table, names, value if names[0] == "policies" else _anchored(value, Path.cwd(), names[-1]), key)
    if parameters := schema.read(Scenario, table).cell.parameters:
        table["cell"] = read_channel_parameters(Path(parameters)) | table["cell"]
    return schema.read(Scenario, table)


def _assign(table: Any, names: list[str], value: Any, key: str) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"cannot set {key}, since what comes before .{names[0]} is not a table; check the key")
    if len(names) == 1:
        table[names[0]] = value
    elif names[0] == "devices" and len(names) == 3 and isinstance(groups := table["devices"], dict):
        if names[1] not in ("*", *groups):
            raise UsageError(f"cannot set {key}, since there is no such group; {suggest(names[1], ['*', *groups])}")
        for name in groups if names[1] == "*" else names[1:2]:
            _assign(groups[name], names[2:], value, key)
    else:
        _assign(table.setdefault(names[0], {}), names[1:], value, key)


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """With whole paths, so that a resolved scenario runs from anywhere."""
    if isinstance(value, dict) and key != "policies":
        return {name: _anchored(each, folder, name) for name, each in value.items()}
    if not isinstance(value, str) or value == "none":
        return value
    built_in = key in ("profile", "recording") and not ("/" in value or "." in value)
    is_path = (key in _PATH_KEYS and not built_in) or value.endswith((".py", ".gguf"))
    return str(folder / user_path(value)) if is_path and key != "description" else value
