"""A scenario: the settings of one simulated run. docs/reference/scenarios.md explains each key.

Each dataclass is a TOML table, and each field is a key, without its unit suffix. `Annotated` gives the lowest and the
highest value. A `Span` is a range, from which each device or request draws a value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from edgespec.config import catalog, schema
from edgespec.config.paths import user_path
from edgespec.config.profile import Radio, RadioName
from edgespec.config.schema import Span
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest
from edgespec.core.messages import MAX_WEIGHTS, Rule, check_group
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.traces import read_channel_parameters
from edgespec.wire.address import MAX_SERVERS

MAX_USERS = 1000
MAX_FAILURES = 1000
MAX_CONTEXT = 1 << 17
_PATH_KEYS = ("trace", "prompts", "bler_table", "parameters", "wisv_head")
# These keys take either the name of a built-in file or a path.
_NAME_OR_PATH_KEYS = ("profile", "draft_profile", "recording")


@dataclass(frozen=True)
class ServerConfig:
    """The edge server: its speed, and the size of its KV cache."""

    profile: str = "rtx4090-8b"
    slowdown: Annotated[float, 0.01, 100] = 1.0
    overhead_s: Annotated[float, "0s", "1s"] = 0.0
    latency_s: Annotated[float, "0s", "10s"] = 0.0
    context: Annotated[int, 16, MAX_CONTEXT] = 16384
    cache_tokens: Annotated[int, 16, 1e9] = 262_144
    lookup: bool = False
    draft_profile: str | None = None


@dataclass(frozen=True)
class ServersConfig:
    """How many copies of the server there are, how devices choose among them, and how each orders its queue."""

    count: Annotated[int, 1, MAX_SERVERS] = 1
    slowdown: Annotated[Span, 0.01, 100] = Span(1, 1)
    association: Literal["least-loaded", "nearest", "predicted-length"] = "least-loaded"
    choose: Literal["once", "each-reply"] = "once"
    handover: Literal["stay", "move"] = "stay"
    backhaul_s: Annotated[float, "0s", "10s"] = 0.0
    order: Literal["arrival", "predicted-length"] = "arrival"
    patience_s: Annotated[float, "0s", "60min"] = 30.0

    def slowdown_of(self, number: int) -> float:
        """The servers are spread evenly over the range, with server 0 the fastest."""
        return self.slowdown.at(number / max(1, self.count - 1))


@dataclass(frozen=True)
class Failure:
    """A time for which one server is down. Without `lasts_s`, it never comes back."""

    server: Annotated[int, 0, MAX_SERVERS - 1] = 0
    at_s: Annotated[float, "0s", "2880min"] = 0.0
    lasts_s: Annotated[float, "1ms", "2880min"] | None = None
    kind: Literal["reset", "silent"] = "reset"

    @property
    def ends_at_s(self) -> float:
        return self.at_s + (self.lasts_s or math.inf)


@dataclass(frozen=True)
class ModelsConfig:
    """Where the logits of the target model and the draft model come from."""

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
class WorkloadConfig:
    """When requests arrive, and how long their prompts and replies are."""

    arrivals: Literal["closed", "poisson", "trace"] = "closed"
    think_s: Annotated[Span, "0s", "60min"] = Span(0, 0)
    rate_per_s: Annotated[float, "0.001/s", "1000/s"] = 1.0
    trace: str | None = None
    speed: Annotated[float, 0.001, 1000] = 1.0
    loop: bool = False
    prompt_tokens: Annotated[Span, 1, MAX_CONTEXT] = Span(30, 200)
    reply_tokens: Annotated[Span, 1, MAX_CONTEXT] = Span(100, 400)
    # The summary gives latencies for the replies of up to this length, and for the longer ones.
    short_tokens: Annotated[int, 1, MAX_CONTEXT] = 100
    image_bytes: Annotated[int, 0, 4_000_000] = 0


@dataclass(frozen=True)
class CellConfig:
    """The cellular band and its propagation model, for devices with `link = "cell"`."""

    bandwidth_hz: Annotated[float, "10kHz", "10GHz"] = 10e6
    carrier_hz: Annotated[float, "0.5GHz", "100GHz"] = 3.5e9
    noise_dbm: Annotated[float, "-200dBm", "-100dBm"] = -174.0
    noise_figure_db: Annotated[float, "0dB", "30dB"] = 5.0
    phone_noise_figure_db: Annotated[float, "0dB", "30dB"] = 9.0
    station_power_dbm: Annotated[float, "0dBm", "70dBm"] = 40.0
    rtt_s: Annotated[float, "0s", "10s"] = 0.010
    path_loss: Literal["log-distance", "umi", "uma"] = "log-distance"
    loss_at_one_metre_db: Annotated[float, "0dB", "100dB"] = 30.0
    exponent: Annotated[float, 1, 8] = 3.5
    sight: Literal["random", "los", "nlos"] = "random"
    building: Literal["none", "low-loss", "high-loss"] = "none"
    shadowing_db: Annotated[float, "0dB", "20dB"] | None = None
    shadowing_distance_m: Annotated[float, "1m", "1km"] | None = None
    fading: Literal["rayleigh", "rician", "none"] = "rayleigh"
    k_factor_db: Annotated[float, "-30dB", "40dB"] = 9.0
    parameters: str | None = None
    csi_delay_s: Annotated[float, "0s", "2s"] = 0.010
    csi_error: Annotated[float, 0, 1] = 0.0
    rate: Literal["shannon", "mcs"] = "shannon"
    bler_table: str | None = None
    retransmission_s: Annotated[float, "0s", "1s"] = 0.008
    station_spacing_m: Annotated[float, "20m", "100km"] = 1000.0
    handover_s: Annotated[float, "0s", "10s"] = 0.050
    outage_rate_per_s: Annotated[float, "0/s", "10/s"] = 0.0
    outage_s: Annotated[Span, "0s", "10min"] = Span(1, 5)


@dataclass(frozen=True)
class AccessPointConfig:
    """The Wi-Fi channel, for devices with `link = "access-point"`."""

    rate_bps: Annotated[float, "100kbit", "100gbit"] = 100e6
    rtt_s: Annotated[float, "0s", "10s"] = 0.002
    other_stations: Annotated[int, 0, 200] = 0


@dataclass(frozen=True)
class DeviceGroup:
    """A number of similar devices."""

    count: Annotated[int, 0, MAX_USERS] = 1
    drafts: bool = True
    profile: str = "iphone17-gpu"
    slowdown: Annotated[Span, 0.01, 100] = Span(1, 1)
    acceptance: Annotated[Span, 0, 1] = Span(0.7, 0.7)
    power_budget_w: Annotated[Span, "1mW", "1000W"] | None = None
    weight: Annotated[float, 0.01, 100] = 1.0
    radio: RadioName | Radio | None = None
    link: str = "cell"
    trace: str | None = None
    distance_m: Annotated[Span, "1m", "100km"] = Span(100, 500)
    snr_db: Annotated[Span, "-60dB", "100dB"] | None = None
    transmit_power_dbm: Annotated[Span, "-40dBm", "50dBm"] = Span(10, 15)
    speed_mps: Annotated[Span, "0km/h", "600km/h"] = Span(0, 0)
    # These replace the workload's lengths, for this group.
    prompt_tokens: Annotated[Span, 1, MAX_CONTEXT] | None = None
    reply_tokens: Annotated[Span, 1, MAX_CONTEXT] | None = None


@dataclass(frozen=True)
class Scenario:
    """The top level of a scenario's file."""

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
    # Whether to keep a row for each round. None keeps them in a single run, and not in a sweep.
    rounds: bool | None = None
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    server: ServerConfig = field(default_factory=ServerConfig)
    servers: ServersConfig = field(default_factory=ServersConfig)
    failures: dict[str, Failure] = field(default_factory=dict)
    models: ModelsConfig = field(default_factory=ModelsConfig)
    workload: WorkloadConfig = field(default_factory=WorkloadConfig)
    cell: CellConfig = field(default_factory=CellConfig)
    access_point: AccessPointConfig = field(default_factory=AccessPointConfig)
    devices: dict[str, DeviceGroup] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.devices:
            check_group("devices has a group named", name)
        count = sum(group.count for group in self.devices.values())
        if not 1 <= count <= MAX_USERS:
            raise UsageError(f"the counts under devices add up to {count}; give 1 to {MAX_USERS} in all")
        if self.server.context > self.server.cache_tokens:
            raise UsageError("server.context is over server.cache_tokens; the cache must hold a whole reply")
        if (self.workload.arrivals == "trace") != bool(self.workload.trace):
            raise UsageError('workload.trace and workload.arrivals = "trace" go together; set both or neither')
        self._check_failures()

    def _check_failures(self) -> None:
        if len(self.failures) > MAX_FAILURES:
            raise UsageError(f"there are {len(self.failures)} failures; give at most {MAX_FAILURES}")
        in_order = sorted(self.failures.items(), key=lambda item: (item[1].server, item[1].at_s))
        for name, failure in in_order:
            if failure.server >= self.servers.count:
                raise UsageError(
                    f"failures.{name}.server is {failure.server}, but the servers are numbered from 0 to "
                    f"{self.servers.count - 1}; lower it, or raise servers.count"
                )
        for (name, failure), (next_name, following) in pairwise(in_order):
            if failure.server == following.server and following.at_s < failure.ends_at_s:
                raise UsageError(f"failures.{next_name} begins during failures.{name}; set its `at` later")

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters of the chosen policy."""
        return self.policies.get(policy_key(self.policy), {})

    @property
    def end_s(self) -> float:
        return self.warmup_s + self.duration_s

    def lengths(self, group_name: str) -> tuple[Span, Span]:
        """Returns the ranges from which a group's requests draw the lengths of their prompts and replies."""
        group = self.devices[group_name]
        return group.prompt_tokens or self.workload.prompt_tokens, group.reply_tokens or self.workload.reply_tokens

    def with_parameters(self, policy: str, parameters: Mapping[str, Any]) -> "Scenario":
        """Returns a copy that uses `policy`, with these parameters."""
        return replace(self, policy=policy, policies={**self.policies, policy_key(policy): dict(parameters)})

    def groups(self) -> list[str]:
        """Returns the name of each device's group.

        The groups are interleaved in proportion to their counts, so that any number of `users` has about the same mix.
        """
        positions = []
        for name, group in self.devices.items():
            positions += [((index + 0.5) / group.count, name) for index in range(group.count)]
        positions.sort(key=itemgetter(0))
        cycle = [name for _, name in positions]
        return [cycle[device % len(cycle)] for device in range(self.users or len(cycle))]


def policy_key(policy: str) -> str:
    """Returns the name of the table under `policies` that holds this policy's parameters."""
    if policy.endswith(".py"):
        return Path(policy).stem
    return "fixed" if policy == BEST_FIXED else policy


def load_scenario(name: str | Path, changes: Mapping[str, Any]) -> Scenario:
    """Reads a built-in scenario or a TOML file, and applies `changes`, which maps dotted keys to values.

    Paths in the file are relative to the file. Paths in `changes` are relative to the current folder.
    """
    path = name if isinstance(name, Path) else catalog.find(name, "scenario", "sim")
    table = _with_absolute_paths(read_toml(path), path.absolute().parent)
    table.setdefault("devices", {"phones": {"count": 20}})
    # The policy is set first, because `policy.KEY` refers to the parameters of whichever policy is chosen.
    for key in sorted(changes, key=lambda key: key != "policy"):
        _apply_change(table, key, changes[key])
    if parameters_file := schema.read(Scenario, table).cell.parameters:
        # Keys that the scenario sets itself win over the file's.
        table["cell"] = read_channel_parameters(Path(parameters_file)) | table["cell"]
    for group in table["devices"].values():
        if isinstance(group.get("radio"), dict):
            # The keys that a group leaves out of its radio are its profile's.
            profile = catalog.read_profile(group.get("profile", DeviceGroup.profile), "device")
            group["radio"] = schema.write(profile.radio_model) | group["radio"]
    return schema.read(Scenario, table)


def _apply_change(table: dict[str, Any], key: str, value: Any) -> None:
    names = key.split(".")
    if names[0] == "policy" and len(names) > 1:
        policy = str(table.get("policy", Scenario.policy))
        names = ["policies", policy_key(policy), *names[1:]]
    value = plain_copy(value)
    if names[0] != "policies":
        value = _with_absolute_paths(value, Path.cwd(), names[-1])
    _assign(table, names, value, key)


def plain_copy(value: Any) -> Any:
    """Copies a value from a user's program, in the types that TOML and JSON can hold."""
    if isinstance(value, Mapping):
        return {name: plain_copy(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain_copy(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _assign(table: Any, names: list[str], value: Any, key: str) -> None:
    """Sets the entry of the nested `table` that `names` lead to. `key` is how the user wrote them."""
    name, *rest = names
    if not isinstance(table, dict):
        raise UsageError(f"cannot set {key}, since what comes before .{name} is not a table; check the key")
    if not rest:
        table[name] = value
    elif name == "devices" and len(rest) >= 2 and isinstance(table["devices"], dict):
        group_name, *group_keys = rest
        for group in _matching_groups(table["devices"], group_name, key):
            _assign(group, group_keys, value, key)
    else:
        _assign(table.setdefault(name, {}), rest, value, key)


def _matching_groups(groups: dict[str, Any], name: str, key: str) -> list[Any]:
    if name == "*":
        return list(groups.values())
    if name not in groups:
        raise UsageError(f"cannot set {key}, since there is no such group; {suggest(name, ['*', *groups])}")
    return [groups[name]]


def _with_absolute_paths(value: Any, folder: Path, key: str = "") -> Any:
    """Makes every path in `value` absolute, so that a resolved scenario can be run from any folder."""
    if isinstance(value, dict) and key != "policies":
        return {name: _with_absolute_paths(each, folder, name) for name, each in value.items()}
    if isinstance(value, str) and _is_path(key, value):
        return str(folder / user_path(value))
    return value


def _is_path(key: str, value: str) -> bool:
    if key == "description" or value == "none":
        return False
    if key in _NAME_OR_PATH_KEYS:
        return "/" in value or "." in value
    return key in _PATH_KEYS or value.endswith((".py", ".gguf"))
