"""Replies that outlive the connection which started them, since a phone locks its screen and changes its network.

A kept reply runs in a task of its own, and appends an event to its log for each commit, and one for its end. Any number
of connections follow that log, each from where its page had got to (following.py). So nothing is skipped or repeated.

    text   pieces     [text, source] pairs. The source is who drafted that text, or false.
           thinking, tokens, step_s, model, alone, figures
    end    reason     stop: the model has finished. length: it has reached the operator's limit.
                      context: the chat does not fit. stopped: the user has stopped it. failed: see `message`.
                      lost: it can be continued, though not here. `retry_after_s` says that the server is busy,
                      and `lacks_images` that it needs the photos again.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.exceptions import HTTPException

from edgespec.app.chat_page.page_hints import HintQueue
from edgespec.app.exchange import Json, json_line
from edgespec.app.failure import Failure, describe_failure
from edgespec.core.engine import EngineReply, Totals
from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, IMAGE_NOT_FOUND, EdgespecError
from edgespec.core.messages import Commit, Down, Hints, Opened, Plan, Prefilled, Queued, Report, Source

# A reply that nobody follows goes on for this long. One that has ended is kept for this long.
UNFOLLOWED_S = 120.0
KEPT_S = 600.0
# Beyond these numbers, the oldest reply that has ended is forgotten.
MAX_KEPT = 256
MAX_KEPT_PER_USER = 32
_WATCH_PERIOD_S = 1.0
_FIGURES = ("accepted", "tokens_per_s", "rtt_s", "uplink_bytes", "energy_j")


class KeptReply:
    """The `Follower` of one reply of the engine."""

    totals: Totals

    def __init__(self) -> None:
        # This tells the reply from one with the same id in another process, whose log may be cut up differently.
        self.run = secrets.token_hex(8)
        # The events, each as a line of JSON and with the number of tokens that it commits.
        self.log: list[tuple[str, int]] = []
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # What holds just now, and is not worth keeping in the log.
        self.status: Json = {}
        self.opened: Opened | None = None
        self.hints = HintQueue()
        # This is set, and replaced, at each change of the log or the status.
        self.changed = asyncio.Event()
        self._followers = 0
        self._unfollowed_since = time.monotonic()

    def start(self, reply: EngineReply, check: Callable[[], None], held: ExitStack) -> None:
        """`check` raises an error if the reply may not go on. `held` is closed when it ends, and must cancel it."""
        self.totals = reply.totals
        self._task = asyncio.create_task(self._run(reply, check, held))

    def stop(self) -> None:
        self._end({"reason": "stopped"})

    @contextmanager
    def followed(self) -> Iterator[None]:
        self._followers += 1
        try:
            yield
        finally:
            self._followers -= 1
            self._unfollowed_since = time.monotonic()

    def observe(self, message: Down) -> None:
        if self.ended.done():
            return
        if isinstance(message, Opened):
            self.opened = message
            self.hints.vocabulary_size = message.model.vocabulary_size
            self.status = {"plan": _describe_plan(message.plan)}
        elif isinstance(message, Plan):
            self.status = self.status | {"plan": _describe_plan(message)}
        else:
            self.status = {"plan": self.status.get("plan")} | self._describe_wait(message)
        if isinstance(message, Commit):
            self.hints.renew_allowance()
            self._append({"type": "text"} | self._describe_commit(message), len(message.tokens))
        self._notify()

    def observe_break(self) -> None:
        self.status = {"reconnecting": True}
        self._notify()

    async def next_message(self) -> Hints | Report:
        return await self.hints.get()

    async def _run(self, reply: EngineReply, check: Callable[[], None], held: ExitStack) -> None:
        reader = asyncio.create_task(self._read_to_end(reply))
        with held:
            held.callback(reader.cancel)
            while not self.ended.done():
                await asyncio.wait([self.ended], timeout=_WATCH_PERIOD_S)
                if not self._followers and time.monotonic() > self._unfollowed_since + UNFOLLOWED_S:
                    self._end({"reason": "lost"})
                try:
                    check()
                except (EdgespecError, HTTPException):
                    self._end({"reason": "lost"})

    async def _read_to_end(self, reply: EngineReply) -> None:
        """The chunks say nothing that `observe` has not heard."""
        try:
            async for _ in reply:
                pass
        except Exception as error:
            self._end(_describe_end(describe_failure(error)))
            return
        totals = self.totals
        is_context_full = self.opened and totals.prompt_tokens + len(totals.tokens) >= self.opened.model.context
        if totals.finish_reason == "length":
            self._end({"reason": "context" if is_context_full else "length"})
        else:
            self._end({"reason": "stop"})

    def _end(self, event: Json) -> None:
        if not self.ended.done():
            self._append({"type": "end"} | event, 0)
            self.ended.set_result(None)
            self._notify()

    def _append(self, event: Json, tokens: int) -> None:
        self.log.append((json_line(event), tokens))

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _describe_wait(self, message: Down) -> Json:
        if isinstance(message, Queued):
            return {"queue_place": message.place}
        if isinstance(message, Prefilled):
            return {"prefilled": message.tokens / (self.totals.prompt_tokens + len(self.totals.tokens))}
        return {}

    def _describe_commit(self, commit: Commit) -> Json:
        totals = self.totals
        figures = {name: round(getattr(totals, name), 4) for name in _FIGURES}
        return {
            "pieces": _split_by_source(commit),
            "thinking": commit.reasoning,
            "tokens": commit.tokens,
            "drafted_here": commit.sources.count("device"),
            "drafted_by_server": commit.sources.count("server_model"),
            "step_s": round(commit.step_s, 4),
            "model": totals.model,
            "alone": totals.alone,
            "figures": figures | {"tokens": len(totals.tokens)},
        }


class KeptReplies:
    """All kept replies, by user and by the id that the page chose. The limits on open replies bound those that run."""

    def __init__(self) -> None:
        self._replies: dict[tuple[str, str], KeptReply] = {}

    def find(self, user: str, reply_id: str) -> KeptReply | None:
        return self._replies.get((user, reply_id))

    def add(self, user: str, reply_id: str, reply: KeptReply) -> None:
        own = [key for key in self._replies if key[0] == user]
        if user and len(own) >= MAX_KEPT_PER_USER:
            self._forget_oldest_ended(own)
        elif len(self._replies) >= MAX_KEPT:
            self._forget_oldest_ended(list(self._replies))
        key = (user, reply_id)
        self._replies[key] = reply
        # The timer holds only the key and the run, so a reply that is forgotten sooner is freed at once.
        run = reply.run
        reply.ended.add_done_callback(lambda ended: ended.get_loop().call_later(KEPT_S, self._expire, key, run))

    def _forget_oldest_ended(self, keys: list[tuple[str, str]]) -> None:
        """One that was refused has no text to lose, so it goes first."""
        if ended := [key for key in keys if self._replies[key].ended.done()]:
            del self._replies[min(ended, key=lambda key: len(self._replies[key].log) > 1)]

    def _expire(self, key: tuple[str, str], run: str) -> None:
        if key in self._replies and self._replies[key].run == run:
            del self._replies[key]


def _describe_end(failure: Failure) -> Json:
    if failure.code == CONTEXT_LENGTH_EXCEEDED:
        return {"reason": "context"}
    if failure.code == IMAGE_NOT_FOUND:
        return {"reason": "lost", "lacks_images": True}
    if failure.status == 429:
        return {"reason": "lost", "message": failure.message, "retry_after_s": float(failure.headers["retry-after"])}
    return {"reason": "lost" if failure.status == 503 else "failed", "message": failure.message}


def _describe_plan(plan: Plan) -> Json:
    return {"draft_length": plan.draft_length, "probability_floor": plan.probability_floor}


def _split_by_source(commit: Commit) -> list[tuple[str, Source | bool]]:
    """A daemon of release 1 says only how much of the text was drafted, for which the source is True."""
    drafted: list[tuple[int, Source | bool]] = list(zip(commit.accepted_ends, commit.sources, strict=False))
    text = commit.text.encode()
    pieces = []
    start = 0
    for end, source in [*drafted, (commit.accepted_bytes, True), (len(text), False)]:
        if end > start:
            pieces.append((text[start:end].decode(), source))
            start = end
    return pieces
