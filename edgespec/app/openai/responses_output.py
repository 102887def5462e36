"""Turns the engine's chunks into a response object of the Responses API, and into the events that build it up.

A response's output is a list of items: the thinking, the message, and then one for each function call. A stream is

    response.created, response.in_progress
    for each item:  response.output_item.added, the events of its text or arguments, response.output_item.done
    response.completed, response.incomplete or response.failed

A response that is not streamed is built in the same way, and its events are dropped.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from edgespec.app.exchange import SERVER_SENT_EVENTS, Json, Write, server_sent_event
from edgespec.app.failure import Failure
from edgespec.app.logprobs import format_logprobs
from edgespec.app.openai.common_output import format_source
from edgespec.app.openai.error_format import format_failure
from edgespec.app.openai.responses_request import ResponsesRequest
from edgespec.core.engine import Chunk, EngineReply, Totals
from edgespec.core.errors import SERVER_FAULT
from edgespec.core.prompt import ToolCall

# Takes an event's type and its other fields.
Emit = Callable[[str, Json], None]


class _TextKind(NamedTuple):
    """The names that differ among the three kinds of streamed text."""

    part_type: str
    # The item's field that lists its parts.
    parts_field: str
    part_event: str
    text_event: str


_ANSWER = _TextKind("output_text", "content", "response.content_part", "response.output_text")
_THINKING = _TextKind("reasoning_text", "content", "response.content_part", "response.reasoning_text")
_SUMMARY = _TextKind("summary_text", "summary", "response.reasoning_summary_part", "response.reasoning_summary_text")


class ResponsesExchange:
    """An `Exchange` for one request, which has one reply."""

    def __init__(self, request: ResponsesRequest) -> None:
        self.requests = [request.reply]
        self.stream_format = SERVER_SENT_EVENTS if request.stream else None
        self._header = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._header |= request.echoed_fields
        self._output = _Output(self._emit, _SUMMARY if request.wants_summary else _THINKING)
        self._totals = Totals(request.reply.sampling.seed)
        self._sequence_numbers = count()
        self._unsent_events: list[str] = []

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        (reply,) = replies
        self._totals = reply.totals
        async for chunk in reply:
            self._output.add(chunk)
        return self._finish()

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        (reply,) = replies
        self._totals = reply.totals
        for event_type in ("response.created", "response.in_progress"):
            self._emit(event_type, {"response": self._format_response("in_progress")})
        await write(self._take_events())
        async for chunk in reply:
            self._output.add(chunk)
            if self._unsent_events:
                await write(self._take_events())
        await asyncio.to_thread(self._emit_last_events)
        await write(self._take_events())

    def format_stream_failure(self, failure: Failure) -> str:
        error = format_failure(failure)["error"]
        # OpenAI's reference puts these fields in the event itself, but its Python client raises only for `error`.
        self._emit("error", {"code": error["code"], "message": error["message"], "param": None, "error": error})
        response = self._format_response("failed")
        response["error"] = {"code": error["code"] or SERVER_FAULT, "message": error["message"]}
        self._emit("response.failed", {"response": response})
        return self._take_events()

    def _emit_last_events(self) -> None:
        response = self._finish()
        self._emit(f"response.{response['status']}", {"response": response})

    def _finish(self) -> Json:
        status = "incomplete" if self._totals.finish_reason == "length" else "completed"
        self._output.finish(status)
        return self._format_response(status) | {"usage": self._format_usage()}

    def _format_response(self, status: str) -> Json:
        state = {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output.finished_items,
            "usage": None,
        }
        return self._header | format_source(self._totals, {}) | state

    def _format_usage(self) -> Json:
        totals = self._totals
        return {
            "input_tokens": totals.prompt_tokens,
            # OpenAI counts the writes that it charges for. Its clients demand the field.
            "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(totals.tokens),
            "output_tokens_details": {"reasoning_tokens": self._output.reasoning_tokens},
            "total_tokens": totals.prompt_tokens + len(totals.tokens),
        }

    def _emit(self, event_type: str, fields: Json) -> None:
        if self.stream_format:
            event = {"type": event_type, "sequence_number": next(self._sequence_numbers)} | fields
            self._unsent_events.append(server_sent_event(event, event_type))

    def _take_events(self) -> str:
        events = "".join(self._unsent_events)
        self._unsent_events.clear()
        return events


@dataclass
class _TextItem:
    """A message or a reasoning item whose text is still coming. It has a single part."""

    kind: _TextKind
    id: str
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)

    def format_part(self) -> Json:
        part: Json = {"type": self.kind.part_type, "text": self.text}
        if self.kind is _ANSWER:
            part |= {"annotations": [], "logprobs": self.logprobs}
        return part

    def format_item(self, status: str, parts: list[Json]) -> Json:
        item: Json = {"id": self.id, "status": status}
        if self.kind is _ANSWER:
            item |= {"type": "message", "role": "assistant"}
        else:
            item |= {"type": "reasoning", "summary": []}
        return item | {self.kind.parts_field: parts}


class _Output:
    """Builds a response's items from a reply's chunks, and emits the events of each."""

    def __init__(self, emit: Emit, thinking_kind: _TextKind) -> None:
        self.finished_items: list[Json] = []
        # The tokens up to the end of the last chunk that had thinking.
        self.reasoning_tokens = 0
        self._emit = emit
        self._thinking_kind = thinking_kind
        self._open_item: _TextItem | None = None
        self._tokens = 0
        # A token's text may come in a later chunk, as when it has only a part of a character.
        self._unsent_logprobs: list[Json] = []

    def add(self, chunk: Chunk) -> None:
        self._tokens += len(chunk.tokens)
        self._unsent_logprobs += format_logprobs(chunk.logprobs)
        if chunk.reasoning:
            self.reasoning_tokens = self._tokens
            self._add_text(self._thinking_kind, chunk.reasoning)
        if chunk.text:
            self._add_text(_ANSWER, chunk.text)
        if chunk.reasoning or chunk.text:
            self._unsent_logprobs = []
        for call in chunk.tool_calls:
            self._close_text("completed")
            self._add_call(call)

    def finish(self, status: str) -> None:
        """A reply with no output at all gets an empty message, since clients expect an item."""
        if not (self._open_item or self.finished_items):
            self._open_text(_ANSWER)
        self._close_text(status)

    def _add_text(self, kind: _TextKind, text: str) -> None:
        item = self._open_item
        if not (item and item.kind is kind):
            self._close_text("completed")
            item = self._open_text(kind)
        item.text += text
        fields: Json = {"delta": text}
        if kind is _ANSWER:
            item.logprobs += self._unsent_logprobs
            fields["logprobs"] = self._unsent_logprobs
        self._emit_for_part(item, f"{kind.text_event}.delta", fields)

    def _open_text(self, kind: _TextKind) -> _TextItem:
        item = _TextItem(kind, _new_id("msg" if kind is _ANSWER else "rs"))
        self._open_item = item
        self._emit_for_item("response.output_item.added", {"item": item.format_item("in_progress", [])})
        self._emit_for_part(item, f"{kind.part_event}.added", {"part": item.format_part()})
        return item

    def _close_text(self, status: str) -> None:
        item = self._open_item
        if not item:
            return
        self._open_item = None
        fields: Json = {"text": item.text}
        if item.kind is _ANSWER:
            fields["logprobs"] = item.logprobs
        self._emit_for_part(item, f"{item.kind.text_event}.done", fields)
        self._emit_for_part(item, f"{item.kind.part_event}.done", {"part": item.format_part()})
        self._finish_item(item.format_item(status, [item.format_part()]))

    def _add_call(self, call: ToolCall) -> None:
        """The engine gives a call only when it is whole, so one delta has all of its arguments."""
        item_id = _new_id("fc")
        item = {"id": item_id, "type": "function_call", "call_id": call.id, "name": call.name}
        self._emit_for_item("response.output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}})
        self._emit_for_item("response.function_call_arguments.delta", {"item_id": item_id, "delta": call.arguments})
        self._emit_for_item(
            "response.function_call_arguments.done",
            {"item_id": item_id, "name": call.name, "arguments": call.arguments},
        )
        self._finish_item(item | {"status": "completed", "arguments": call.arguments})

    def _finish_item(self, item: Json) -> None:
        self._emit_for_item("response.output_item.done", {"item": item})
        self.finished_items.append(item)

    def _emit_for_item(self, event_type: str, fields: Json) -> None:
        self._emit(event_type, {"output_index": len(self.finished_items)} | fields)

    def _emit_for_part(self, item: _TextItem, event_type: str, fields: Json) -> None:
        self._emit_for_item(event_type, {"item_id": item.id, f"{item.kind.parts_field}_index": 0} | fields)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
