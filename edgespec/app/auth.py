"""Identifies the user of an HTTP request by its token."""

from base64 import b64decode

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgespec.credentials.folder import Credentials
from edgespec.wire.address import token_in


def authenticate(request: Request, credentials: Credentials | None) -> str:
    """Returns the user's name. With no credentials there is no authentication, and the name is empty."""
    if not credentials:
        return ""
    headers = request.headers
    # Anthropic's clients send their key in a header of its own.
    for key in (_authorization_token(headers), headers.get("x-api-key", "")):
        # Users paste all that `edgespec pair` gave them.
        if user := credentials.identify(f"Bearer {token_in(key)}"):
            return user
    # Some apps for Ollama send a password only when asked. The chat page must not be, or the browser would show a form.
    scheme = "Basic" if request.scope["path"].startswith("/api/") else "Bearer"
    message = "the token is missing, unknown or revoked; send one from `edgespec pair`"
    raise HTTPException(401, message, {"www-authenticate": f'{scheme} realm="edgespec"'})


def _authorization_token(headers: Headers) -> str:
    """Some apps for Ollama have no field for a key. They can send it as a password, in https://NAME:TOKEN@HOST."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value
    if scheme.lower() != "basic":
        return ""
    try:
        return b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""
