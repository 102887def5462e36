"""Decides the HTTP status of an error, from its class and its code. Each API then words the body in its own shape."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from edgespec.core.errors import (
    CONTEXT_LENGTH_EXCEEDED,
    SERVER_FAULT,
    TOKEN_REFUSED,
    BusyError,
    EdgespecError,
    UsageError,
)

log = logging.getLogger("edgespec")

# The clients of OpenAI and Anthropic retry after any 5xx status, unless the response has this header.
_DO_NOT_RETRY = {"x-should-retry": "false"}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    # One of the codes in core/errors.py.
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


# Returns the body of an error response, in one API's shape.
FormatFailure = Callable[[Failure], dict[str, Any]]
# Returns the response for an error, in the shape of the API that the request was for.
ErrorResponder = Callable[[Scope, Exception], Response]


def failure_response(failure: Failure, format_failure: FormatFailure) -> Response:
    return JSONResponse(format_failure(failure), failure.status, failure.headers)


def describe_failure(error: Exception) -> Failure:
    """Returns what to tell the client about `error`. An error that only the operator can mend is also logged."""
    if isinstance(error, HTTPException):
        # Only a prompt makes a body too large, and a client mends that as it does a full context.
        code = CONTEXT_LENGTH_EXCEEDED if error.status_code == 413 else None
        return Failure(error.status_code, _encodable(error.detail), code, error.headers or {})
    if isinstance(error, ClientDisconnect):
        return Failure(400, "the connection closed before the whole body had come; send the request again")
    if not isinstance(error, EdgespecError):
        log.error("a request failed", exc_info=error)
        return Failure(500, "the server failed on this request; report this fault", SERVER_FAULT, _DO_NOT_RETRY)

    message = _encodable(str(error))
    if error.code == TOKEN_REFUSED:
        log.error("the daemon refuses this backend's token; pair it again, and restart it with the new URL")
        return Failure(
            503, "the daemon refuses this backend's own token, which is no fault of yours; tell its operator"
        )
    if error.code == SERVER_FAULT:
        return Failure(500, message, error.code, _DO_NOT_RETRY)
    if error.code == CONTEXT_LENGTH_EXCEEDED:
        # Anthropic's errors have no codes, so its clients know this one by these words. So does LangChain, in any API.
        return Failure(400, f"the prompt is too long: {message}", error.code)
    if isinstance(error, UsageError):
        return Failure(400, message, error.code)
    if isinstance(error, BusyError):
        return Failure(429, message, headers={"retry-after": f"{error.retry_after_s:.0f}"})
    return Failure(503, message, error.code)


def _encodable(message: str) -> str:
    """A message may quote a lone surrogate from the request, which UTF-8 cannot encode."""
    return message.encode(errors="replace").decode()
