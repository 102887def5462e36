"""The daemon on MQTT: it announces itself and its plans, and takes a radio controller's channel reports."""

import asyncio
import re
import time
from contextlib import closing, suppress

from edgespec.core.errors import UsageError
from edgespec.core.messages import Report
from edgespec.server.calls import Calls
from edgespec.verifier.verifier import Verifier
from edgespec.wire.mqtt import Json, MqttClient, number

_PERIOD_S = 0.5
_REPORT_LASTS_S = 10.0
_PLAN_FIELDS = ("draft_length", "probability_floor", "uplink_share", "uplink_bps")


async def announce(broker: str, address: str, verifier: Verifier, calls: Calls, *, tls: bool) -> None:
    name, model, counts = re.sub(r"[^\w.-]", "-", address), verifier.model, verifier.counts
    fixed = {"address": address, "tls": tls, "model": model.name, "fingerprint": model.fingerprint.hex()}
    said: dict[str, object] = {}
    tokens, counted_at = 0, time.monotonic() - _PERIOD_S
    with closing(MqttClient(broker, ["channels"], own=f"servers/{name}")) as board:
        while True:
            rate = (counts.tokens - tokens) / (time.monotonic() - counted_at)
            tokens, counted_at = counts.tokens, time.monotonic()
            load = {"running": counts.running, "waiting": counts.waiting, "cache_usage": round(counts.cache_usage, 2)}
            plans = [
                {"device": call.device.name, "peer": call.peer} | {each: getattr(plan, each) for each in _PLAN_FIELDS}
                for reply_id, plan in verifier.plans().items()
                if (call := calls.open.get(reply_id))
            ]
            news: dict[str, Json] = {
                "servers": fixed | load | {"tokens_per_s": round(rate, 1), "draining": calls.draining},
                "plans": {"plans": plans},
            }
            for kind, value in news.items():
                # Plans are not retained, so a controller that comes late must hear those that have not changed.
                if said.get(kind) != value or value.get("plans"):
                    board.publish(f"{kind}/{name}", value)
                    said[kind] = value
            calls.channels = _channels(board)
            await asyncio.sleep(_PERIOD_S)


def _channels(board: MqttClient) -> dict[str, dict[str, float]]:
    """Those that are fresh, and that a device's own report could have held."""
    channels = {}
    for device, value in board.read("channels", _REPORT_LASTS_S).items():
        fields = {name: number(value, name) for name in ("uplink_bps", "snr") if number(value, name)}
        with suppress(UsageError):
            Report(uplink_bps=fields.get("uplink_bps", 0), snr=fields.get("snr", 0))
            channels[device] = fields
    return channels
