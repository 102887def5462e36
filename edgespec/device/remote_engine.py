"""The engine that drafts on this device and has a remote daemon verify the drafts.

It owns what outlives a reply: the connections, the draft model, the memory, the broker's client and the drafter's
statistics. For each reply it makes a `Proposer`, which decides what to draft, and a `Driver`, which does the I/O.
"""

import asyncio
import logging
import math
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from edgespec.config.paths import user_path
from edgespec.core.engine import EngineReply, Follower, Totals, record_commit, user_credential
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.messages import HEAD_RULES, Commit, Down, ModelInfo, Open, Opened, Queued
from edgespec.core.ngram import Corpus, Ngram
from edgespec.device.connect_options import ClientConfig
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import LoadRequest
from edgespec.device.driver import Driver
from edgespec.device.image_uploads import ImageUploads
from edgespec.device.memory.recall import Recall
from edgespec.device.pool import ConnectionPool
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.draft_models.loading import AUTO, MAX_CONTEXT, parse_drafter, recommended
from edgespec.drafting.proposer import Proposer
from edgespec.drafting.stats import DeviceStats
from edgespec.runtime.reply_task import ReplyTask
from edgespec.wire import codec

if TYPE_CHECKING:
    from edgespec.device.discovery import Discovery

_HEALTH_CACHE_S = 1.0

log = logging.getLogger("edgespec")


class RemoteEngine:
    """An `Engine`. Make one with `open_engine`."""

    def __init__(self, config: ClientConfig) -> None:
        # This is None until a server has answered.
        self.target: ModelInfo | None = None
        # This is None if the drafter has no model.
        self.supervisor: DrafterSupervisor | None = None
        # Each user's credential is derived from this. If it is empty, the server keeps no prefix cache for the client.
        self.cache_secret = secrets.token_bytes(16)
        self._config = config
        self._pool = ConnectionPool(config.servers, config.link)
        self._image_uploads = ImageUploads()
        self._stats = _make_stats(config)
        self._recall = None if config.memory is None else Recall(user_path(config.memory))
        self._discovery: Discovery | None = None
        # The name by which the server knows this device.
        self._device_name = ""
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._probing = asyncio.Lock()
        self._probed_at = -math.inf
        self._was_healthy = False

    @property
    def model_name(self) -> str:
        return self.target.name if self.target else ""

    def start_reply(self, request: Open, user: str, follower: Follower | None = None) -> EngineReply:
        has_gguf_model = self.supervisor and parse_drafter(self.supervisor.name).gguf
        if request.rule in HEAD_RULES and not has_gguf_model:
            raise UsageError(
                f"the {request.rule} rule reads the drafter's hidden states; use a GGUF drafter, or margin"
            )
        request = request.with_credential(self._credential_for(user), reply_id=os.urandom(8))
        request = request.copy_unchecked(group=self._config.group)
        return ReplyTask(Totals(request.sampling.seed), partial(self._create_task, request, follower))

    async def is_healthy(self) -> bool:
        """Asks a daemon to describe itself. Anyone may ask for /health, so one answer serves for a second."""
        async with self._probing:
            if time.monotonic() > self._probed_at + _HEALTH_CACHE_S:
                self._was_healthy = await self._probe()
                self._probed_at = time.monotonic()
            return self._was_healthy

    async def open(self) -> None:
        """Finds a server, loads the draft model and reads the memory, so that the first reply need not wait."""
        if self._config.broker:
            await self._discover_servers(self._config.broker)
        with self._pool.borrow(self._credential_for("")) as connection:
            await self._describe_server(connection)
            await self._load_draft_model(connection)
            await self._load_corpus(connection)
        if self._config.offline and not (self.supervisor and self.supervisor.may_have_tokenizer):
            raise UsageError("answering offline needs a drafter with a tokenizer; give a GGUF model or a llama-server")

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._pool.close()
        if self._recall:
            await self._recall.close()
        if self.supervisor:
            await self.supervisor.close()
        if self._discovery:
            await asyncio.to_thread(self._discovery.close)

    async def _discover_servers(self, broker: str) -> None:
        # MQTT is an optional extra.
        from edgespec.device.discovery import Discovery

        discovery = Discovery(broker, self._config.servers)
        self._discovery = discovery
        self._pool.servers = await discovery.wait_for_servers()
        self._pool.discover = lambda: discovery.servers(self.target.fingerprint if self.target else None)

    async def _describe_server(self, connection: Connection) -> None:
        """Asks for the target model. If no server answers, only a client that can work offline carries on."""
        try:
            description = await connection.describe()
            self.target = codec.decode_model(description.model)
        except EdgespecError as error:
            can_work_offline = self._config.offline and self._config.draft_model not in (None, AUTO)
            if isinstance(error, UsageError) or not can_work_offline:
                raise
            # Every message has the form "cause; next step", and here the next step is a different one.
            cause = str(error).partition(";")[0]
            log.warning("%s; until then the drafter answers alone", cause)
            return
        self._device_name = description.device
        # The server that answered is now the first of these.
        self._pool.servers = list(connection.addresses)

    async def _probe(self) -> bool:
        with self._pool.borrow(b"") as connection:
            try:
                await connection.describe()
            except EdgespecError:
                return False
        return True

    async def _load_draft_model(self, connection: Connection) -> None:
        name = self._config.draft_model
        is_automatic = name == AUTO
        if is_automatic and self.target:
            name = recommended(self.target)
        if not name:
            return
        context = self.target.context if self.target else MAX_CONTEXT
        load = LoadRequest(name, context, self._config.threads, self._config.drafter_loras)
        self.supervisor = DrafterSupervisor(load)
        # If the server's recommendation does not load, that is no mistake of the user's.
        await self.supervisor.start(quietly=is_automatic)
        if self.target:
            await self.supervisor.check(self.target, connection)

    async def _load_corpus(self, connection: Connection) -> Corpus | None:
        """Returns the memory's texts in the target model's tokens, if there is a memory."""
        if not (self._recall and self.target):
            return None
        return await self._recall.load_corpus(self.target, self.supervisor, connection)

    def _credential_for(self, user: str) -> bytes:
        return user_credential(self.cache_secret, user) if self.cache_secret else b""

    def _create_task(self, request: Open, follower: Follower | None, reply: ReplyTask) -> asyncio.Task[None]:
        task = asyncio.create_task(self._run_reply(request, follower, reply))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run_reply(self, request: Open, follower: Follower | None, reply: ReplyTask) -> None:
        if self._closed:
            raise UsageError("the client is closed; generate inside its `with` block")
        with self._pool.borrow(request.credential) as connection:
            await self._generate(connection, request, follower, reply)
            if self._recall and not (reply.totals.alone or request.prefill_only):
                await self._recall.save_reply(reply.totals.text)
                await self._load_corpus(connection)  # So that the next reply does not wait for it.

    async def _generate(
        self, connection: Connection, request: Open, follower: Follower | None, reply: ReplyTask
    ) -> None:
        totals = reply.totals
        meter = self._stats.meter
        began_at = time.monotonic()
        meter.advance(began_at)
        energy_before_j = meter.energy_j
        request, images = await self._image_uploads.shrink(request, self.target)
        proposer = self._make_proposer(request, await self._load_corpus(connection))
        # A prefill-only request must leave the draft model free for the reply that follows it.
        supervisor = None if request.prefill_only else self.supervisor
        config = self._config
        driver = Driver(
            proposer, meter, connection, supervisor, config.retry_s, config.offline, images, config.image_share
        )
        driver.on_news = partial(_record_news, reply, follower, request)
        if follower:
            driver.on_break = follower.observe_break
        connection.uplink_bytes = 0
        connection.downlink_bytes = 0

        def on_commit(commit: Commit) -> None:
            chunk = record_commit(totals, commit, time.monotonic() - began_at)
            if driver.opened:
                self.target = driver.opened.model
            totals.alone = driver.alone
            lora = request.lora_on(self.target) if self.target else ""
            totals.model = self.supervisor.name if self.supervisor and driver.alone else lora or self.model_name
            totals.rtt_s = proposer.rtt_s
            totals.uplink_bytes = connection.uplink_bytes
            totals.downlink_bytes = connection.downlink_bytes
            totals.drafter_busy_s = proposer.busy_s
            totals.energy_j = meter.energy_j - energy_before_j
            reply.deliver(chunk)
            if follower:
                follower.observe(commit)
            if self._discovery:
                self._discovery.publish_status(self._device_name, connection.address, totals)

        with self._discovery.awake() if self._discovery else nullcontext():
            await driver.run(on_commit)

    def _make_proposer(self, request: Open, corpus: Corpus | None) -> Proposer:
        # Only one reply at a time can use the draft model. The others go without it until it is free.
        model_context = 0
        if self.supervisor and not self.supervisor.lock.locked():
            model_context = self.supervisor.context_for(self.target)
        lookup = Ngram(corpus) if self._config.prompt_lookup else None
        return Proposer(request, self._stats, model_context, lookup, self._config.upload_top_k)


@asynccontextmanager
async def open_engine(config: ClientConfig) -> AsyncIterator[RemoteEngine]:
    """Yields an engine that is ready for replies. Leaving the block cancels those that are still running."""
    engine = RemoteEngine(config)
    try:
        await engine.open()
        yield engine
    finally:
        await engine.close()


def _make_stats(config: ClientConfig) -> DeviceStats:
    # Only a shaped link has a known rate. To a policy, 0 means unknown, for the signal-to-noise ratio too.
    link = config.link
    uplink_bps = link.up_bps if link and link.up_bps < math.inf else 0.0
    return DeviceStats(config.meter, config.weight, lambda now: (uplink_bps, 0.0))


def _record_news(reply: ReplyTask, follower: Follower | None, request: Open, message: Down) -> None:
    if isinstance(message, Opened):
        reply.admit(request.lora_on(message.model) or message.model.name, len(message.prompt))
    elif isinstance(message, Queued):
        if not reply.totals.queue_place:
            log.warning("the reply is number %d in the queue, for about %.0f s", message.place, message.wait_s)
        reply.totals.queue_place = message.place
    if follower:
        follower.observe(message)
