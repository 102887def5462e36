"""Errors in OpenAI's format."""

from edgespec.app.exchange import Json
from edgespec.app.failure import Failure


def format_failure(failure: Failure) -> Json:
    return {
        "error": {"message": failure.message, "type": _type_of(failure.status), "param": None, "code": failure.code}
    }


def _type_of(status: int) -> str:
    if status >= 500:
        return "server_error"
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error"
