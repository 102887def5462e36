"""The daemon's side of MQTT: it publishes its load and its plans, and reads a radio controller's channel reports."""

import asyncio
import re
import time
from contextlib import closing
from urllib.parse import unquote

from edgespec.core.messages import MAX_SNR, MIN_SNR
from edgespec.server.calls import Calls
from edgespec.verifier.verifier import Verifier
from edgespec.wire.mqtt import Json, MqttClient, number

_PERIOD_S = 0.5
_MAX_REPORT_AGE_S = 10.0
_PLAN_FIELDS = ("draft_length", "probability_floor", "uplink_share", "uplink_bps", "transmit_power_w", "columns")
# The fields of an Observation that a radio controller may give.
_CHANNEL_LIMITS = {
    "uplink_bps": (1, 1e12),
    "snr": (MIN_SNR, MAX_SNR),
    "instant_snr": (MIN_SNR, MAX_SNR),
    "instant_age_s": (0, 60),
    "max_transmit_power_w": (1e-7, 1000),
    "amplifier_efficiency": (0.01, 1),
    "circuit_power_w": (0, 1000),
}


async def announce(broker: str, address: str, verifier: Verifier, calls: Calls, *, tls: bool) -> None:
    """Runs until it is cancelled. `address` is the one that devices should connect to."""
    name = re.sub(r"[^\w.-]", "-", address)
    status_topic = f"servers/{name}"
    model = verifier.model
    server = {"address": address, "tls": tls, "model": model.name, "fingerprint": model.fingerprint.hex()}
    last_status: Json | None = None
    last_plans: list[Json] | None = None
    last_tokens = 0
    last_time = time.monotonic() - _PERIOD_S
    # The last level of the topic on which each device's channel is reported, by the device's name.
    levels: dict[str, str] = {}
    with closing(MqttClient(broker, ["channels"], retained_topic=status_topic)) as mqtt:
        # Fading changes faster than this loop runs, so the policy reads the latest report itself.
        verifier.planner.measure_radio = lambda device, now: (
            read_channel(mqtt, levels[device]) if device in levels else {}
        )
        while True:
            now = time.monotonic()
            tokens_per_s = (verifier.counts.tokens - last_tokens) / (now - last_time)
            last_tokens = verifier.counts.tokens
            last_time = now

            status = server | _current_load(verifier, calls, tokens_per_s)
            if status != last_status:
                mqtt.publish(status_topic, status)
                last_status = status

            # The broker does not retain plans, so they are repeated for a controller that connects late.
            plans = _current_plans(verifier, calls)
            if plans or plans != last_plans:
                mqtt.publish(f"plans/{name}", {"plans": plans})
                last_plans = plans

            levels = {unquote(level): level for level in mqtt.read("channels", _MAX_REPORT_AGE_S)}
            await asyncio.sleep(_PERIOD_S)


def read_channel(mqtt: MqttClient, level: str) -> dict[str, float]:
    """Returns the controller's measurements of one device, unless they are stale or have a value out of range."""
    payload, age_s = mqtt.latest(f"channels/{level}")
    # A value of 0 means unknown, and must not override what the device reports.
    values = {name: value for name in _CHANNEL_LIMITS if (value := number(payload, name))}
    in_range = all(_CHANNEL_LIMITS[name][0] <= value <= _CHANNEL_LIMITS[name][1] for name, value in values.items())
    if age_s > _MAX_REPORT_AGE_S or not in_range:
        return {}
    return values | {"instant_age_s": values.get("instant_age_s", 0) + age_s}


def _current_load(verifier: Verifier, calls: Calls, tokens_per_s: float) -> Json:
    counts = verifier.counts
    return {
        "running": counts.running,
        "waiting": counts.waiting,
        "cache_usage": round(counts.cache_usage, 2),
        "tokens_per_s": round(tokens_per_s, 1),
        "draining": calls.draining,
    }


def _current_plans(verifier: Verifier, calls: Calls) -> list[Json]:
    plans = []
    for reply_id, plan in verifier.plans().items():
        if call := calls.open.get(reply_id):
            fields = {name: getattr(plan, name) for name in _PLAN_FIELDS}
            plans.append({"device": call.caller.name, "peer": call.identity.peer} | fields)
    return plans
