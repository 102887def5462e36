"""The HTTP side: routes, errors in OpenAI's shape, and the guard against other sites' pages."""

import asyncio
import ipaddress
import json
from contextlib import suppress
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgespec.app.answers import Json, answer
from edgespec.app.requests import MAX_CHOICES, Asked, read_request
from edgespec.core.errors import BusyError, EdgespecError, UsageError
from edgespec.credentials.folder import Credentials
from edgespec.device.client import AsyncClient

MAX_BODY_BYTES = 8 << 20
MAX_OPEN_CHOICES = 64
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def make_app(client: AsyncClient, host: str, credentials: Credentials | None) -> ASGIApp:
    """`host` is the name that it listens on. With `credentials`, the interface needs a token, and the page does not."""
    running: list[Asked] = []

    def user_of(request: Request) -> str:
        user = credentials.identify(request.headers.get("authorization", "")) if credentials else ""
        if user is None:
            raise HTTPException(401, "the token is missing, unknown or revoked; send one from `edgespec pair`")
        return user

    async def complete(request: Request) -> Response:
        user, data = user_of(request), bytearray()
        async for part in request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the request is over the limit of {MAX_BODY_BYTES >> 20} MB; shorten it")
        return _Answer(client, read_request(bytes(data), user, chat="chat" in request.url.path), running)

    async def models(request: Request) -> Response:
        user_of(request)
        model = {"id": client.target or "offline", "object": "model", "created": 0, "owned_by": "edgespec"}
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    async def missing(request: Request) -> Response:
        raise HTTPException(404, "there is no such route; POST to /v1/chat/completions or /v1/completions")

    async def failed(request: Request, error: Exception) -> Response:
        return _failure(error)

    routes = [
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/{rest:path}", missing),
        Route("/{rest:path}", missing, methods=["POST"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    app = Starlette(
        routes=routes, exception_handlers=dict.fromkeys((HTTPException, EdgespecError, ClientDisconnect), failed)
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = HTTPException(
            403, "only this backend's own page may use it from a browser; open it by its IP address"
        )
        await (app if _is_own(Headers(scope=scope), host, tls=bool(credentials)) else _failure(refusal))(
            scope, receive, send_with_headers
        )

    return guarded


def _is_own(headers: Headers, host: str, *, tls: bool) -> bool:
    """Another site's page shows in Origin. One that has pointed its own name at this address shows in Host.

    With TLS that one has no token, and any name will do.
    """
    authority = headers.get("host", "")
    own = f"http{'s' * tls}://{authority}"
    if tls or headers.get("origin", own) != own:
        return headers.get("origin", own) == own
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name).version)
    return name.lower() in ("localhost", host.lower())


def _failure(error: Exception) -> Response:
    headers = {"retry-after": f"{error.retry_after_s:.0f}"} if isinstance(error, BusyError) else {}
    return JSONResponse(*_error(error), headers)


def _error(error: Exception) -> tuple[Json, int]:
    status, message = 400 if isinstance(error, UsageError) else 429 if isinstance(error, BusyError) else 503, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = error.code if isinstance(error, EdgespecError) else None
    return {
        "error": {"message": message.encode(errors="replace").decode(), "type": kind, "param": None, "code": code}
    }, status


class _Answer(Response):
    """Sends no status until the reply has begun, so that a refusal gets its own. A disconnect cancels the reply."""

    def __init__(self, client: AsyncClient, asked: Asked, running: list[Asked]) -> None:
        super().__init__()
        self._client, self._asked, self._running = client, asked, running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked, user = [self._asked, *self._running], self._asked.user
        own = sum(len(each.settings) for each in asked if user and each.user == user)
        if own > MAX_CHOICES or sum(len(each.settings) for each in asked) > MAX_OPEN_CHOICES:
            limit = f"{MAX_CHOICES} replies of this user" if own > MAX_CHOICES else f"{MAX_OPEN_CHOICES} replies"
            busy = BusyError(f"over {limit} would be open; try again when some have ended")
            return await _failure(busy)(scope, receive, send)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._running.append(self._asked)
        tasks = asyncio.create_task(self._respond(scope, receive, send)), asyncio.create_task(disconnect())
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            self._running.remove(self._asked)
            for task in tasks:
                task.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = False

        async def emit(value: Json) -> None:
            nonlocal streaming
            if not self._asked.stream:
                return await JSONResponse(value)(scope, receive, send)
            if not streaming:
                streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
                )
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(value)}\n\n".encode(), "more_body": True}
            )

        try:
            await answer(self._client, self._asked, emit)
        except EdgespecError as error:
            await (emit(_error(error)[0]) if streaming else _failure(error)(scope, receive, send))
        if streaming:
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
