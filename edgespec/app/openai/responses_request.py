"""Parses a request to the Responses API into an `Open` request. Nothing is stored, so `input` is the whole chat."""

import json
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from edgespec.app.body_fields import read_flag, read_limit, read_object, read_objects, read_text, read_whole_number
from edgespec.app.exchange import Json
from edgespec.app.openai.common_request import (
    read_common_settings,
    read_content,
    read_schema_settings,
    refuse_unsupported_fields,
)
from edgespec.core.content import read_part
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import Open
from edgespec.core.prompt import (
    MAX_MESSAGES,
    MAX_SCHEMA_BYTES,
    TextPart,
    assistant_image_error,
    check_json_object,
    check_prompt_size,
)
from edgespec.core.reply_settings import make_request, mend_text

# Each field that needs a server which stores things, and what to do instead.
_STATEFUL_FIELDS = {
    "previous_response_id": "send the whole chat as input",
    "conversation": "send the whole chat as input",
    "background": "leave it out, and wait for the response or stream it",
    "prompt": "send its text as instructions or input",
}
# One message of the assistant's may take several items: its thinking, its text and its calls.
_MAX_ITEMS = 4 * MAX_MESSAGES
_MAX_ECHOED_LENGTH = 2 * MAX_SCHEMA_BYTES


@dataclass(frozen=True)
class ResponsesRequest:
    reply: Open
    stream: bool
    # Whether the thinking goes in a reasoning item's `summary`, and not in its `content`.
    wants_summary: bool
    # The settings that a response object repeats.
    echoed_fields: Json


def read_responses_request(body: Json) -> ResponsesRequest:
    """Parses the body of /v1/responses. May raise a UsageError."""
    for name, next_step in _STATEFUL_FIELDS.items():
        if body.get(name):
            raise UsageError(f"{name} is not supported, since edgespec stores nothing between requests; {next_step}")
    if body.get("prefill_only"):
        raise UsageError("prefill_only is not part of this API; send the same chat to /v1/chat/completions")
    refuse_unsupported_fields(body)
    text_format = read_object(read_object(body, "text"), "format") or {"type": "text"}
    settings = read_common_settings(body) | read_schema_settings("text.format", text_format)
    settings |= {
        "max_tokens": read_limit(body.get("max_output_tokens")),
        "logprobs": _read_logprobs(body),
        "tools": _read_tools(read_objects(body, "tools")),
        "tool_choice": _read_tool_choice(body.get("tool_choice")),
    }
    reply = make_request(_read_messages(body), settings)
    return ResponsesRequest(
        reply=reply,
        stream=read_flag(body, "stream"),
        wants_summary=bool(read_object(body, "reasoning").get("summary")),
        echoed_fields=_echo_settings(body, reply, text_format),
    )


def _read_logprobs(body: Json) -> Any:
    include = body.get("include")
    if isinstance(include, list) and "message.output_text.logprobs" in include:
        return read_whole_number(body.get("top_logprobs", 0))
    return None


def _read_tools(tools: list[Json]) -> list[Json]:
    """Returns the tools in the shape of a chat completion's."""
    for tool in tools:
        if tool.get("type") != "function":
            raise UsageError(f"a tool of type {tool.get('type')!r:.40} is not supported; give function tools only")
        if "name" not in tool:
            raise UsageError('a function tool has no name; give {"type": "function", "name": ..., "parameters": ...}')
    return [{"type": "function", "function": tool} for tool in tools]


def _read_tool_choice(tool_choice: Any) -> Any:
    match tool_choice:
        case None | str():
            return tool_choice
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    raise UsageError(
        f"the tool_choice {tool_choice!r:.60} is not supported; give auto, none, required, or a function by its name"
    )


def _read_messages(body: Json) -> list[Json]:
    """Returns the instructions and the input as the messages of a chat."""
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise UsageError("input is missing or malformed; give a string, or a list of items such as messages")
    check_prompt_size(len(items), _MAX_ITEMS, "items")
    messages: list[Json] = []
    if instructions := read_text(body, "instructions"):
        messages.append({"role": "system", "content": instructions})
    for role, group in groupby(filter(None, map(_read_item, items)), key=itemgetter("role")):
        neighbours = list(group)
        messages += [_join_turn(neighbours)] if role == "assistant" else neighbours
    if not messages:
        raise UsageError("input has no message; give one")
    return messages


def _read_item(item: Json) -> Json | None:
    """Returns a message, or a piece of an assistant's turn for `_join_turn`, or None if the item has nothing to say."""
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    match kind:
        case "message" if item.get("role") == "assistant":
            return {"role": "assistant", "parts": _read_parts(item.get("content"))}
        case "message":
            return {"role": item.get("role"), "content": read_content(item.get("content"))}
        case "reasoning":
            # Another server's item may have only `encrypted_content`, which no one else can read.
            thinking = _read_parts(item.get("content") or item.get("summary"))
            return {"role": "assistant", "thinking": thinking} if thinking else None
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            return {"role": "assistant", "call": {"id": item.get("call_id"), "function": function}}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": read_content(item.get("output"))}
        case "item_reference" if str(item.get("id")).startswith("rs_"):
            # This names a reasoning item, and a chat is whole without its past thinking.
            return None
        case "item_reference":
            raise UsageError(
                "an item_reference is not supported, since edgespec stores nothing between requests; "
                "set store to false in the client, so that it sends the items themselves"
            )
    raise UsageError(
        f"an input item of type {kind!r:.40} is not supported; "
        "send messages, reasoning, function_call and function_call_output"
    )


def _read_parts(content: Any) -> tuple[TextPart, ...]:
    """Empty parts are left out, since each would add a line break to the turn."""
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    texts = [part for part in map(read_part, parts) if isinstance(part, TextPart)]
    if len(texts) < len(parts):
        raise assistant_image_error()
    return tuple(part for part in texts if part.text)


def _join_turn(pieces: list[Json]) -> Json:
    """A chat template wants the thinking, the text and the calls of one turn in one message."""
    return {
        "role": "assistant",
        "content": tuple(part for piece in pieces for part in piece.get("parts", ())) or "",
        "reasoning_content": "\n\n".join(part.text for piece in pieces for part in piece.get("thinking", ())),
        "tool_calls": [piece["call"] for piece in pieces if "call" in piece],
    }


def _echo_settings(body: Json, reply: Open, text_format: Json) -> Json:
    tools = [{"type": "function", **tool._asdict(), "parameters": json.loads(tool.parameters)} for tool in reply.tools]
    return {
        "instructions": mend_text(read_text(body, "instructions")) or None,
        "max_output_tokens": reply.max_tokens,
        "metadata": _echo_object("metadata", read_object(body, "metadata")),
        "parallel_tool_calls": read_flag(body, "parallel_tool_calls", default=True),
        "previous_response_id": None,
        "reasoning": _echo_object("reasoning", read_object(body, "reasoning")),
        "store": False,
        "temperature": reply.sampling.temperature,
        "text": {"format": _echo_object("text.format", text_format)},
        "tool_choice": {"type": "function", "name": reply.only_tool} if reply.only_tool else reply.tool_choice,
        "tools": tools,
        "top_p": reply.sampling.top_p,
        "truncation": "disabled",
    }


def _echo_object(name: str, value: Json) -> Json:
    """The event loop encodes this value for the response, so it must be small, and valid JSON."""
    text = mend_text(json.dumps(value, ensure_ascii=False))
    check_range(f"the length of {name}", len(text), 0, _MAX_ECHOED_LENGTH)
    check_json_object(name, text)
    return dict(json.loads(text))
