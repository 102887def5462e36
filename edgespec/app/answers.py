"""Runs a request's choices, and shapes them as OpenAI does."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from edgespec.app.requests import Asked
from edgespec.core.messages import Logprob, Logprobs
from edgespec.device.client import AsyncClient, AsyncReply, Chunk

Json = dict[str, Any]


async def answer(client: AsyncClient, asked: Asked, emit: Callable[[Json], Awaitable[None]]) -> None:
    """Emits a chunk for each commit if the request is streamed, and otherwise one whole object."""
    kind = f"chat.completion{'.chunk' * asked.stream}" if asked.chat else "text_completion"
    head = {"id": f"{'chat' * asked.chat}cmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
    replies = [client._generate(asked.prompt, settings, asked.user) for settings in asked.settings]

    async def follow(index: int, reply: AsyncReply) -> Json:
        chunks: list[Chunk] = []
        offset = 0
        async for chunk in reply:
            chunks.append(chunk)
            if asked.stream:
                # The totals may have run ahead of this chunk.
                choice = _choice(asked, index, [chunk], offset, first=len(chunks) == 1)
                await emit(head | {"choices": [choice]} | _source(reply, chunk if asked.details else None))
                offset += sum(len(_token(each.chosen)) for each in chunk.logprobs)
        choice = _choice(asked, index, [] if asked.stream else chunks, offset, first=not asked.stream)
        choice["finish_reason"] = reply.totals.finish_reason
        if asked.stream:
            await emit(head | {"choices": [choice]} | _source(reply))
        return choice

    tasks = [asyncio.create_task(follow(*each)) for each in enumerate(replies)]
    try:
        choices = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    read, written = replies[0].totals.prompt_tokens, sum(len(reply.totals.tokens) for reply in replies)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if asked.stream_usage or not asked.stream:
        source = _source(max(replies, key=lambda reply: reply.totals.alone))
        await emit(head | {"choices": [] if asked.stream else choices, "usage": usage} | source)


def _choice(asked: Asked, index: int, chunks: Sequence[Chunk], offset: int, *, first: bool) -> Json:
    text, logprobs = "".join(chunk.text for chunk in chunks), [each for chunk in chunks for each in chunk.logprobs]
    choice: Json = {"index": index, "finish_reason": None, "logprobs": None}
    if logprobs:
        choice["logprobs"] = _chat_logprobs(logprobs) if asked.chat else _text_logprobs(logprobs, offset)
    if not asked.chat:
        return choice | {"text": text}
    message: Json = ({"role": "assistant"} if first else {}) | ({"content": text} if chunks else {})
    if reasoning := "".join(chunk.reasoning for chunk in chunks):
        message["reasoning_content"] = reasoning
    if calls := [call for chunk in chunks for call in chunk.tool_calls]:
        message["content"] = text or None
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            | ({"index": place} if asked.stream else {})
            for place, (id_, name, arguments) in enumerate(calls)
        ]
    return choice | {"delta" if asked.stream else "message": message}


def _token(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def _chat_logprobs(logprobs: list[Logprobs]) -> Json:
    def shaped(entry: Logprob) -> Json:
        return {"token": _token(entry), "logprob": entry.logprob, "bytes": list(entry.piece)}

    return {"content": [shaped(chosen) | {"top_logprobs": list(map(shaped, top))} for chosen, top in logprobs]}


def _text_logprobs(logprobs: list[Logprobs], offset: int) -> Json:
    columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for chosen, top in logprobs:
        row = _token(chosen), chosen.logprob, {_token(each): each.logprob for each in (*top, chosen)}, offset
        for column, value in zip(columns.values(), row, strict=True):
            column.append(value)
        offset += len(row[0])
    return columns


def _source(reply: AsyncReply, detailed: Chunk | None = None) -> Json:
    """Whose text it is, and if asked for, how it came."""
    totals = reply.totals
    ours: Json = {"alone": True} if totals.alone else {}
    if detailed:
        shown = ("accepted", "ttft_s", "tokens_per_s", "rtt_s", "uplink_bytes", "downlink_bytes", "energy_j")
        ours |= {"accepted_text": detailed.accepted_text, "tokens": len(totals.tokens)}
        ours |= {name: getattr(totals, name) for name in shown}
    return {"model": totals.model} | ({"edgespec": ours} if ours else {})
