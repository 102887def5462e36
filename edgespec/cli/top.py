"""Show a live view of the servers and devices that report to an MQTT broker."""

import argparse
import logging
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NoReturn

from edgespec.cli.options import BROKER_HELP
from edgespec.cli.terminal import align_columns
from edgespec.core.errors import EdgespecError, UsageError

if TYPE_CHECKING:
    from edgespec.wire.mqtt import Json, MqttClient

_SERVER_COLUMNS = ("SERVER", "MODEL", "STATE", "RUNNING", "WAITING", "TOKENS/S", "CACHE")
_DEVICE_COLUMNS = ("DEVICE", "SERVER", "ROUND TRIP", "TOKENS/S", "DRAFTED", "DEPTH", "BATTERY")
_MAX_COLUMN_WIDTH = 48
_DEVICE_MAX_AGE_S = 60
_PLAN_MAX_AGE_S = 5
_REFRESH_PERIOD_S = 1
# The broker does not retain messages about devices and plans. They come about once a second.
_FIRST_MESSAGES_S = 1.5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--broker", default=os.environ.get("EDGESPEC_BROKER"), metavar="URL", help=BROKER_HELP)
    parser.add_argument("--once", action="store_true", help="print one view and exit, as when the output is a pipe")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.wire.mqtt import MqttClient

    if not arguments.broker:
        raise UsageError("top reads a broker; give it as --broker mqtt://HOST")
    logging.getLogger("edgespec").disabled = True  # The view itself says when the broker is lost.
    with closing(MqttClient(arguments.broker, ["servers", "devices", "plans"])) as mqtt:
        mqtt.settled.wait()
        if not mqtt.connected:
            raise EdgespecError(f"cannot read the broker at {mqtt.address}: {mqtt.fault}; check --broker")
        if sys.stdout.isatty() and not arguments.once:
            _refresh_forever(mqtt)
        time.sleep(_FIRST_MESSAGES_S)
        print(*_view(mqtt), sep="\n")


def _refresh_forever(mqtt: "MqttClient") -> NoReturn:
    while True:
        width, height = shutil.get_terminal_size()
        visible = [line[:width] for line in _view(mqtt)[: height - 1]]
        print(_CLEAR_SCREEN + "\n".join(visible), flush=True)
        time.sleep(_REFRESH_PERIOD_S)


def _view(mqtt: "MqttClient") -> list[str]:
    """Returns the lines of one view. Anyone may publish to the broker, so a message can hold any JSON at all."""
    title = f"broker {mqtt.address}"
    if not mqtt.connected:
        title += " (lost; trying again)"
    server_rows = [_server_row(server) for _, server in sorted(mqtt.read("servers").items())]
    plans = _plans_by_device(mqtt)
    devices = sorted(mqtt.read("devices", _DEVICE_MAX_AGE_S).items())
    device_rows = [_device_row(name, device, plans.get(name)) for name, device in devices]
    return [title, "", *_table(_SERVER_COLUMNS, server_rows), "", *_table(_DEVICE_COLUMNS, device_rows)]


def _plans_by_device(mqtt: "MqttClient") -> dict[str, "Json"]:
    by_device: dict[str, Json] = {}
    for message in mqtt.read("plans", _PLAN_MAX_AGE_S).values():
        plans = message.get("plans")
        if isinstance(plans, list):
            by_device |= {str(plan.get("device")): plan for plan in plans if isinstance(plan, dict)}
    return by_device


def _server_row(server: "Json") -> list[object]:
    from edgespec.wire.mqtt import number

    return [
        server.get("address"),
        server.get("model"),
        "draining" if server.get("draining") else "serving",
        f"{number(server, 'running'):.0f}",
        f"{number(server, 'waiting'):.0f}",
        f"{number(server, 'tokens_per_s'):.0f}",
        f"{number(server, 'cache_usage'):.0%}",
    ]


def _device_row(name: str, device: "Json", plan: "Json | None") -> list[object]:
    from edgespec.wire.mqtt import number

    return [
        name,
        device.get("server"),
        f"{1e3 * number(device, 'rtt_s'):.0f} ms",
        f"{number(device, 'tokens_per_s'):.1f}",
        f"{number(device, 'drafted'):.0%}",
        "-" if plan is None else f"{number(plan, 'draft_length'):.0f}",
        "-" if device.get("battery") is None else f"{number(device, 'battery'):.0%}",
    ]


def _table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    texts = [[_printable(value) for value in row] for row in rows]
    return [line.rstrip() for line in align_columns([columns, *texts], str.ljust)]


def _printable(value: object) -> str:
    """Replaces control characters, so that a published value cannot send commands to the terminal."""
    text = str(value)[:_MAX_COLUMN_WIDTH]
    return "".join(character if character.isprintable() else "?" for character in text)
