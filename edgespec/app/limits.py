"""The limits on a request's size, and on how many replies may be open at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgespec.core.errors import BusyError

MAX_BODY_BYTES = 8 << 20
MAX_OPEN_REPLIES = 64
MAX_REPLIES_PER_USER = 16


async def read_body(request: Request) -> bytes:
    """Returns the request's body. It stops reading as soon as that is over the limit."""
    body = bytearray()
    async for data in request.stream():
        body += data
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request is over the limit of {MAX_BODY_BYTES >> 20} MB; shorten it")
    return bytes(body)


class ReplyLimiter:
    """Counts the open replies. With no authentication users cannot be told apart, so only the overall limit applies."""

    def __init__(self) -> None:
        self._open_by_user: Counter[str] = Counter()

    @contextmanager
    def reserve(self, user: str, count: int) -> Iterator[None]:
        """Counts `count` more replies as open during the block. Raises a BusyError if that would pass a limit."""
        if user and self._open_by_user[user] + count > MAX_REPLIES_PER_USER:
            raise _too_many(f"{MAX_REPLIES_PER_USER} replies of this user")
        if self._open_by_user.total() + count > MAX_OPEN_REPLIES:
            raise _too_many(f"{MAX_OPEN_REPLIES} replies")
        self._open_by_user[user] += count
        try:
            yield
        finally:
            self._open_by_user[user] -= count


def _too_many(limit: str) -> BusyError:
    return BusyError(f"over {limit} would be open; try again when some have ended")
