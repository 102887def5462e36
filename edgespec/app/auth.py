"""Identifies the user of an HTTP request by its bearer token."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgespec.credentials.folder import Credentials


def authenticate(request: Request, credentials: Credentials | None) -> str:
    """Returns the user's name. With no credentials there is no authentication, and the name is empty."""
    if not credentials:
        return ""
    user = credentials.identify(request.headers.get("authorization", ""))
    if user is None:
        raise HTTPException(401, "the token is missing, unknown or revoked; send one from `edgespec pair`")
    return user
