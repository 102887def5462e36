"""The routes of OpenAI's API. They parse a request, start a reply for each of its choices, and send the response."""

import json
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from edgespec.app.auth import authenticate
from edgespec.app.limits import ReplyLimiter, read_body
from edgespec.app.openai.error_format import error_body, error_response
from edgespec.app.openai.requests import CompletionRequest, read_request
from edgespec.app.openai.responses import Completion, Json
from edgespec.app.streaming import CancellableResponse, EventStream
from edgespec.core.engine import Engine
from edgespec.core.errors import EdgespecError
from edgespec.credentials.folder import Credentials


class OpenAIEndpoints:
    def __init__(self, engine: Engine, credentials: Credentials | None, limiter: ReplyLimiter) -> None:
        self._engine = engine
        self._credentials = credentials
        self._limiter = limiter

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", partial(self._complete, chat=True), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, chat=False), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._retrieve_model),
        ]

    async def _complete(self, http_request: Request, *, chat: bool) -> Response:
        user = authenticate(http_request, self._credentials)
        request = read_request(await read_body(http_request), user, chat=chat)
        return CancellableResponse(partial(self._respond, request))

    async def _respond(self, request: CompletionRequest, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._limiter.reserve(request.user, len(request.choices)):
                replies = [self._engine.start_reply(choice, request.user) for choice in request.choices]
                completion = Completion(request, replies)
                if request.stream:
                    await _send_stream(completion, EventStream(send))
                else:
                    await JSONResponse(await completion.collect())(scope, receive, send)
        except EdgespecError as error:
            await error_response(error)(scope, receive, send)

    async def _list_models(self, http_request: Request) -> Response:
        authenticate(http_request, self._credentials)
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def _retrieve_model(self, http_request: Request) -> Response:
        """There is only one model, so the name in the path is not checked."""
        authenticate(http_request, self._credentials)
        return JSONResponse(self._describe_model())

    def _describe_model(self) -> Json:
        return {"id": self._engine.model_name or "offline", "object": "model", "created": 0, "owned_by": "edgespec"}


async def _send_stream(completion: Completion, events: EventStream) -> None:
    """Once the stream has started it is too late for an error status, so an error becomes the last event."""
    try:
        await completion.stream(lambda event: events.send(json.dumps(event)))
    except EdgespecError as error:
        if not events.has_started:
            raise
        await events.send(json.dumps(error_body(error)))
    await events.send("[DONE]", is_last=True)
