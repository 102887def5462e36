"""Keeps other websites' pages from using the API through the user's browser, unless the operator allows them.

On loopback the API has no authentication, and any page that the user visits can send requests to it. There are two
ways. A cross-origin request shows in its Origin header. With DNS rebinding, the site points its own name at this
address, so its requests are same-origin, but its name shows in the Host header.
"""

import ipaddress

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgespec.app.failure import ErrorResponder
from edgespec.app.settings import ANY, HttpSettings, host_name

_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src 'self' data:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class OriginGuard:
    """ASGI middleware that refuses other sites' requests, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, settings: HttpSettings, error_response: ErrorResponder) -> None:
        self._app = app
        self._settings = settings
        self._error_response = error_response
        self._origins = {*settings.allowed_origins, settings.public_origin} - {None}
        self._hosts = {*settings.allowed_hosts, "localhost", settings.host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        # A proxy's health check may have any Host header, or none.
        objection = None if scope["path"] == "/health" else self._find_objection(Headers(scope=scope))
        app = self._error_response(scope, HTTPException(403, objection)) if objection else self._app
        await app(scope, receive, send_with_headers)

    def _find_objection(self, headers: Headers) -> str | None:
        authority = headers.get("host", "")
        name = host_name(authority)
        if not self._allows_host(name):
            return (
                f"this server does not answer to the name {name[:100]!r}; use its IP address, "
                "or start it with --allow-host and that name, or with --public-url if it is behind a proxy"
            )
        origin = headers.get("origin")
        if origin is not None and not self._allows_origin(origin, authority):
            return (
                f"pages from {origin[:100]!r} may not use this server; start it with --allow-origin and that origin, "
                "or with --public-url if that is its own address behind a proxy"
            )
        return None

    def _allows_host(self, name: str) -> bool:
        # A rebinding site has no token. So where the API needs one, any name will do.
        if self._settings.credentials or ANY in self._hosts:
            return True
        return name in self._hosts or _is_ip_address(name)

    def _allows_origin(self, origin: str, authority: str) -> bool:
        own_origin = f"{self._settings.scheme}://{authority}"
        return origin == own_origin or origin in self._origins or ANY in self._origins


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
