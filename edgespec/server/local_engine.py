"""The engine of `edgespec serve --http`, which gives requests to the verifier in the same process.

Each reply is a call like a device's (calls.py), over a transport that only passes objects. So HTTP users have the same
limits, metrics and log lines as devices. Only the chat page sends hints. For other clients, the server's own hint
sources alone draft.
"""

import asyncio
import secrets
import time
from functools import partial

from edgespec.core.engine import EngineReply, Follower, Totals, record_commit, user_credential
from edgespec.core.errors import BusyError, error_for_status
from edgespec.core.messages import Commit, Down, ModelInfo, Open, Opened, Queued, Up
from edgespec.runtime.reply_task import ReplyTask
from edgespec.server.callers import Identity
from edgespec.server.calls import Calls


class LocalEngine:
    """An `Engine`. It runs on the daemon's event loop."""

    def __init__(self, calls: Calls, target: ModelInfo) -> None:
        self.target = target
        self._calls = calls
        self._cache_secret = secrets.token_bytes(16)

    async def is_healthy(self) -> bool:
        return not self._calls.draining

    def start_reply(self, request: Open, user: str, follower: Follower | None = None) -> EngineReply:
        request = request.with_credential(user_credential(self._cache_secret, user))
        # With no authentication the name is empty. All users then share one device's worker threads, because they
        # cannot be told apart, but the limit on one device's replies does not apply to them.
        identity = Identity(peer="http", claimed_name=user, via_http=True)
        return ReplyTask(Totals(request.sampling.seed), partial(self._create_task, identity, request, follower))

    def _create_task(
        self, identity: Identity, request: Open, follower: Follower | None, reply: ReplyTask
    ) -> asyncio.Task[None]:
        return asyncio.create_task(self._run_reply(identity, _LocalTransport(request, follower, reply)))

    async def _run_reply(self, identity: Identity, transport: "_LocalTransport") -> None:
        refusal = await self._calls.carry(identity, transport)
        if refusal and refusal.retry_after_s:
            raise BusyError(str(refusal), refusal.retry_after_s)
        if refusal:
            raise error_for_status(str(refusal), refusal.status, refusal.code, refusal.prompt_tokens)


class _LocalTransport:
    """A `calls.Transport` whose device sends the request, and then only what its follower has drafted."""

    can_cancel_read = True
    bytes_read = 0

    def __init__(self, request: Open, follower: Follower | None, reply: ReplyTask) -> None:
        self._unsent = [request]
        self._lora = request.lora
        self._follower = follower
        self._reply = reply
        self._began_at = time.monotonic()

    async def read(self) -> Up | None:
        if self._unsent:
            return self._unsent.pop()
        return await self._follower.next_message() if self._follower else None

    async def write(self, message: Down) -> None:
        reply = self._reply
        if isinstance(message, Commit):
            reply.deliver(record_commit(reply.totals, message, time.monotonic() - self._began_at))
        elif isinstance(message, Opened):
            reply.admit(self._lora or message.model.name, len(message.prompt))
        elif isinstance(message, Queued):
            reply.totals.queue_place = message.place
        if self._follower:
            self._follower.observe(message)
