"""The checks of this machine as a device: the broker, each server, the draft model, and then a trial of drafting."""

import time
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple

from edgespec.config.paths import user_path
from edgespec.core.errors import EdgespecError
from edgespec.core.messages import ModelInfo
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import LoadRequest
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.doctor.checklist import Checklist
from edgespec.doctor.trial import check_speedup
from edgespec.draft_models.loading import AUTO, parse_drafter, recommended
from edgespec.wire import codec
from edgespec.wire.address import DEFAULT_ADDRESS, Endpoint, parse_servers
from edgespec.wire.link import parse_link

_BROKER_TIMEOUT_S = 10
_PINGS = 4
# The draft model's context when there is no server whose context it could match.
_FALLBACK_CONTEXT = 512


class _ReachedServer(NamedTuple):
    connection: Connection
    model: ModelInfo
    rtt_s: float


async def check_device(checklist: Checklist, server_list: str, options: dict[str, Any]) -> None:
    """`server_list` is the value of --server, and `options` are those of `connect`."""
    draft_model = parse_drafter(options["drafter"]).model
    link = parse_link(options["link"]) if options["link"] else None
    async with AsyncExitStack() as stack:
        servers = []
        for endpoint in _find_servers(checklist, server_list, options["broker"]):
            connection = Connection([endpoint], link)
            stack.push_async_callback(connection.aclose)
            if reached := await _check_server(checklist, connection):
                servers.append(reached)
        fingerprints = {reached.model.fingerprint for reached in servers}
        if len(fingerprints) > 1 and not options["broker"]:
            checklist.fail("server", "their targets differ, so a reply cannot move between them; serve one file")

        server = servers[0] if servers else None
        if draft_model == AUTO:
            draft_model = recommended(server.model) if server else None
        pass_s = await _check_draft_model(checklist, draft_model, options, server) if draft_model else 0.0
    if server is None or pass_s is None:
        return
    endpoint = server.connection.addresses[0]
    address = endpoint.url if endpoint.token else endpoint.address
    # A broker could send the two halves of the trial to different servers.
    await check_speedup(checklist, address, options | {"broker": None}, server.model, server.rtt_s, pass_s)


def _find_servers(checklist: Checklist, server_list: str, broker: str | None) -> list[Endpoint]:
    listed = parse_servers(server_list)
    if not broker:
        return listed
    from edgespec.device.discovery import Discovery

    discovery = Discovery(broker, listed)
    with closing(discovery.board) as mqtt:
        mqtt.settled.wait(_BROKER_TIMEOUT_S)
        usable = discovery.announced(None)
        if mqtt.connected:
            report = checklist.ok if usable else checklist.note
            total = len(mqtt.read("servers"))
            report("broker", f"{mqtt.address} announces {total} servers, {len(usable)} for this device")
    if usable and server_list == DEFAULT_ADDRESS:
        # The user named no server, so it is no fault if nothing listens at the default address.
        return usable
    return discovery.servers(None)


async def _check_server(checklist: Checklist, connection: Connection) -> _ReachedServer | None:
    round_trips_s = []
    try:
        for _ in range(_PINGS):
            began_at = time.monotonic()
            description = await connection.describe()
            model = codec.decode_model(description.model)
            round_trips_s.append(time.monotonic() - began_at)
    except EdgespecError as error:
        checklist.fail("server", str(error))
        return None
    exact = "token for token" if model.exact else "in distribution"
    checklist.ok("server", f"{connection.address} runs {model.name!r}, context {model.context}, exact {exact}")
    rtt_s = min(round_trips_s)
    checklist.ok("round trip", f"{1e3 * rtt_s:.0f} ms")
    return _ReachedServer(connection, model, rtt_s)


async def _check_draft_model(
    checklist: Checklist, name: str, options: dict[str, Any], server: _ReachedServer | None
) -> float | None:
    """Returns the seconds of the draft model's forward pass, or None if it cannot draft for `server`.

    The supervisor logs why a model does not load or cannot be checked, and the checklist shows that as a failure.
    """
    context = server.model.context if server else _FALLBACK_CONTEXT
    loras = {lora: user_path(path) for lora, path in options["drafter_loras"].items()}
    supervisor = DrafterSupervisor(LoadRequest(name, context, options["threads"], loras))
    try:
        await supervisor.start(quietly=True)
        info = supervisor.model_info
        if not info:
            return None
        shape = "trees" if info.trees else "chains"
        checklist.ok("drafter", f"{name} drafts {shape}, {1e3 * info.pass_s:.0f} ms a pass, on {info.runs_on}")
        if not server:
            return None
        await supervisor.check(server.model, server.connection)
        if not supervisor.context_for(server.model):
            return None
        fit = "is mapped to the target's by bytes" if supervisor.is_mapped else "agrees with the target's"
        checklist.ok("vocabulary", f"the drafter's {fit}")
        return info.pass_s
    finally:
        await supervisor.close()
