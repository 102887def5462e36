"""What an HTTP API provides to the gateway: a parser that turns a request's body into an `Exchange`."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from edgespec.app.failure import Failure
from edgespec.core.engine import EngineReply
from edgespec.core.messages import Open

Json = dict[str, Any]
# Sends a piece of a streamed response, which is one or more whole events.
Write = Callable[[str], Awaitable[None]]


class StreamFormat(NamedTuple):
    media_type: str
    # Text that clients ignore. It is sent while a stream is silent, so that proxies do not hang up.
    keep_alive: str


SERVER_SENT_EVENTS = StreamFormat("text/event-stream", ": keep-alive\n\n")
# Clients parse every line as JSON, even a blank one. A space only indents the next line.
JSON_LINES = StreamFormat("application/x-ndjson", " ")


class Exchange(Protocol):
    """One parsed request, which knows how to format its response.

    The gateway starts a reply for each of `requests`, and waits until all are admitted. It then calls `collect` or
    `stream`, once. It cancels the replies afterwards, whether or not they were read to the end.

    Both run on the event loop that every other reply needs. With log-probabilities a whole reply can be many megabytes,
    so work on all of it at once belongs on a worker thread.
    """

    @property
    def requests(self) -> Sequence[Open]: ...

    @property
    def stream_format(self) -> StreamFormat | None:
        """None if the response is one JSON object."""

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        """Returns the whole response."""

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        """Writes all events of the response."""

    def format_stream_failure(self, failure: Failure) -> str:
        """Returns the events that end a stream which has failed. It is too late for an error status by then."""


# Parses a body, whose null fields have been left out, or raises a UsageError. It runs on a worker thread.
Parser = Callable[[Json], Exchange]


def encode_json(data: Json) -> str:
    """`json.dumps` would hold the GIL to its end, and so would stall the event loop even from a worker thread."""
    return "".join(json.JSONEncoder().iterencode(data))


def json_line(data: Json) -> str:
    return encode_json(data) + "\n"


def server_sent_event(data: Json, name: str = "") -> str:
    name_line = f"event: {name}\n" if name else ""
    return f"{name_line}data: {encode_json(data)}\n\n"
