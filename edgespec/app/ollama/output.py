"""Turns the engine's chunks into Ollama's response objects: one in all, or a line of JSON for each chunk."""

import asyncio
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from edgespec.app.exchange import JSON_LINES, Json, Write, json_line
from edgespec.app.failure import Failure
from edgespec.app.logprobs import format_logprobs
from edgespec.core.engine import Chunk, EngineReply, Totals
from edgespec.core.messages import Open
from edgespec.core.prompt import ToolCall


def format_failure(failure: Failure) -> Json:
    return {"error": failure.message}


class Generation:
    """An `Exchange` for /api/chat, or for /api/generate if not `chat`."""

    def __init__(self, requests: list[Open], *, chat: bool, stream: bool) -> None:
        self.requests = requests
        self.stream_format = JSON_LINES if stream else None
        self._chat = chat
        self._began_at = time.monotonic()

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        (reply,) = replies
        chunks = [chunk async for chunk in reply]
        content = await asyncio.to_thread(_format_chunks, reply.totals.model, chunks, chat=self._chat)
        return content | self._format_end(reply.totals)

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        (reply,) = replies
        async for chunk in reply:
            if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs:
                await write(json_line(_format_chunks(reply.totals.model, [chunk], chat=self._chat)))
        await write(json_line(_format_chunks(reply.totals.model, [], chat=self._chat) | self._format_end(reply.totals)))

    def format_stream_failure(self, failure: Failure) -> str:
        return json_line(format_failure(failure))

    def _format_end(self, totals: Totals) -> Json:
        total_s = time.monotonic() - self._began_at
        return {
            "done": True,
            # Ollama has no reason of its own for a reply that calls tools.
            "done_reason": "length" if totals.finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(total_s),
            "load_duration": 0,
            "prompt_eval_count": totals.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(totals.ttft_s),
            "eval_count": len(totals.tokens),
            "eval_duration": _nanoseconds(total_s - totals.ttft_s),
        }


class LoadRequest(Generation):
    """An `Exchange` with no reply. The model is always loaded, so the answer comes at once."""

    def __init__(self, model: str, *, chat: bool) -> None:
        super().__init__([], chat=chat, stream=False)
        self._model = model

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        return _format_chunks(self._model, [], chat=self._chat) | {"done": True, "done_reason": "load"}


def _format_chunks(model: str, chunks: Sequence[Chunk], *, chat: bool) -> Json:
    text = "".join(chunk.text for chunk in chunks)
    content: Json = {"role": "assistant", "content": text} if chat else {"response": text}
    if thinking := "".join(chunk.reasoning for chunk in chunks):
        content["thinking"] = thinking
    if calls := [call for chunk in chunks for call in chunk.tool_calls]:
        content["tool_calls"] = [_format_tool_call(index, call) for index, call in enumerate(calls)]

    response: Json = {"model": model, "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), "done": False}
    response |= {"message": content} if chat else content
    if logprobs := [entry for chunk in chunks for entry in chunk.logprobs]:
        response["logprobs"] = format_logprobs(logprobs)
    return response


def _format_tool_call(index: int, call: ToolCall) -> Json:
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
