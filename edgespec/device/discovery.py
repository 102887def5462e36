"""A device's use of an MQTT broker: it discovers servers there, and publishes the state of its link and battery."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from edgespec.core.engine import Totals
from edgespec.core.errors import UsageError
from edgespec.credentials.folder import is_valid_name
from edgespec.device.battery import battery_level
from edgespec.drafting.server_ring import least_loaded_first
from edgespec.wire.address import MAX_SERVERS, Endpoint, parse_address
from edgespec.wire.mqtt import Json, MqttClient, number, topic_level

log = logging.getLogger("edgespec")

_PUBLISH_PERIOD_S = 1.0
_BROKER_TIMEOUT_S = 10


class Discovery:
    """`listed` holds the servers that the user named. They are tried after those that are announced."""

    def __init__(self, broker: str, listed: list[Endpoint]) -> None:
        self.board = MqttClient(broker, ["servers"])
        self._listed = listed
        self._published_at = 0.0
        self._running_replies = 0

    async def wait_for_servers(self) -> list[Endpoint]:
        """Returns the servers to try, once the broker has sent its retained announcements or has failed to answer."""
        await asyncio.to_thread(self.board.settled.wait, _BROKER_TIMEOUT_S)
        if self.board.connected and not self.announced(None):
            log.warning(
                "the broker at %s announces no server that this device can use; start one with --broker, "
                "or if it has TLS, give the whole URL from `edgespec pair` as --server",
                self.board.address,
            )
        servers = self.servers(None)
        self.board.rest()
        return servers

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Stays connected to the broker during a reply. Between replies, its traffic would keep a phone's radio on."""
        self._running_replies += 1
        self.board.wake()
        try:
            yield
        finally:
            self._running_replies -= 1
            if not self._running_replies:
                self.board.rest()

    def servers(self, fingerprint: bytes | None) -> list[Endpoint]:
        """Returns the announced servers and then the listed ones, with no repeats."""
        return list(dict.fromkeys(self.announced(fingerprint) + self._listed))

    def announced(self, fingerprint: bytes | None) -> list[Endpoint]:
        """Returns the announced servers whose target model has `fingerprint`, or any if None, least loaded first.

        They take the token and the certificate pin of the first listed server. Anyone may publish an announcement, so
        a device that has a token but no pin uses no announced server: it could be giving its token to a stranger.
        """
        template = self._listed[0]
        if template.token and not template.pin:
            return []
        candidates = []
        for announcement in self.board.read("servers").values():
            if not _is_usable(announcement, fingerprint, tls=bool(template.token)):
                continue
            try:
                host, port = parse_address(str(announcement.get("address")))
            except UsageError:
                continue
            endpoint = replace(template, host=host, port=port)
            candidates.append((endpoint, number(announcement, "running"), number(announcement, "waiting")))
        return least_loaded_first(candidates, Random())[:MAX_SERVERS]

    def publish_status(self, device_name: str, server: str, totals: Totals) -> None:
        """Publishes a running reply's figures and the battery level, at most once a second."""
        if not is_valid_name(device_name) or time.monotonic() < self._published_at + _PUBLISH_PERIOD_S:
            return
        self._published_at = time.monotonic()
        status = {
            "server": server,
            "rtt_s": totals.rtt_s,
            "uplink_bytes": totals.uplink_bytes,
            "tokens_per_s": totals.tokens_per_s,
            "drafted": totals.accepted / max(1, len(totals.tokens)),
            "battery": battery_level(),
        }
        self.board.publish(f"devices/{topic_level(device_name)}", status)

    def close(self) -> None:
        self.board.close()


def _is_usable(announcement: Json, fingerprint: bytes | None, *, tls: bool) -> bool:
    if fingerprint is not None and announcement.get("fingerprint") != fingerprint.hex():
        return False
    return bool(announcement.get("tls")) == tls and not announcement.get("draining")
