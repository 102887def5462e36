"""An engine with no model or daemon, whose replies follow a script, and an HTTP server for it in this process."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from edgespec.app.routes import make_app
from edgespec.core.engine import Totals, record_commit
from edgespec.core.messages import Commit


class ScriptedEngine:
    """Each of `steps` is the texts of its accepted draft tokens, and the text of the target model's own token.

    After the steps a reply finishes, unless it `hangs` or raises `error`.
    """

    model_name = "scripted"

    def __init__(self, steps, *, hangs=False, error=None):
        self.steps = steps
        self.hangs = hangs
        self.error = error
        self.replies = []

    def start_reply(self, request, user):
        self.replies.append(ScriptedReply(self, request))
        return self.replies[-1]


class ScriptedReply:
    def __init__(self, engine, request):
        self.request = request
        self.totals = Totals(request.sampling.seed, model=engine.model_name)
        self.cancelled = threading.Event()
        self._engine = engine

    async def __aiter__(self):
        for step, (accepted, picked) in enumerate(self._engine.steps):
            accepted_text = "".join(accepted)
            commit = Commit(
                position=len(self.totals.tokens),
                tokens=(0,) * (len(accepted) + bool(picked)),
                text=accepted_text + picked,
                accepted=len(accepted),
                accepted_bytes=len(accepted_text.encode()),
            )
            yield record_commit(self.totals, commit, elapsed_s=1 + step)
        if self._engine.error:
            raise self._engine.error
        if self._engine.hangs:
            await asyncio.Event().wait()
        self.totals.finish_reason = "stop"

    def cancel(self):
        self.cancelled.set()


@contextmanager
def serving_http(engine):
    """Yields an object with the server's `address`, as `app_on` does."""
    app = make_app(engine, "127.0.0.1", None)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield SimpleNamespace(address=f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
