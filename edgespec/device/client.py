"""The Python API, for asyncio: connect, then iterate over a reply."""

import asyncio
import hashlib
import math
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from edgespec.config.catalog import read_profile
from edgespec.config.paths import user_path
from edgespec.core.errors import EdgespecError, UsageError, check_range
from edgespec.core.messages import HEAD_RULES, MAX_WEIGHTS, Commit, FinishReason, Logprobs, ModelInfo, Open, Queued
from edgespec.core.ngram import Ngram
from edgespec.core.prompt import ToolCall
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import LoadRequest
from edgespec.device.driver import Driver
from edgespec.device.memory.recall import Recall
from edgespec.device.memory.text_store import TextStore
from edgespec.device.request import PromptInput, Settings, make_request
from edgespec.device.supervisor import DrafterSupervisor, log
from edgespec.draft_models.loading import AUTO, MAX_CONTEXT, parse_drafter, recommended
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.proposer import DEFAULT_TOP_K, Proposer
from edgespec.drafting.stats import DeviceStats
from edgespec.wire import codec
from edgespec.wire.address import DEFAULT_ADDRESS, Endpoint, parse_servers
from edgespec.wire.link import Link, parse_link

if TYPE_CHECKING:
    from edgespec.device.discovery import Discovery

DEFAULT_RETRY_S = 60.0
DEFAULT_PROFILE = "zen5-135m"
MAX_THREADS = 256
_TEXTS = ("drafter", "link", "profile", "broker", "memory")


class Options(TypedDict, total=False):
    """A client's options. docs/reference/python.md gives their ranges and defaults."""

    drafter: str
    link: str | None
    threads: int
    profile: str | None
    power_budget_w: float | None
    weight: float
    upload_top_k: int
    retry_s: float
    offline: bool
    broker: str | None
    memory: str | os.PathLike[str] | None


_DEFAULTS = Options(threads=1, upload_top_k=DEFAULT_TOP_K, retry_s=DEFAULT_RETRY_S, offline=False)


@dataclass(frozen=True)
class Chunk:
    """What one step committed. The first `accepted` tokens came from drafts, and `text` starts with theirs."""

    text: str
    tokens: tuple[int, ...]
    accepted: int
    accepted_text: str
    logprobs: tuple[Logprobs, ...]
    reasoning: str
    tool_calls: tuple[ToolCall, ...]


@dataclass
class Totals:
    """A reply so far."""

    seed: int
    model: str = ""
    alone: bool = False
    queue_place: int = 0
    prompt_tokens: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    accepted: int = 0
    relaxed: int = 0
    steps: int = 0
    ttft_s: float = 0.0
    tokens_per_s: float = 0.0
    rtt_s: float = 0.0
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    drafter_busy_s: float = 0.0
    energy_j: float = 0.0


_Deliver = Callable[[Chunk], None]


class AsyncReply:
    """Starts when it is iterated over. Leaving the loop early cancels it."""

    def __init__(self, totals: Totals, run: Callable[[_Deliver], "asyncio.Task[None]"]) -> None:
        self.totals = totals
        self._run = run
        self._started = False

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        if self._started:
            raise UsageError("a reply can be iterated over once; read reply.totals, or call generate again")
        self._started = True
        # The reply runs as a task, so that a slow reader holds up neither drafts nor commits.
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()
        task = self._run(chunks.put_nowait)
        task.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                yield chunk
            if task.cancelled():
                raise EdgespecError("the client was closed during the reply; read replies inside its `with` block")
            task.result()
        finally:
            task.cancel()


class AsyncClient:
    """Made by `connect_async`."""

    def __init__(self, servers: list[Endpoint], link: Link | None, stats: DeviceStats, options: Options) -> None:
        self._servers, self._link = servers, link
        self._fleet: Discovery | None = None
        self._name = ""
        self._options = options
        self._choice = parse_drafter(options["drafter"])
        self._recall: Recall | None = None
        if (memory := options.get("memory")) is not None:
            if not self._choice.lookup:
                raise UsageError("only lookup draws on a memory; make the drafter ngram, or MODEL+ngram")
            self._recall = Recall(TextStore(user_path(str(memory))))
        self._worker: DrafterSupervisor | None = None
        self._target: ModelInfo | None = None
        self._closed = False
        self._stats = stats
        self._credential = secrets.token_bytes(16)
        # Replies that overlap have a connection each, so that each can count its bytes.
        self._idle: list[Connection] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def target(self) -> str:
        """The name of the server's model, or empty until a server has answered."""
        return self._target.name if self._target else ""

    def generate(self, prompt: PromptInput, **settings: Unpack[Settings]) -> AsyncReply:
        """A reply to one user message, or to a chat of `{"role": ..., "content": ...}` messages."""
        return self._generate(prompt, settings, "")

    def _generate(self, prompt: PromptInput, settings: Mapping[str, Any], user: str) -> AsyncReply:
        """Each of an app's users has a cache apart."""
        request = replace(make_request(prompt, settings, self._credential_of(user)), reply_id=os.urandom(8))
        if request.rule in HEAD_RULES and not (self._worker and parse_drafter(self._worker.name).gguf):
            raise UsageError(
                f"the {request.rule} rule reads the drafter's hidden states; use a GGUF drafter, or margin"
            )
        totals = Totals(request.sampling.seed)
        return AsyncReply(totals, lambda deliver: self._start(self._reply(request, totals, deliver)))

    def _credential_of(self, user: str) -> bytes:
        return self._credential and hashlib.sha256(self._credential + user.encode()).digest()[:16]

    def _connection(self, credential: bytes) -> Connection:
        connection = self._idle.pop() if self._idle else Connection(self._servers, self._link)
        connection.chat = hashlib.sha256(credential).hexdigest()[:12] if credential else ""
        if fleet := self._fleet:
            connection.discover = lambda: fleet.servers(self._target.fingerprint if self._target else None)
        return connection

    async def _open(self) -> None:
        model, offline = self._choice.model, self._options["offline"]
        if broker := self._options.get("broker"):
            from edgespec.device.discovery import Discovery

            self._fleet = Discovery(broker, self._servers)
            await asyncio.to_thread(self._fleet.board.settled.wait, 10)
            if self._fleet.board.connected and not self._fleet.announced(None):
                log.warning(
                    "the broker at %s announces no server that this device can use; start one with --broker, "
                    "or if it has TLS, give the whole URL from `edgespec pair` as --server",
                    self._fleet.board.address,
                )
            self._servers = self._fleet.servers(None)
            self._fleet.board.rest()
        self._idle.append(self._connection(self._credential_of("")))
        try:
            description = await self._idle[0].describe()
            self._target, self._name = codec.decode_model(description.model), description.device
            self._servers = list(self._idle[0].addresses)
        except EdgespecError as error:
            if not offline or isinstance(error, UsageError) or model in (None, AUTO):
                raise
            log.warning("%s; until then the drafter answers alone", str(error).partition(";")[0])
        if name := recommended(self._target) if model == AUTO and self._target else model:
            context = self._target.context if self._target else MAX_CONTEXT
            self._worker = DrafterSupervisor(LoadRequest(name, context, self._options["threads"]))
            await self._worker.start(quietly=model == AUTO)
            if self._target:
                await self._worker.check(self._target, self._idle[0])
        if self._recall:
            await self._recall.corpus(self._target, self._worker, self._idle[0])
        if offline and not (self._worker and (not self._worker.traits or self._worker.traits.encodes)):
            raise UsageError("answering offline needs a drafter with a tokenizer; give a GGUF model or a llama-server")

    async def _close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(connection.aclose() for connection in self._idle))
        if self._worker:
            await self._worker.close()
        if self._fleet:
            await asyncio.to_thread(self._fleet.board.close)

    def _start(self, reply: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(reply)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _reply(self, request: Open, totals: Totals, deliver: _Deliver) -> None:
        if self._closed:
            raise UsageError("the client is closed; generate inside its `with` block")
        connection = self._connection(request.credential)
        try:
            await self._reply_over(connection, request, totals, deliver)
        finally:
            self._idle.append(connection)

    async def _reply_over(self, connection: Connection, request: Open, totals: Totals, deliver: _Deliver) -> None:
        worker, meter, options = self._worker, self._stats.meter, self._options
        meter.advance(began_at := time.monotonic())
        began_j = meter.energy_j
        corpus = await self._recall.corpus(self._target, worker, connection) if self._recall else None
        context = worker.context_for(self._target) if worker and not worker.lock.locked() else 0
        lookup = Ngram(corpus) if self._choice.lookup else None
        device = Proposer(request, self._stats, context, lookup, options["upload_top_k"])
        driver = Driver(device, meter, connection, worker, options["retry_s"], options["offline"])
        connection.uplink_bytes = connection.downlink_bytes = 0

        def wait(queued: Queued) -> None:
            if not totals.queue_place:
                log.warning("the reply is number %d in the queue, for about %.0f s", queued.place, queued.wait_s)
            totals.queue_place = queued.place

        def record(commit: Commit) -> None:
            totals.queue_place = 0
            elapsed_s = time.monotonic() - began_at
            totals.ttft_s = totals.ttft_s or elapsed_s
            totals.prompt_tokens, totals.rtt_s = commit.position - len(totals.tokens), device.rtt_s
            self._target = driver.opened.model if driver.opened else self._target
            totals.alone, totals.model = driver.alone, worker.name if worker and driver.alone else self.target
            totals.text += commit.text
            totals.reasoning += commit.reasoning
            totals.tool_calls += commit.tool_calls
            totals.tokens += commit.tokens
            totals.finish_reason = commit.finish_reason
            totals.accepted += commit.accepted
            totals.relaxed += commit.relaxed
            totals.steps += bool(commit.tokens)
            if elapsed_s > totals.ttft_s:
                totals.tokens_per_s = (len(totals.tokens) - 1) / (elapsed_s - totals.ttft_s)
            totals.uplink_bytes, totals.downlink_bytes = connection.uplink_bytes, connection.downlink_bytes
            totals.drafter_busy_s, totals.energy_j = device.busy_s, meter.energy_j - began_j
            accepted_text = commit.text.encode()[: commit.accepted_bytes].decode(errors="ignore")
            parts = commit.text, commit.tokens, commit.accepted, accepted_text, commit.logprobs
            deliver(Chunk(*parts, commit.reasoning, commit.tool_calls))
            if self._fleet:
                link = {"server": connection.address, "rtt_s": totals.rtt_s, "uplink_bytes": totals.uplink_bytes}
                speed = {"tokens_per_s": totals.tokens_per_s, "drafted": totals.accepted / max(1, len(totals.tokens))}
                self._fleet.tell(self._name, link | speed)

        driver.on_queued = wait
        with self._fleet.awake() if self._fleet else nullcontext():
            await driver.run(record)
        if self._recall and not totals.alone:
            await self._recall.keep(totals.text)
            await self._recall.corpus(self._target, worker, connection)  # So that the next reply opens at once.


@asynccontextmanager
async def connect_async(server: str = DEFAULT_ADDRESS, **options: Unpack[Options]) -> AsyncIterator[AsyncClient]:
    """Connects to the first daemon of HOST:PORT[,HOST:PORT...] that answers, and loads the drafter."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise UsageError(f"there is no option {min(unknown)}; use {', '.join(Options.__annotations__)}")
    texts = {name: _text(name, value) for name, value in options.items() if name in _TEXTS}
    options = _DEFAULTS | options
    options["drafter"] = "none" if (drafter := texts.get("drafter", "ngram")) is None else drafter
    check_range("threads", options["threads"], 1, MAX_THREADS, whole=True)
    check_range("upload_top_k", options["upload_top_k"], 1, MAX_WEIGHTS, whole=True)
    check_range("retry_s", options["retry_s"], 0, 86400)
    link = None if (text := texts.get("link")) is None else parse_link(text)
    servers = parse_servers(str(server))
    uplink_bps = link.up_bps if link and link.up_bps < math.inf else 0.0
    stats = DeviceStats(
        _meter(texts.get("profile"), options.get("power_budget_w")),
        options.get("weight", 1.0),
        lambda now: (uplink_bps, 0.0),
    )
    check_range("weight", stats.weight, 0.01, 100)
    client = AsyncClient(servers, link, stats, options)
    try:
        await client._open()
        yield client
    finally:
        await client._close()


def _text(name: str, value: object) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise UsageError(f"{name} is a {type(value).__name__}; give a string")
    return None if value is None else str(value)


def _meter(name: str | None, budget_w: float | None) -> EnergyMeter:
    if budget_w is not None:
        check_range("power_budget_w", budget_w, 0.001, 1000)
        name = name or DEFAULT_PROFILE
    meter = EnergyMeter(read_profile(name, "device") if name else None, budget_w or 0.0)
    if meter.infeasible:
        log.warning(
            "a budget of %g W is infeasible: profile %s draws %.2f W with no drafting; raise it, or drafting will stop",
            *(budget_w, name, meter.base_w),
        )
    return meter
