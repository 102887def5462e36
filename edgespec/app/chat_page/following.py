"""One connection that follows a kept reply. It streams lines of JSON: the reply's log, and these events among it.

start    run        what to send back with `seen`, the number of the log's events that the page has
opened   tokens     the prompt and the reply so far, with prompt_length, images, end_position, vocabulary_size and
                    step_s, for a page that drafts
status   plan, queue_place, prefilled, reconnecting
                    comes whenever it changes, and after two silent seconds, so that the page can tell a dead link
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from edgespec.app.body_fields import read_flag, read_objects, read_seed, read_text
from edgespec.app.chat_page.kept_reply import KeptReply
from edgespec.app.exchange import JSON_LINES, Json, Write, json_line
from edgespec.app.failure import Failure
from edgespec.core.engine import EngineReply
from edgespec.core.errors import check_range
from edgespec.core.messages import Open, Opened
from edgespec.core.reply_settings import make_request

_HEARTBEAT_S = 2.0


class FollowRequest(NamedTuple):
    # The page leaves the request out once it has a `run`.
    request: Open | None
    run: str
    seen: int
    drafts: bool


def read_follow_request(body: Json) -> FollowRequest:
    seen = body.get("seen", 0)
    check_range("seen", seen, 0, 2**32, whole=True)
    run = read_text(body, "run")
    request = None
    if not run:
        settings = {
            "temperature": body.get("temperature"),
            "seed": read_seed(body.get("seed")),
            "continue_final_message": read_flag(body, "continues"),
        }
        request = make_request(read_objects(body, "messages"), settings).copy_unchecked(details=True)
    return FollowRequest(request, run, seen if run else 0, read_flag(body, "drafts"))


class ReplyFollowing:
    """An `Exchange` that starts no reply of its own."""

    requests = ()
    stream_format = JSON_LINES

    def __init__(self, reply: KeptReply, wanted: FollowRequest) -> None:
        self._reply = reply
        self._seen = wanted.seen
        self._needs_tokens = wanted.drafts
        self._sent_status: Json | None = None

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        reply = self._reply
        with reply.followed():
            await write(json_line({"type": "start", "run": reply.run}))
            while True:
                changed = reply.changed
                has_ended = reply.ended.done()
                await write(self._take_news())
                if has_ended:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_S):
                        await changed.wait()

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        raise NotImplementedError("it always streams")

    def format_stream_failure(self, failure: Failure) -> str:
        """The reply itself may be well. The page connects again, and then learns what is wrong."""
        return ""

    def _take_news(self) -> str:
        reply = self._reply
        lines = []
        if self._needs_tokens and reply.opened:
            self._needs_tokens = False
            lines.append(self._opened_line(reply.opened))
        events = [line for line, _ in reply.log[self._seen :]]
        self._seen += len(events)
        if reply.status != self._sent_status or not events:
            self._sent_status = reply.status
            lines.append(json_line({"type": "status"} | reply.status))
        return "".join(lines + events)

    def _opened_line(self, opened: Opened) -> str:
        committed = sum(tokens for _, tokens in self._reply.log[: self._seen])
        event = {
            "type": "opened",
            "tokens": [*opened.prompt, *self._reply.totals.tokens[:committed]],
            "prompt_length": len(opened.prompt),
            "images": [[image.start, image.end] for image in opened.images],
            "end_position": opened.end_position,
            "vocabulary_size": opened.model.vocabulary_size,
            "step_s": opened.step_s,
        }
        return json_line(event)
