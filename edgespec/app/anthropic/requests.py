"""Parses the body of Anthropic's /v1/messages into an `Open` request.

A known field that would change the reply is either honoured or refused by name. Any other field is ignored, which
includes `cache_control`, since the prefix cache is always on.

Anthropic's chat is a series of turns, each a list of content blocks, and a tool's result is a block in the user's turn.
Chat templates expect OpenAI's messages, in which each result is a message of its own.
"""

import re
from itertools import groupby

from edgespec.app.assistant_prefill import make_chat_request
from edgespec.app.body_fields import (
    malformed,
    read_flag,
    read_limit,
    read_object,
    read_objects,
    read_stops,
    read_text,
    refuse_fields,
    unsupported,
)
from edgespec.app.exchange import Json
from edgespec.core.content import GivenPart, image_url_error, read_base64_image
from edgespec.core.errors import UsageError, check_choice
from edgespec.core.messages import Open
from edgespec.core.prompt import TextPart

# The types of block that each role's turn may have. Redacted thinking is encrypted, so it is taken and left out.
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
# Claude Code starts its system prompt with this line. It is not for the model, and it varies, which would defeat the
# prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


def read_request(body: Json) -> Open:
    refuse_fields(body, ("mcp_servers", "container"))
    settings = {
        "temperature": body.get("temperature"),
        "top_p": body.get("top_p"),
        "top_k": read_limit(body.get("top_k")),
        "max_tokens": read_limit(body.get("max_tokens")),
        "stop": read_stops(body.get("stop_sequences")),
        "json_schema": _read_schema(body),
        "thinking": wants_thinking(body),
        "tools": [_read_tool(tool) for tool in read_objects(body, "tools")],
    }
    settings |= _read_tool_choice(read_object(body, "tool_choice"))
    return make_chat_request(_read_messages(body), settings)


def wants_thinking(body: Json) -> bool:
    """Unlike in the other APIs, thinking is off unless the request asks for it."""
    return read_text(read_object(body, "thinking"), "type") not in ("", "disabled")


def _read_schema(body: Json) -> Json | None:
    """`output_format` is the older place for the same object."""
    output_format = read_object(read_object(body, "output_config"), "format") or read_object(body, "output_format")
    match output_format:
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    if output_format:
        raise malformed("the output's format", output_format, "the type json_schema, with a schema")
    return None


def _read_tool(tool: Json) -> Json:
    """Any other type is a tool that Anthropic runs, or whose schema only its own models know."""
    kind = read_text(tool, "type")
    if kind not in ("", "custom"):
        raise unsupported(f"the tool of type {kind[:60]!r}")
    function = {
        "name": tool.get("name"),
        "description": read_text(tool, "description"),
        "parameters": tool.get("input_schema"),
        "strict": read_flag(tool, "strict"),
    }
    return {"type": "function", "function": function}


def _read_tool_choice(choice: Json) -> Json:
    settings: Json = {"parallel_tool_calls": not read_flag(choice, "disable_parallel_tool_use")}
    match choice.get("type", "auto"):
        case "auto" | "none" as kind:
            return settings | {"tool_choice": kind}
        case "any":
            return settings | {"tool_choice": "required"}
        case "tool" if name := read_text(choice, "name"):
            return settings | {"tool_choice": {"function": {"name": name}}}
    raise malformed("tool_choice", choice, "the type auto, any or none, or the type tool with a name")


def _read_messages(body: Json) -> list[Json]:
    turns = read_objects(body, "messages")
    if not turns:
        raise UsageError("messages is missing or empty; give a list of objects with role and content")
    messages: list[Json] = []
    system = _BILLING_HEADER.sub("", _join_text(_read_blocks(body, "system", ("text",))))
    if system:
        messages.append({"role": "system", "content": system})
    # Consecutive turns of one role count as one.
    for role, same_role in groupby(turns, key=lambda turn: read_text(turn, "role")):
        check_choice("a message's role", role, tuple(_BLOCK_TYPES))
        blocks = [block for turn in same_role for block in _read_blocks(turn, "content", _BLOCK_TYPES[role])]
        if role == "assistant":
            messages.append(_read_assistant_turn(blocks))
            continue
        results = [_read_tool_result(block) for block in _of_type(blocks, "tool_result")]
        messages += results
        content = _read_content(blocks)
        if content or not results:
            messages.append({"role": role, "content": content})
    return messages


def _read_assistant_turn(blocks: list[Json]) -> Json:
    return {
        "role": "assistant",
        "content": _join_text(blocks),
        "reasoning_content": _join_text(blocks, "thinking"),
        "tool_calls": [_read_tool_use(block) for block in _of_type(blocks, "tool_use")],
    }


def _read_tool_use(block: Json) -> Json:
    function = {"name": read_text(block, "name"), "arguments": block.get("input") or {}}
    return {"id": read_text(block, "id"), "function": function}


def _read_tool_result(block: Json) -> Json:
    content = _read_content(_read_blocks(block, "content", ("text", "image")))
    # Chat templates have no flag for a failed call, so the text has to say it.
    if read_flag(block, "is_error"):
        content = f"Error: {content}" if isinstance(content, str) else (TextPart("Error:"), *content)
    return {"role": "tool", "content": content, "tool_call_id": read_text(block, "tool_use_id")}


def _read_content(blocks: list[Json]) -> str | tuple[GivenPart, ...]:
    if not _of_type(blocks, "image"):
        return _join_text(blocks)
    return tuple(_read_part(block) for block in blocks if block["type"] in ("text", "image"))


def _read_part(block: Json) -> GivenPart:
    if block["type"] == "text":
        return TextPart(read_text(block, "text"))
    source = read_object(block, "source")
    if source.get("type") in ("url", "file"):
        raise image_url_error()
    return read_base64_image(source.get("data"))


def _read_blocks(parent: Json, name: str, types: tuple[str, ...]) -> list[Json]:
    """A string stands for one block of text."""
    if isinstance(parent.get(name), str):
        return [{"type": "text", "text": parent[name]}]
    blocks = read_objects(parent, name)
    for block in blocks:
        kind = read_text(block, "type")
        if kind not in types:
            raise UsageError(f"a block of type {kind[:60]!r} is not supported here; send only {', '.join(types)}")
    return blocks


def _of_type(blocks: list[Json], kind: str) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def _join_text(blocks: list[Json], kind: str = "text") -> str:
    """A block of text or thinking keeps its text under the name of its type."""
    return "\n".join(read_text(block, kind) for block in _of_type(blocks, kind))
