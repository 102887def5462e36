"""Parses requests' bodies on a worker thread, and keeps each user to a small share of the time.

A thread that runs Python takes turns at the GIL with the event loop. So the other users' replies slow down while it
runs, and a user who has cost much time must wait before the next request.
"""

import asyncio
import json
from collections.abc import Callable
from typing import TypeVar

from edgespec.app.exchange import Json
from edgespec.app.limits import MAX_BODY_SEPARATORS, too_large_error
from edgespec.core.errors import UsageError
from edgespec.runtime.cpu_share import CpuShare

_Parsed = TypeVar("_Parsed")


class BodyParser:
    """Parses one user's bodies, one at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._share = CpuShare()

    async def parse(self, body: bytearray, parse: Callable[[Json], _Parsed]) -> _Parsed:
        def parse_and_charge() -> _Parsed:
            with self._share.charging():
                return parse(_load_object(body))

        async with self._turn:
            await self._share.wait()
            return await asyncio.to_thread(parse_and_charge)


def _load_object(data: bytearray) -> Json:
    """A field that is null counts as absent."""
    if sum(map(data.count, b"[{,")) > MAX_BODY_SEPARATORS:
        raise too_large_error(f"{MAX_BODY_SEPARATORS:,} commas and opening brackets")
    try:
        return {name: value for name, value in json.loads(data).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise UsageError("the request is not a JSON object; send one as its body") from None
