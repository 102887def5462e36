"""Turns the engine's chunks into Anthropic's message, whole or as a stream of events."""

import json
import secrets
from collections.abc import Sequence

from edgespec.app.exchange import SERVER_SENT_EVENTS, Json, Write, server_sent_event
from edgespec.app.failure import Failure
from edgespec.core.engine import EngineReply, Totals
from edgespec.core.messages import Open
from edgespec.core.prompt import ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# Anthropic signs its thinking, and some clients drop a block that has no signature. This one is never checked.
_SIGNATURE = "unsigned"


def format_failure(failure: Failure) -> Json:
    kind = _ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


class MessageExchange:
    """An `Exchange` for one message. `context` is the most tokens in a prompt and its reply, if that is known.

    Some models think even when told not to. Unless `shows_thinking`, that is left out, since a client that has not
    asked for thinking takes the first block for the answer.
    """

    def __init__(self, request: Open, *, stream: bool, shows_thinking: bool, context: int | None) -> None:
        self.requests = [request]
        self.stream_format = SERVER_SENT_EVENTS if stream else None
        self._shows_thinking = shows_thinking
        self._context = context

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        (reply,) = replies
        async for _ in reply:
            pass
        totals = reply.totals
        blocks = []
        if totals.reasoning and self._shows_thinking:
            blocks.append({"type": "thinking", "thinking": totals.reasoning, "signature": _SIGNATURE})
        if totals.text:
            blocks.append({"type": "text", "text": totals.text})
        blocks += [_tool_use_block(call, json.loads(call.arguments)) for call in totals.tool_calls]
        return _empty_message(totals) | {"content": blocks, "usage": _format_usage(totals)} | self._format_stop(totals)

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        (reply,) = replies
        await write(_event("message_start", message=_empty_message(reply.totals)))
        blocks = _BlockWriter(write)
        async for chunk in reply:
            if chunk.reasoning and self._shows_thinking:
                await blocks.add_text("thinking", chunk.reasoning)
            if chunk.text:
                await blocks.add_text("text", chunk.text)
            for call in chunk.tool_calls:
                await blocks.add_tool_call(call)
        await blocks.stop_block()
        await write(_event("message_delta", delta=self._format_stop(reply.totals), usage=_format_usage(reply.totals)))
        await write(_event("message_stop"))

    def format_stream_failure(self, failure: Failure) -> str:
        return server_sent_event(format_failure(failure), "error")

    def _format_stop(self, totals: Totals) -> Json:
        if totals.finish_reason == "length":
            is_full = self._context and totals.prompt_tokens + len(totals.tokens) >= self._context
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
        if totals.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if totals.stop else "end_turn", "stop_sequence": totals.stop}


class _BlockWriter:
    """Writes the content blocks of a stream. Each has a start, its deltas and a stop, and only one is open at once."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._index = 0
        # This is None between blocks.
        self._open_type: str | None = None

    async def add_text(self, kind: str, text: str) -> None:
        """`kind` is "text" or "thinking". It names the type of the block, and also the field that holds the text."""
        if self._open_type != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            await self._start_block({"type": kind, kind: ""} | signature)
        await self._write_delta({"type": f"{kind}_delta", kind: text})

    async def add_tool_call(self, call: ToolCall) -> None:
        await self._start_block(_tool_use_block(call, {}))
        await self._write_delta({"type": "input_json_delta", "partial_json": call.arguments})

    async def stop_block(self) -> None:
        if not self._open_type:
            return
        if self._open_type == "thinking":
            await self._write_delta({"type": "signature_delta", "signature": _SIGNATURE})
        await self._write(_event("content_block_stop", index=self._index))
        self._index += 1
        self._open_type = None

    async def _start_block(self, block: Json) -> None:
        await self.stop_block()
        self._open_type = block["type"]
        await self._write(_event("content_block_start", index=self._index, content_block=block))

    async def _write_delta(self, delta: Json) -> None:
        await self._write(_event("content_block_delta", index=self._index, delta=delta))


def _empty_message(totals: Totals) -> Json:
    """How much of the prompt was cached is not known until the first token, so a stream corrects `usage` at its end."""
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": totals.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": totals.prompt_tokens, "output_tokens": 0},
    }


def _format_usage(totals: Totals) -> Json:
    """In this API the three counts of input add up to the prompt."""
    return {
        "input_tokens": totals.prompt_tokens - totals.cached_tokens,
        "cache_read_input_tokens": totals.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(totals.tokens),
    }


def _tool_use_block(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _event(kind: str, **fields: object) -> str:
    return server_sent_event({"type": kind} | fields, kind)
