"""An MQTT client that publishes JSON objects, and caches the latest one that it has received on each topic.

The client runs on its own thread and reconnects by itself, so a slow or missing broker never delays a reply.
"""

import asyncio
import json
import logging
import random
import secrets
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from edgespec.core.errors import UsageError, needs_extra

with needs_extra("mqtt"):
    import aiomqtt

MAX_TOPICS = 10_000
MAX_PAYLOAD_BYTES = 1 << 16
_TIMEOUT_S = 3.0
_KEEPALIVE_S = 10
_FIRST_BACKOFF_S = 0.2
_MAX_BACKOFF_S = 5.0
# MQTT does not mark the end of the retained messages. The client waits this long for them, plus the time it took to
# subscribe.
_SETTLE_S = 0.2
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}

Json = dict[str, Any]
log = logging.getLogger("edgespec")
# aiomqtt would log each failure again, with a traceback.
_silent_log = logging.Logger("mqtt", logging.CRITICAL)


class _Cached(NamedTuple):
    received_at: float
    value: Json


class MqttClient:
    """A topic is KIND/NAME, below the URL's path or else below `edgespec`. The client subscribes to the given `kinds`.

    The broker retains the last value of `retained_topic` for as long as this client is connected. The client clears it
    when it closes, and its last will does so if it dies.
    """

    def __init__(self, url: str, kinds: Sequence[str], retained_topic: str | None = None) -> None:
        self._root, self._arguments = parse_broker(url)
        # Some brokers refuse an empty id, and all must take 23 letters and digits. The id lasts across reconnections,
        # so that the broker drops the old connection at once. Otherwise its last will would come later, when it times
        # out, and clear what the new connection has published.
        self._arguments["identifier"] = f"edgespec{secrets.token_hex(7)}"
        if retained_topic:
            self._arguments["will"] = aiomqtt.Will(f"{self._root}/{retained_topic}", b"", qos=1, retain=True)
        self.address = f"{self._arguments['hostname']}:{self._arguments['port']}"
        self.connected = False
        # Why the last connection failed.
        self.fault = ""
        # Set once the first connection has failed, or has had time to bring the retained messages.
        self.settled = threading.Event()
        self._kinds = kinds
        self._retained_topic = retained_topic
        self._retained_value: Json | None = None
        # By topic, oldest first.
        self._cache: dict[str, _Cached] = {}
        self._outbox: dict[str, Json] = {}
        self._suspended = False
        # aiomqtt needs a selector loop, which is not the default on Windows.
        self._loop = asyncio.SelectorEventLoop()
        self._wakeup = asyncio.Event()
        self._task = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="mqtt", daemon=True)
        self._thread.start()

    def read(self, kind: str, max_age_s: float = float("inf")) -> dict[str, Json]:
        """Returns the latest value of each topic KIND/NAME, by name.

        Do not trust the values: anyone who can reach the broker may have written them.
        """
        oldest = time.monotonic() - max_age_s
        prefix = f"{kind}/"
        # The client's thread may change the cache meanwhile, so read a copy.
        return {
            topic.removeprefix(prefix): cached.value
            for topic, cached in self._cache.copy().items()
            if topic.startswith(prefix) and cached.received_at >= oldest
        }

    def latest(self, topic: str) -> tuple[Json, float]:
        """Returns one topic's value, as `read` would, and its age in seconds. With none, it is empty and endless."""
        cached = self._cache.get(topic)
        return (cached.value, time.monotonic() - cached.received_at) if cached else ({}, float("inf"))

    def publish(self, topic: str, value: Json) -> None:
        """Queues a value and returns at once. While the broker is unreachable, each topic keeps only its latest."""
        self._outbox[topic] = value
        if topic == self._retained_topic:
            self._retained_value = value
        self._loop.call_soon_threadsafe(self._wakeup.set)

    def rest(self) -> None:
        """Disconnects once the queued values have gone out, until `wake` is called. The cache is kept."""
        self._suspended = True
        self._loop.call_soon_threadsafe(self._wakeup.set)

    def wake(self) -> None:
        """Connects again after `rest`."""
        self._suspended = False
        self._loop.call_soon_threadsafe(self._wakeup.set)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_TIMEOUT_S)

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _stay_connected(self) -> None:
        """Reconnects with exponential backoff, and logs one warning for each outage."""
        backoff_s = _FIRST_BACKOFF_S
        warned = False
        while True:
            while self._suspended:
                self._wakeup.clear()
                await self._wakeup.wait()
            try:
                async with self._make_client() as client:
                    self.connected = True
                    backoff_s = _FIRST_BACKOFF_S
                    warned = False
                    await self._serve_connection(client)
            except* (aiomqtt.MqttError, OSError) as errors:
                self.fault = str(errors.exceptions[0])
                if not warned:
                    log.warning("going on without the broker at %s for now: %s", self.address, self.fault)
                    warned = True
            self.connected = False
            self.settled.set()
            await asyncio.sleep(backoff_s * random.uniform(0.5, 1))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _make_client(self) -> aiomqtt.Client:
        return aiomqtt.Client(
            **self._arguments,
            timeout=_TIMEOUT_S,
            keepalive=_KEEPALIVE_S,
            max_queued_incoming_messages=MAX_TOPICS,
            logger=_silent_log,
        )

    async def _serve_connection(self, client: aiomqtt.Client) -> None:
        """Receives and publishes until the connection breaks, or the client is suspended or closed."""
        # After a lost connection, the broker no longer has the retained value.
        if self._retained_topic and self._retained_value:
            self._outbox.setdefault(self._retained_topic, self._retained_value)
        connected_at = time.monotonic()
        for kind in self._kinds:
            await client.subscribe(f"{self._root}/{kind}/+")
        subscribing_s = time.monotonic() - connected_at
        settle_timer = self._loop.call_later(_SETTLE_S + subscribing_s, self._settle, connected_at)
        try:
            async with asyncio.TaskGroup() as group:
                receiver = group.create_task(self._receive(client))
                await self._send_outbox(client)
                receiver.cancel()
        except asyncio.CancelledError:
            # The broker does not send the last will after a clean disconnect, so clear the topic here.
            if self._retained_topic:
                with suppress(aiomqtt.MqttError):
                    await client.publish(f"{self._root}/{self._retained_topic}", b"", qos=1, retain=True)
            raise
        finally:
            settle_timer.cancel()

    def _settle(self, connected_at: float) -> None:
        """Forgets the values from earlier connections. By now the broker has sent again those that it still retains."""
        self._cache = {topic: cached for topic, cached in self._cache.items() if cached.received_at >= connected_at}
        self.settled.set()

    async def _receive(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            self._store(message.topic.value.removeprefix(f"{self._root}/"), message.payload)

    async def _send_outbox(self, client: aiomqtt.Client) -> None:
        """Publishes values as they are queued. Returns when the client is suspended and none is left."""
        while True:
            self._wakeup.clear()
            while self._outbox:
                topic, value = self._outbox.popitem()
                retain = topic == self._retained_topic
                await client.publish(f"{self._root}/{topic}", json.dumps(value), retain=retain)
            if self._suspended:
                return
            await self._wakeup.wait()

    def _store(self, topic: str, payload: Any) -> None:
        """Caches a payload. One that is empty, too large or not a JSON object clears its topic."""
        self._cache.pop(topic, None)
        if len(payload) > MAX_PAYLOAD_BYTES:
            return
        try:
            value = json.loads(payload)
        except (ValueError, RecursionError):
            return
        if isinstance(value, dict):
            self._cache[topic] = _Cached(time.monotonic(), value)
        if len(self._cache) > MAX_TOPICS:
            oldest_topic = next(iter(self._cache))
            del self._cache[oldest_topic]


def topic_level(name: str) -> str:
    """Percent-encodes the characters of a name that mean something in a topic. `unquote` gives the name back."""
    return "".join(f"%{ord(character):02X}" if character in "/+#%" else character for character in name)


def parse_broker(url: str) -> tuple[str, dict[str, Any]]:
    """Returns the root of the topics, and the arguments for `aiomqtt.Client`."""
    try:
        url.encode()  # MQTT carries only UTF-8, so this refuses a lone surrogate.
        parts = urlsplit(url.strip())
        default_port = _DEFAULT_PORTS[parts.scheme]
        root = parts.path.strip("/") or "edgespec"
        if not parts.hostname or set(root) & set("+#\0"):
            raise ValueError("the host is missing, or the path cannot be a topic")
        return root, {
            "hostname": parts.hostname.encode("idna").decode(),
            "port": parts.port or default_port,
            "username": None if parts.username is None else unquote(parts.username),
            "password": None if parts.password is None else unquote(parts.password),
            "tls_context": ssl.create_default_context() if parts.scheme == "mqtts" else None,
        }
    except (ValueError, KeyError):
        # The message does not quote the URL, because it may hold a password.
        raise UsageError("cannot read the broker's URL; write mqtt[s]://[USER:PASSWORD@]HOST[:PORT]") from None


def number(value: Json, name: str) -> float:
    """Returns the field `name` of an untrusted object if it is a number from 0 to 1e15, and otherwise 0."""
    field = value.get(name)
    return field if isinstance(field, int | float) and 0 <= field <= 1e15 else 0
