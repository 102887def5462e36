"""Assembles the ASGI application from the HTTP APIs, the health check, the chat page and the middleware."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.app import anthropic, chat_page, ollama, openai
from edgespec.app.chat_page.draft_model import PageDraftModel
from edgespec.app.failure import FormatFailure, describe_failure, failure_response
from edgespec.app.gateway import Gateway
from edgespec.app.origin_guard import OriginGuard
from edgespec.app.request_log import RequestLog
from edgespec.app.settings import HttpSettings
from edgespec.core.errors import EdgespecError

_PAGE = Path(__file__).with_name("page")


class _Api(NamedTuple):
    # An error gets the shape of the first API that has a prefix of its path.
    path_prefixes: tuple[str, ...]
    make_routes: Callable[[Gateway], list[Route]]
    format_failure: FormatFailure


_APIS = (
    _Api(("/api/",), ollama.make_routes, ollama.format_failure),
    _Api(anthropic.PATHS, anthropic.make_routes, anthropic.format_failure),
    _Api(("",), openai.make_routes, openai.format_failure),
)


def make_app(gateway: Gateway, settings: HttpSettings, draft_model: PageDraftModel) -> ASGIApp:
    """The page's files and the health check never need a token."""

    async def health(request: Request) -> Response:
        healthy = await gateway.is_healthy()
        return JSONResponse({"healthy": healthy}, 200 if healthy else 503)

    routes = [
        *(route for api in _APIS for route in api.make_routes(gateway)),
        *chat_page.make_routes(gateway, draft_model),
        Route("/health", health),
        Route("/v1/{rest:path}", _no_such_route),
        Route("/{rest:path}", _no_such_route, methods=["POST", "PUT", "DELETE"]),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    handlers = dict.fromkeys((HTTPException, EdgespecError, ClientDisconnect, Exception), _handle_error)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    if settings.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after", "x-should-retry"],
        )
    return _without_trailing_slash(RequestLog(OriginGuard(app, settings, _error_response)))


def _without_trailing_slash(app: ASGIApp) -> ASGIApp:
    """Starlette would answer with a redirect at best, which many clients do not follow."""

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)

    return stripped


async def _no_such_route(request: Request) -> Response:
    raise HTTPException(
        404,
        "there is no such route; check the client's base URL, since a chat is a POST to /v1/chat/completions "
        "(OpenAI's API), /v1/messages (Anthropic's) or /api/chat (Ollama's)",
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    return _error_response(request.scope, error)


def _error_response(scope: Scope, error: Exception) -> Response:
    api = next(api for api in _APIS if scope["path"].startswith(api.path_prefixes))
    return failure_response(describe_failure(error), api.format_failure)
