"""A broker as a board of the latest JSON object on each topic. It runs on its own thread, and reconnects by itself."""

import asyncio
import json
import logging
import random
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from edgespec.core.errors import UsageError, needs_extra

with needs_extra("mqtt"):
    import aiomqtt

MAX_TOPICS = 10_000
MAX_PAYLOAD_BYTES = 1 << 16
_TIMEOUT_S = 3.0
_KEEPALIVE_S = 10

Json = dict[str, Any]
log = logging.getLogger("edgespec")
# The library would repeat each failure, with a traceback.
_quiet = logging.Logger("mqtt", logging.CRITICAL)


class MqttClient:
    """Topics are KIND/NAME, below the URL's path or `edgespec`. It reads those of the `kinds` given.

    `own` is retained for as long as this board is connected: its last will empties it.
    """

    def __init__(self, url: str, kinds: Sequence[str], own: str | None = None) -> None:
        self._root, self._settings = parse_broker(url)
        self._settings["will"] = own and aiomqtt.Will(f"{self._root}/{own}", b"", 1, retain=True)
        self.address = f"{self._settings['hostname']}:{self._settings['port']}"
        self.connected = False
        # Why the last try failed.
        self.fault = ""
        # Set once the first try has failed, or has had time to bring what is retained.
        self.settled = threading.Event()
        self._kinds, self._own = kinds, own
        self._seen: dict[str, tuple[float, Json]] = {}
        self._outbox: dict[str, Json] = {}
        self._announced: Json | None = None
        # The library needs a selector loop, which is not the default on Windows.
        self._loop = asyncio.SelectorEventLoop()
        self._woken = asyncio.Event()
        self._resting = False
        self._task = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="mqtt", daemon=True)
        self._thread.start()

    def read(self, kind: str, max_age_s: float = float("inf")) -> dict[str, Json]:
        """By name. Anyone who can reach the broker may have written them."""
        oldest, seen = time.monotonic() - max_age_s, self._seen.copy().items()
        return {t.partition("/")[2]: value for t, (at, value) in seen if t.startswith(f"{kind}/") and at >= oldest}

    def publish(self, topic: str, value: Json) -> None:
        """Never waits. While the broker is away, only the latest value is kept."""
        self._outbox[topic] = value
        self._announced = value if topic == self._own else self._announced
        self._loop.call_soon_threadsafe(self._woken.set)

    def rest(self) -> None:
        """Leaves the broker once the outbox is empty. What was read is kept."""
        self._resting = True
        self._loop.call_soon_threadsafe(self._woken.set)

    def wake(self) -> None:
        self._resting = False
        self._loop.call_soon_threadsafe(self._woken.set)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_TIMEOUT_S)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _stay_connected(self) -> None:
        pause_s, named = 0.2, False
        limits: Any = {"timeout": _TIMEOUT_S, "keepalive": _KEEPALIVE_S, "max_queued_incoming_messages": MAX_TOPICS}
        while True:
            while self._resting:
                self._woken.clear()
                await self._woken.wait()
            try:
                async with aiomqtt.Client(**self._settings, **limits, logger=_quiet) as client:
                    pause_s, named, self.connected = 0.2, False, True
                    await self._converse(client)
            except* (aiomqtt.MqttError, OSError) as errors:
                self.fault = str(errors.exceptions[0])
                if not named:
                    log.warning("going on without the broker at %s for now: %s", self.address, self.fault)
                named = True
            self.connected = False
            self.settled.set()
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, 5.0)

    async def _converse(self, client: aiomqtt.Client) -> None:
        if self._own and self._announced:
            self._outbox.setdefault(self._own, self._announced)
        began_at = time.monotonic()
        for kind in self._kinds:
            await client.subscribe(f"{self._root}/{kind}/+")
        settling = self._loop.call_later(0.2 + time.monotonic() - began_at, self._settle, began_at)
        try:
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(self._listen(client))
                await self._write(client)
                reader.cancel()
        except asyncio.CancelledError:
            if self._own:  # A clean exit fires no will.
                with suppress(aiomqtt.MqttError):
                    await client.publish(f"{self._root}/{self._own}", b"", 1, retain=True)
            raise
        finally:
            settling.cancel()

    def _settle(self, connected_at: float) -> None:
        """By now the broker has sent again all that still holds."""
        self._seen = {topic: each for topic, each in self._seen.items() if each[0] >= connected_at}
        self.settled.set()

    async def _listen(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            self._note(message.topic.value.removeprefix(f"{self._root}/"), message.payload)

    async def _write(self, client: aiomqtt.Client) -> None:
        while True:
            self._woken.clear()
            while self._outbox:
                topic, value = self._outbox.popitem()
                await client.publish(f"{self._root}/{topic}", json.dumps(value), retain=topic == self._own)
            if self._resting:
                return
            await self._woken.wait()

    def _note(self, topic: str, payload: Any) -> None:
        self._seen.pop(topic, None)
        with suppress(ValueError, RecursionError):
            if len(payload) <= MAX_PAYLOAD_BYTES and isinstance(value := json.loads(payload), dict):
                self._seen[topic] = time.monotonic(), value
        if len(self._seen) > MAX_TOPICS:
            del self._seen[next(iter(self._seen))]


def parse_broker(url: str) -> tuple[str, dict[str, Any]]:
    """The root of the topics, and the client's arguments. The error leaves out the URL, and so its password."""
    try:
        parts = urlsplit(url.strip().encode().decode())  # MQTT carries only UTF-8.
        default_port, root = {"mqtt": 1883, "mqtts": 8883}[parts.scheme], parts.path.strip("/") or "edgespec"
        if not parts.hostname or set(root) & set("+#\0"):
            raise ValueError
        return root, {
            "hostname": parts.hostname.encode("idna").decode(),
            "port": parts.port or default_port,
            "username": parts.username and unquote(parts.username),
            "password": parts.password and unquote(parts.password),
            "tls_context": ssl.create_default_context() if parts.scheme == "mqtts" else None,
        }
    except (ValueError, KeyError):
        raise UsageError("cannot read the broker's URL; write mqtt[s]://[USER:PASSWORD@]HOST[:PORT]") from None


def number(value: Json, name: str) -> float:
    """A field of what was read: 0 unless it is a number from 0 to 1e15."""
    found = value.get(name)
    return found if isinstance(found, int | float) and 0 <= found <= 1e15 else 0
