"""Turns the engine's chunks into a chat completion or a text completion, streamed or whole."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

from edgespec.app.exchange import SERVER_SENT_EVENTS, Json, Write, server_sent_event
from edgespec.app.failure import Failure
from edgespec.app.logprobs import format_logprobs, token_text
from edgespec.app.openai.common_output import format_source
from edgespec.app.openai.completion_request import CompletionRequest
from edgespec.app.openai.error_format import format_failure
from edgespec.core.engine import Chunk, EngineReply, Totals
from edgespec.core.messages import Logprobs
from edgespec.core.prompt import ToolCall

Emit = Callable[[Json], Awaitable[None]]
_T = TypeVar("_T")

_DONE = "data: [DONE]\n\n"
# The fields of `Totals` that a client gets if it asks for details.
_DETAILS = ("accepted", "ttft_s", "tokens_per_s", "rtt_s", "uplink_bytes", "downlink_bytes", "energy_j")


class CompletionExchange:
    """An `Exchange` for one request, which has a reply for each of its choices."""

    def __init__(self, request: CompletionRequest) -> None:
        self.requests = request.choices
        self.stream_format = SERVER_SENT_EVENTS if request.stream else None
        self._request = request
        self._header = _make_header(request)

    async def stream(self, replies: Sequence[EngineReply], write: Write) -> None:
        """Writes an event for each chunk, one for the end of each choice, and then the usage if it was asked for."""

        async def emit(event: Json) -> None:
            await write(server_sent_event(event))

        await _gather(self._stream_choice(index, reply, emit) for index, reply in enumerate(replies))
        if self._request.include_usage:
            await emit(self._with_usage([], replies))
        await write(_DONE)

    async def collect(self, replies: Sequence[EngineReply]) -> Json:
        all_chunks = await _gather(map(_read_all, replies))
        choices = []
        for index, (reply, chunks) in enumerate(zip(replies, all_chunks, strict=True)):
            choice = await asyncio.to_thread(self._format_choice, index, chunks, is_first=True)
            choice["finish_reason"] = reply.totals.finish_reason
            choices.append(choice)
        return self._with_usage(choices, replies)

    def format_stream_failure(self, failure: Failure) -> str:
        return server_sent_event(format_failure(failure)) + _DONE

    async def _stream_choice(self, index: int, reply: EngineReply, emit: Emit) -> None:
        is_first = True
        text_offset = 0
        call_indexes = count()
        async for chunk in reply:
            # The totals may be ahead of this chunk, so their finish reason goes in an event of its own, below.
            choice = self._format_choice(index, [chunk], is_first=is_first, text_offset=text_offset)
            for call in choice.get("delta", {}).get("tool_calls", ()):
                call["index"] = next(call_indexes)
            details = _format_details(reply.totals, chunk) if self._request.include_details else {}
            await emit(self._header | {"choices": [choice]} | format_source(reply.totals, details))
            is_first = False
            text_offset += sum(len(token_text(logprobs.chosen)) for logprobs in chunk.logprobs)
        choice = self._format_choice(index, [], is_first=False)
        choice["finish_reason"] = reply.totals.finish_reason
        await emit(self._header | {"choices": [choice]} | format_source(reply.totals, {}))

    def _with_usage(self, choices: list[Json], replies: Sequence[EngineReply]) -> Json:
        all_totals = [reply.totals for reply in replies]
        usage = _format_usage(all_totals, self._request.choices_per_prompt)
        # If the draft model generated any of the choices alone, the whole response says so.
        source = next((totals for totals in all_totals if totals.alone), all_totals[0])
        return self._header | {"choices": choices, "usage": usage} | format_source(source, {})

    def _format_choice(self, index: int, chunks: Sequence[Chunk], *, is_first: bool, text_offset: int = 0) -> Json:
        choice: Json = {"index": index, "finish_reason": None, "logprobs": None}
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs]
        if self._request.chat:
            if logprobs:
                choice["logprobs"] = {"content": format_logprobs(logprobs)}
            key = "delta" if self._request.stream else "message"
            choice[key] = _format_message(chunks, with_role=is_first)
        else:
            if logprobs:
                choice["logprobs"] = _format_text_logprobs(logprobs, text_offset)
            choice["text"] = "".join(chunk.text for chunk in chunks)
        return choice


async def _read_all(reply: EngineReply) -> list[Chunk]:
    return [chunk async for chunk in reply]


async def _gather(readers: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Reads the replies concurrently. If one reader fails, or the caller is cancelled, all of them are cancelled."""
    tasks = [asyncio.create_task(reader) for reader in readers]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _make_header(request: CompletionRequest) -> Json:
    """Returns the fields that every event of one response repeats."""
    if request.chat:
        id_prefix = "chatcmpl"
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        kind = "text_completion"
    return {"id": f"{id_prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}


def _format_usage(all_totals: list[Totals], choices_per_prompt: int) -> Json:
    """Each prompt counts once, however many choices it has."""
    prompt_tokens = 0
    cached_tokens = 0
    for start in range(0, len(all_totals), choices_per_prompt):
        choices = all_totals[start : start + choices_per_prompt]
        prompt_tokens += choices[0].prompt_tokens
        # One choice prefills the prompt, and the others then find it in the cache.
        cached_tokens += min(totals.cached_tokens for totals in choices)
    completion_tokens = sum(len(totals.tokens) for totals in all_totals)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def _format_message(chunks: Sequence[Chunk], *, with_role: bool) -> Json:
    message: Json = {"role": "assistant"} if with_role else {}
    text = "".join(chunk.text for chunk in chunks)
    if chunks:
        message["content"] = text
    if reasoning := "".join(chunk.reasoning for chunk in chunks):
        # Some clients know only vLLM's name for the thinking, and some only llama-server's.
        message["reasoning"] = reasoning
        message["reasoning_content"] = reasoning
    if calls := [call for chunk in chunks for call in chunk.tool_calls]:
        message["content"] = text if text else None
        message["tool_calls"] = [_format_tool_call(call) for call in calls]
    return message


def _format_tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _format_text_logprobs(logprobs: list[Logprobs], text_offset: int) -> Json:
    """`text_offset` is where the first of these tokens starts in the reply's text."""
    columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for chosen, top in logprobs:
        text = token_text(chosen)
        columns["tokens"].append(text)
        columns["token_logprobs"].append(chosen.logprob)
        columns["top_logprobs"].append({token_text(entry): entry.logprob for entry in (*top, chosen)})
        columns["text_offset"].append(text_offset)
        text_offset += len(text)
    return columns


def _format_details(totals: Totals, chunk: Chunk) -> Json:
    details: Json = {"accepted_text": chunk.accepted_text, "tokens": len(totals.tokens)}
    return details | {name: getattr(totals, name) for name in _DETAILS}
