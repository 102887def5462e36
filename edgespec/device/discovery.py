"""A device on MQTT: it learns of servers, and tells of its link and battery."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from edgespec.core.errors import UsageError
from edgespec.credentials.folder import NAME
from edgespec.device.battery import battery_level
from edgespec.wire.address import MAX_SERVERS, Endpoint, parse_address
from edgespec.wire.mqtt import Json, MqttClient, number

_PERIOD_S = 1.0


class Discovery:
    def __init__(self, broker: str, listed: list[Endpoint]) -> None:
        self.board = MqttClient(broker, ["servers"])
        self._listed = listed
        self._told_at = 0.0
        self._replies = 0

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Between replies the board rests, since its pings and news would keep a radio awake."""
        self._replies += 1
        self.board.wake()
        try:
            yield
        finally:
            self._replies -= 1
            if not self._replies:
                self.board.rest()

    def servers(self, fingerprint: bytes | None) -> list[Endpoint]:
        return list(dict.fromkeys(self.announced(fingerprint) + self._listed))

    def announced(self, fingerprint: bytes | None) -> list[Endpoint]:
        """Those with that target, least loaded first.

        Anyone may announce. So they share the first listed one's token only if its certificate is pinned.
        """
        like, found = self._listed[0], []
        for each in self.board.read("servers").values() if like.pin or not like.token else ():
            fits = fingerprint is None or each.get("fingerprint") == fingerprint.hex()
            if fits and bool(each.get("tls")) == bool(like.token) and not each.get("draining"):
                with suppress(UsageError):
                    host, port = parse_address(str(each.get("address")))
                    # The random part keeps devices that start together from all choosing one server.
                    load = number(each, "running") + 2 * number(each, "waiting") + random.random()
                    found.append((load, replace(like, host=host, port=port)))
        return [endpoint for _, endpoint in sorted(found, key=lambda pair: pair[0])][:MAX_SERVERS]

    def tell(self, name: str, figures: Json) -> None:
        if NAME.fullmatch(name) and time.monotonic() >= self._told_at + _PERIOD_S:
            self._told_at = time.monotonic()
            self.board.publish(f"devices/{name}", figures | {"battery": battery_level()})
