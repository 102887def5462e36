"""Keeps other websites' pages from using the API through the user's browser.

On loopback the API has no authentication, and any page that the user visits can send requests to it. There are two
ways. A cross-origin request shows in its Origin header. With DNS rebinding, the site points its own name at this
address, so its requests are same-origin, but its name shows in the Host header.
"""

import ipaddress
from collections.abc import Callable

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class OriginGuard:
    """ASGI middleware that refuses other sites' requests, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, host: str, error_response: Callable[[Exception], Response], *, tls: bool) -> None:
        self._app = app
        self._host = host
        self._error_response = error_response
        self._tls = tls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if self._allows(Headers(scope=scope)):
            await self._app(scope, receive, send_with_headers)
        else:
            error = HTTPException(
                403, "only this backend's own page may use it from a browser; open it by its IP address"
            )
            await self._error_response(error)(scope, receive, send_with_headers)

    def _allows(self, headers: Headers) -> bool:
        authority = headers.get("host", "")
        scheme = "https" if self._tls else "http"
        if "origin" in headers and headers["origin"] != f"{scheme}://{authority}":
            return False
        # With TLS the API needs a token, which a rebinding site does not have. So any host name will do.
        if self._tls:
            return True
        name = _host_name(authority)
        return _is_ip_address(name) or name.lower() in ("localhost", self._host.lower())


def _host_name(authority: str) -> str:
    """Returns the host of HOST:PORT or [IPV6]:PORT."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0]


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
