"""Show the servers and devices that a broker knows of, live."""

import argparse
import logging
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from edgespec.cli.options import BROKER_HELP
from edgespec.core.errors import EdgespecError, UsageError

if TYPE_CHECKING:
    from edgespec.wire.mqtt import MqttClient

_DEVICE_LASTS_S = 60
_PLAN_LASTS_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--broker", default=os.environ.get("EDGESPEC_BROKER"), metavar="URL", help=BROKER_HELP)
    parser.add_argument("--once", action="store_true", help="print one view and end, as it does into a pipe")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.wire.mqtt import MqttClient

    if not arguments.broker:
        raise UsageError("top reads a broker; give it as --broker mqtt://HOST")
    logging.getLogger("edgespec").disabled = True  # The view shows a lost broker.
    with closing(MqttClient(arguments.broker, ["servers", "devices", "plans"])) as board:
        board.settled.wait()
        if not board.connected:
            raise EdgespecError(f"cannot read the broker at {board.address}: {board.fault}; check --broker")
        while sys.stdout.isatty() and not arguments.once:
            columns, rows = shutil.get_terminal_size()
            print("\x1b[H\x1b[J" + "\n".join(line[:columns] for line in _view(board)[: rows - 1]), flush=True)
            time.sleep(1)
        time.sleep(1.5)  # Devices and plans are not retained, and come about once a second.
        print(*_view(board), sep="\n")


def _view(board: "MqttClient") -> list[str]:
    from edgespec.wire.mqtt import number

    servers = [
        [
            each.get("address"),
            each.get("model"),
            "draining" if each.get("draining") else "serving",
            *(f"{number(each, name):.0f}" for name in ("running", "waiting", "tokens_per_s")),
            f"{number(each, 'cache_usage'):.0%}",
        ]
        for _, each in sorted(board.read("servers").items())
    ]
    listed = [
        each["plans"] for each in board.read("plans", _PLAN_LASTS_S).values() if isinstance(each.get("plans"), list)
    ]
    plans = {str(plan.get("device")): plan for each in listed for plan in each if isinstance(plan, dict)}
    devices = [
        [
            name,
            each.get("server"),
            f"{1e3 * number(each, 'rtt_s'):.0f} ms",
            f"{number(each, 'tokens_per_s'):.1f}",
            f"{number(each, 'drafted'):.0%}",
            f"{number(plans[name], 'draft_length'):.0f}" if name in plans else "-",
            f"{number(each, 'battery'):.0%}" if each.get("battery") is not None else "-",
        ]
        for name, each in sorted(board.read("devices", _DEVICE_LASTS_S).items())
    ]
    return [
        f"broker {board.address}{'' if board.connected else ' (lost; trying again)'}",
        *_table(["SERVER", "MODEL", "STATE", "RUNNING", "WAITING", "TOKENS/S", "CACHE"], servers),
        *_table(["DEVICE", "SERVER", "ROUND TRIP", "TOKENS/S", "DRAFTED", "DEPTH", "BATTERY"], devices),
    ]


def _table(head: list[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """What anyone publishes must not be able to drive the terminal."""
    cells = [head, *(["".join(c if c.isprintable() else "?" for c in str(each)[:48]) for each in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]
