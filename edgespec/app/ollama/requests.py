"""Parses the bodies of Ollama's /api/chat and /api/generate into `Open` requests.

A known field that would change the reply is either honoured or refused by name. Any other field is ignored, which
includes `keep_alive`, `options.num_ctx` and the rest of those that say how to load the model.
"""

from typing import Any

from edgespec.app.assistant_prefill import make_chat_request
from edgespec.app.body_fields import (
    malformed,
    read_flag,
    read_limit,
    read_object,
    read_objects,
    read_seed,
    read_stops,
    read_text,
    read_whole_number,
    refuse_fields,
    unsupported,
)
from edgespec.app.exchange import Json
from edgespec.core.content import GivenPart, read_base64_image
from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import TextPart
from edgespec.core.reply_settings import make_request

# These options have the same name and meaning among the Python API's settings.
_SHARED_OPTIONS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# These are the samplers that edgespec lacks, each with the value that turns it off.
_MISSING_SAMPLERS = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}
# With these values of num_predict, a reply may go on until the context is full.
_NO_LIMIT = (0, -1, -2)


def read_chat(body: Json) -> Open | None:
    """Returns None if there are no messages, which is how a client asks for the model to be loaded."""
    refuse_fields(body, ("template",))
    messages = [_read_message(message) for message in read_objects(body, "messages")]
    if not messages:
        return None
    settings = _read_settings(body)
    settings["tools"] = [_read_tool(tool) for tool in read_objects(body, "tools")]
    return make_chat_request(messages, settings)


def read_generate(body: Json) -> Open | None:
    """Returns None if there is no prompt, which is how a client asks for the model to be loaded."""
    refuse_fields(body, ("suffix", "template", "context"))
    prompt = read_text(body, "prompt")
    if not (prompt or body.get("images")):
        return None
    settings = _read_settings(body)
    system = read_text(body, "system")
    if read_flag(body, "raw"):
        if body.get("images"):
            raise UsageError("a raw prompt has no place for images; leave raw out")
        if system:
            raise UsageError("a raw prompt has no place for system; write that text into the prompt, or leave raw out")
        # The client has applied the chat template itself, so its text spells out the control tokens.
        return make_request(prompt, settings | {"raw": True, "special_tokens": True})
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    return make_request([*messages, {"role": "user", "content": _with_images(body, prompt)}], settings)


def _read_settings(body: Json) -> Json:
    settings = _read_options(read_object(body, "options"))
    settings["json_schema"] = _read_format(body.get("format", ""))
    # Ollama has no strict mode. It follows as much of a schema as it can.
    settings["strict_schema"] = False
    settings |= _read_think(body.get("think"))
    if read_flag(body, "logprobs"):
        settings["logprobs"] = read_whole_number(body.get("top_logprobs", 0))
    return settings


def _read_options(options: Json) -> Json:
    for name, off in _MISSING_SAMPLERS.items():
        if options.get(name) not in (None, off):
            raise unsupported(f"options.{name}")
    settings = {name: options.get(name) for name in _SHARED_OPTIONS}
    settings["repetition_penalty"] = options.get("repeat_penalty")
    if options.get("repeat_last_n") == 0:
        settings |= dict.fromkeys(_PENALTIES)
    settings["seed"] = read_seed(options.get("seed"))
    settings["stop"] = read_stops(options.get("stop"))
    settings["top_k"] = read_limit(options.get("top_k"))
    if options.get("num_predict") not in _NO_LIMIT:
        settings["max_tokens"] = read_whole_number(options.get("num_predict"))
    return settings


def _read_format(value: Any) -> Json | None:
    """Returns the JSON Schema that the reply must follow, or None for plain text."""
    match value:
        case "":
            return None
        case "json":
            return {"type": "object"}
        case dict():
            return value
    raise malformed("format", value, '"json", or a JSON Schema as an object')


def _read_think(value: Any) -> Json:
    match value:
        case None | bool():
            return {"thinking": value}
        case "low" | "medium" | "high" | "max":
            return {"reasoning_effort": value}
    raise malformed("think", value, "true, false, low, medium, high or max")


def _read_message(message: Json) -> Json:
    return {
        "role": read_text(message, "role").lower(),
        "content": _with_images(message, read_text(message, "content")),
        "reasoning_content": read_text(message, "thinking"),
        "tool_calls": [_read_tool_call(call) for call in read_objects(message, "tool_calls")],
        "tool_call_id": read_text(message, "tool_call_id"),
        "name": read_text(message, "tool_name"),
    }


def _with_images(parent: Json, text: str) -> str | tuple[GivenPart, ...]:
    """As in Ollama, the images come before the text."""
    images = parent.get("images") or []
    if not isinstance(images, list):
        raise malformed("images", images, "a list of files in base64")
    return (*map(read_base64_image, images), TextPart(text)) if images else text


def _read_tool_call(call: Json) -> Json:
    function = read_object(call, "function")
    arguments = function.get("arguments") or {}
    return {"id": read_text(call, "id"), "function": {"name": read_text(function, "name"), "arguments": arguments}}


def _read_tool(tool: Json) -> Json:
    function = read_object(tool, "function")
    for schema in read_object(read_object(function, "parameters"), "properties").values():
        # Ollama's Python client writes the type of `int | str` as "integer, string", which is not JSON Schema.
        match schema:
            case {"type": str(types)} if ", " in types:
                schema["type"] = sorted(types.split(", "))
    return {"type": tool.get("type") or "function", "function": function}
