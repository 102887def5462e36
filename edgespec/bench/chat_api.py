"""A minimal client of OpenAI's chat completions API, which both llama-server and `edgespec app` serve."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any

from edgespec.bench.runs import Case

_REPLY_TIMEOUT_S = 1800
_HEALTH_TIMEOUT_S = 5

# A proxy named in the environment would add its own delay, and may not reach loopback at all.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_healthy(url: str) -> bool:
    with suppress(OSError, HTTPException, ValueError):
        _opener.open(f"{url.rstrip('/')}/health", timeout=_HEALTH_TIMEOUT_S).close()
        return True
    return False


def post_chat(url: str, case: Case, **fields: object) -> HTTPResponse:
    """Sends the case as one user message, with any further `fields` in the request's body."""
    body = {
        "messages": [{"role": "user", "content": case.text}],
        "max_tokens": case.max_tokens,
        "seed": case.seed,
        "temperature": case.temperature,
        **fields,
    }
    request = urllib.request.Request(
        f"{url.rstrip('/')}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    response: HTTPResponse = _opener.open(request, timeout=_REPLY_TIMEOUT_S)
    return response


def read_events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    """Yields the JSON object in each server-sent event of a streamed response."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
