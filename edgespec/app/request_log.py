"""Logs one line for each request to an API. It has no text that a client chose: no body, header, query or raw path."""

import logging
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_FIELDS_KEY = "edgespec.log_fields"

log = logging.getLogger("edgespec")


def log_fields(scope: Scope) -> dict[str, Any]:
    """Returns the fields of this request's log line, for the caller to add to."""
    fields: dict[str, Any] = scope[_FIELDS_KEY]
    return fields


class RequestLog:
    """ASGI middleware. It leaves out health checks, and the files of the page."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began_at = time.monotonic()
        client = scope.get("client")
        # The status stays 0 if the client leaves before the response begins.
        fields: dict[str, Any] = {"route": "", "user": "", "client": client[0] if client else "", "status": 0}
        scope[_FIELDS_KEY] = fields

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            if fields["route"] or (fields["status"] >= 400 and scope["path"] != "/health"):
                fields["seconds"] = round(time.monotonic() - began_at, 3)
                log.info("request", extra={"fields": fields})
