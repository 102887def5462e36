"""Assembles the ASGI application from the HTTP APIs, the chat page and the origin guard."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from edgespec.app.limits import ReplyLimiter
from edgespec.app.openai.endpoints import OpenAIEndpoints
from edgespec.app.openai.error_format import error_response
from edgespec.app.origin_guard import OriginGuard
from edgespec.core.engine import Engine
from edgespec.core.errors import EdgespecError
from edgespec.credentials.folder import Credentials

_PAGE = Path(__file__).with_name("page")


def make_app(engine: Engine, host: str, credentials: Credentials | None) -> ASGIApp:
    """`host` is the name that it listens on. With `credentials`, the API needs a token; the page never does."""
    routes = [
        *OpenAIEndpoints(engine, credentials, ReplyLimiter()).routes(),
        Route("/v1/{rest:path}", _no_such_route),
        Route("/{rest:path}", _no_such_route, methods=["POST"]),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    handlers = dict.fromkeys((HTTPException, EdgespecError, ClientDisconnect), _handle_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    return OriginGuard(app, host, error_response, tls=bool(credentials))


async def _no_such_route(request: Request) -> Response:
    raise HTTPException(404, "there is no such route; POST to /v1/chat/completions or /v1/completions")


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)
