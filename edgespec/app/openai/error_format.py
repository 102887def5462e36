"""Errors in OpenAI's format. The class of an error decides its HTTP status, and its `code` is passed on."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from edgespec.core.errors import BusyError, EdgespecError, UsageError


def error_response(error: Exception) -> Response:
    headers = {"retry-after": f"{error.retry_after_s:.0f}"} if isinstance(error, BusyError) else {}
    return JSONResponse(error_body(error), _status_of(error), headers)


def error_body(error: Exception) -> dict[str, Any]:
    message = error.detail if isinstance(error, HTTPException) else str(error)
    return {
        "error": {
            # The message may quote a lone surrogate from the request, which UTF-8 cannot encode.
            "message": message.encode(errors="replace").decode(),
            "type": _type_of(_status_of(error)),
            "param": None,
            "code": error.code if isinstance(error, EdgespecError) else None,
        }
    }


def _status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, UsageError):
        return 400
    if isinstance(error, BusyError):
        return 429
    return 503


def _type_of(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"
