"""The limits that keep one HTTP user from taking the memory or the places of the others.

With no authentication users cannot be told apart, so only the overall limits apply.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgespec.core.errors import BusyError

MAX_OPEN_REPLIES = 64
MAX_REPLIES_PER_USER = 16
# These count requests from their headers on, and so bound the bodies that are too small to be counted by size.
MAX_OPEN_REQUESTS = 256
MAX_REQUESTS_PER_USER = 64
MAX_BODY_BYTES = 8 << 20
# The time to parse JSON goes by the number of its values, and nothing else can run meanwhile.
MAX_BODY_SEPARATORS = 500_000
BODY_TIMEOUT_S = 60.0
# These count the bodies that are being uploaded or parsed.
MAX_BODY_BYTES_IN_FLIGHT = 32 << 20
MAX_BODY_BYTES_IN_FLIGHT_PER_USER = 16 << 20
# This much of each body is not counted, so that large uploads cannot keep an ordinary request out.
_UNCOUNTED_BODY_BYTES = 256 << 10
# For a model that takes images, the three limits on bytes are this many times as high. A phone's photo can have 20 MB.
IMAGES_FACTOR = 4


def too_large_error(limit: str, advice: str = "shorten it") -> HTTPException:
    # litellm knows a prompt that is too long by the words in brackets.
    return HTTPException(
        413, f"the request is over the limit of {limit} (this model's maximum context length is less); {advice}"
    )


class Quota:
    """An amount that all users draw on. Error messages count it in `unit`, of which one is `unit_size`.

    A user may take a `guaranteed` amount even when the others have used up the overall limit.
    """

    def __init__(self, overall: int, per_user: int, unit: str, unit_size: int = 1, guaranteed: int = 0) -> None:
        self._overall = overall
        self._per_user = per_user
        self._guaranteed = guaranteed
        self._unit = unit
        self._unit_size = unit_size
        self._taken_by_user: Counter[str] = Counter()
        self._taken = 0

    @contextmanager
    def reserve(self, user: str, amount: int) -> Iterator[None]:
        """Takes `amount` during the block. Raises a BusyError if that would pass a limit."""
        users_total = self._taken_by_user[user] + amount
        if user and users_total > self._per_user:
            raise self._busy(self._per_user, " of this user")
        is_guaranteed = user and users_total <= self._guaranteed
        if self._taken + amount > self._overall and not is_guaranteed:
            raise self._busy(self._overall, "")
        self._taken_by_user[user] += amount
        self._taken += amount
        try:
            yield
        finally:
            self._taken_by_user[user] -= amount
            self._taken -= amount

    def _busy(self, limit: int, whose: str) -> BusyError:
        amount = f"{limit // self._unit_size} {self._unit}"
        return BusyError(f"over {amount}{whose} would be open; try again when some have ended")


class Limits:
    def __init__(self, *, takes_images: bool) -> None:
        factor = IMAGES_FACTOR if takes_images else 1
        self._advice = "shrink its images, or shorten it" if takes_images else "shorten it"
        self._max_body_bytes = factor * MAX_BODY_BYTES
        self.requests = Quota(MAX_OPEN_REQUESTS, MAX_REQUESTS_PER_USER, "requests", guaranteed=1)
        self.replies = Quota(MAX_OPEN_REPLIES, MAX_REPLIES_PER_USER, "replies", guaranteed=1)
        self._bodies = Quota(
            factor * MAX_BODY_BYTES_IN_FLIGHT, factor * MAX_BODY_BYTES_IN_FLIGHT_PER_USER, "MB of uploads", 1 << 20
        )

    @asynccontextmanager
    async def read_body(self, request: Request, user: str) -> AsyncIterator[bytearray]:
        """Yields the request's body, which counts as in flight until the block ends."""
        with ExitStack() as reservations:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    body = await self._receive(request, user, reservations)
            except TimeoutError:
                message = f"the request's body did not arrive within {BODY_TIMEOUT_S:.0f} s; send it again"
                raise HTTPException(408, message, {"connection": "close"}) from None
            yield body

    async def _receive(self, request: Request, user: str, reservations: ExitStack) -> bytearray:
        body = bytearray()
        covered_bytes = _UNCOUNTED_BODY_BYTES
        async for data in request.stream():
            body += data
            if len(body) > self._max_body_bytes:
                raise too_large_error(f"{self._max_body_bytes >> 20} MB", self._advice)
            while len(body) > covered_bytes:
                reservations.enter_context(self._bodies.reserve(user, _UNCOUNTED_BODY_BYTES))
                covered_bytes += _UNCOUNTED_BODY_BYTES
        return body
