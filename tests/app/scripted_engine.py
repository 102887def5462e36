"""An engine with no model or daemon, whose replies follow a script, and an HTTP server for it in this process."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from edgespec.app.http_server import HttpServer
from edgespec.app.settings import HttpSettings
from edgespec.core.engine import Totals, record_commit
from edgespec.core.messages import Commit, ModelInfo, Opened, Plan


class ScriptedEngine:
    """Each of `steps` is a `Commit`, or the texts of its accepted draft tokens and that of the target's own token.

    A step may also be a `threading.Event` to wait for, or another message of the verifier's for a follower to hear.
    After the steps a reply finishes, unless it `hangs` or raises `error`. With no steps, `error` is a refusal.
    """

    target = ModelInfo("scripted", b"", b"", vocabulary_size=100, context=4096, exact=True)

    def __init__(self, steps, *, hangs=False, error=None):
        self.steps = steps
        self.hangs = hangs
        self.error = error
        self.replies = []
        self.prefills = []

    async def is_healthy(self):
        return True

    def start_reply(self, request, user, follower=None):
        if request.prefill_only:
            self.prefills.append(request)
            return ScriptedReply(ScriptedEngine([]), request, None)
        self.replies.append(ScriptedReply(self, request, follower))
        return self.replies[-1]


class ScriptedReply:
    def __init__(self, engine, request, follower):
        self.request = request
        self.totals = Totals(request.sampling.seed, model=engine.target.name)
        self.cancelled = threading.Event()
        self.follower = follower
        self._engine = engine

    async def wait_until_admitted(self):
        if self._engine.error and not self._engine.steps:
            raise self._engine.error

    async def __aiter__(self):
        observe = self.follower.observe if self.follower else lambda message: None
        if self._engine.steps:
            observe(Opened(self._engine.target, (1, 2), end_position=4096, step_s=0.05, plan=Plan(0)))
        for index, step in enumerate(self._engine.steps):
            if isinstance(step, threading.Event):
                while not step.is_set():
                    await asyncio.sleep(0.01)
            elif isinstance(step, Commit | tuple):
                commit = step if isinstance(step, Commit) else self._text_commit(*step)
                chunk = record_commit(self.totals, commit, elapsed_s=1 + index)
                observe(commit)
                yield chunk
            else:
                observe(step)
        if self._engine.error:
            raise self._engine.error
        if self._engine.hangs:
            await asyncio.Event().wait()
        self.totals.finish_reason = self.totals.finish_reason or "stop"

    def _text_commit(self, accepted, picked):
        accepted_text = "".join(accepted)
        return Commit(
            position=len(self.totals.tokens),
            tokens=(0,) * (len(accepted) + bool(picked)),
            text=accepted_text + picked,
            accepted=len(accepted),
            accepted_bytes=len(accepted_text.encode()),
        )

    def cancel(self):
        self.cancelled.set()


@contextmanager
def serving_http(engine, port=0, **settings):
    """Yields an object with the server's `address`, as `app_on` does. `settings` are those of HttpSettings."""
    server = HttpServer(HttpSettings("127.0.0.1", port, **settings), "--listen")
    started = threading.Event()
    stop = threading.Event()

    async def serve():
        async with server.serving(engine):
            started.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    try:
        assert started.wait(60)
        yield SimpleNamespace(address=server.url)
    finally:
        stop.set()
        thread.join()
