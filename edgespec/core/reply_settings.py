"""Builds an `Open` request from a prompt and settings, in the form that `Client.generate` takes them.

Messages and tools have the shapes of OpenAI's API, so the HTTP layer builds its requests here too.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, Literal, TypedDict

from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import Mode, Open, Rule
from edgespec.core.prompt import ChatPrompt, Message, Part, Prompt, TextPart, TextPrompt, TokensPrompt, Tool, ToolCall
from edgespec.core.sampling import Sampling

DEFAULT_TEMPERATURE = 0.7
# These settings are fields of `Open`, under the same names.
_REQUEST_FIELDS = ("max_tokens", "logprobs", "mode", "rule")

# A user message or a raw text, the messages of a chat, or token ids.
PromptInput = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Settings(TypedDict, total=False):
    """The settings of one reply. The Python API's reference gives their ranges and defaults."""

    seed: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    max_tokens: int | None
    stop: str | Sequence[str]
    logprobs: int | None
    mode: Mode
    rule: Rule
    server_lookup: bool
    json_schema: Mapping[str, Any] | None
    strict_schema: bool
    raw: bool
    special_tokens: bool
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None


def make_request(prompt: PromptInput, settings: Mapping[str, Any]) -> Open:
    """Returns a validated request, or raises a UsageError. A setting that is None takes its default."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise UsageError(f"there is no setting {min(unknown)}; use {', '.join(Settings.__annotations__)}")
    given = {name: value for name, value in settings.items() if value is not None}
    arguments: dict[str, Any] = {name: given[name] for name in _REQUEST_FIELDS if name in given}
    arguments["prompt"] = _read_prompt(prompt, given)
    if "json_schema" in given:
        arguments["json_schema"] = _to_json("json_schema", given["json_schema"])
        arguments["strict_schema"] = bool(given.get("strict_schema", True))
    arguments["no_lookup"] = not given.get("server_lookup", True)
    stop = given.get("stop", ())
    arguments["stop"] = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    arguments |= _read_tool_settings(given)
    arguments["sampling"] = _read_sampling(given)
    return Open(**arguments)


def random_seed() -> int:
    """Returns a seed of 53 bits, which any JSON reader can hold exactly."""
    return secrets.randbits(53)


def _read_sampling(settings: Mapping[str, Any]) -> Sampling:
    arguments: dict[str, Any] = {"seed": random_seed(), "temperature": DEFAULT_TEMPERATURE}
    for field in fields(Sampling):
        if field.name in settings:
            arguments[field.name] = settings[field.name]
    return Sampling(**arguments)


def _read_prompt(prompt: PromptInput, settings: Mapping[str, Any]) -> Prompt:
    variables = settings.get("chat_template_kwargs")
    variables_json = _to_json("chat_template_kwargs", variables) if variables else ""
    continues = bool(settings.get("continue_final_message"))
    special_tokens = bool(settings.get("special_tokens"))
    is_token_ids = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
    if not (is_token_ids or settings.get("raw")):
        if special_tokens:
            raise UsageError("special_tokens is only for a raw prompt; leave it out, or set raw too")
        return ChatPrompt(_read_messages(prompt), variables_json, continues)
    if continues:
        raise UsageError("continue_final_message is only for a chat; leave it out, or give messages")
    if is_token_ids:
        return TokensPrompt(_read_token_ids(prompt))
    if not (prompt and isinstance(prompt, str)):
        raise UsageError("a raw prompt is empty or not a string; give the text to continue, or its token ids")
    return TextPrompt(prompt, special_tokens=special_tokens)


def _read_token_ids(prompt: Sequence[Any]) -> tuple[int, ...]:
    """The server checks the ids against its vocabulary. Here they only have to fit the protocol's 32 bits."""
    for token in prompt:
        check_range("a token id", token, 0, 2**32 - 1, whole=True)
    return tuple(map(int, prompt))


def _read_messages(prompt: Sequence[Any]) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        return (Message.from_text("user", prompt),)
    try:
        return tuple(map(_read_message, prompt))
    except (KeyError, TypeError, AttributeError):
        raise UsageError("cannot read the prompt; give a string, or a list of dicts with role and content") from None


def _read_message(message: Mapping[str, Any]) -> Message:
    tool_calls = message.get("tool_calls") or ()
    # Only a message that calls a tool may leave out its content.
    content = "" if tool_calls and not message.get("content") else message["content"]
    return Message(
        role=message["role"],
        parts=_read_parts(content),
        reasoning=message.get("reasoning_content") or "",
        tool_calls=tuple(map(_read_tool_call, tool_calls)),
        tool_call_id=message.get("tool_call_id") or "",
        name=message.get("name") or "",
    )


def _read_parts(content: Any) -> tuple[Part, ...]:
    """Content is a string, or a tuple of the parts that the HTTP layer has parsed. `Open` refuses anything else."""
    if isinstance(content, tuple) and content and all(isinstance(part, TextPart) for part in content):
        return content
    return (TextPart(content),)


def _read_tool_call(call: Any) -> ToolCall:
    match call:
        case ToolCall():
            return call
        case {"function": {"name": name, "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else _to_json("a call's arguments", arguments)
            return ToolCall(call.get("id") or "", name, text or "{}")
    raise UsageError("one of a message's tool_calls is malformed; give id, and function with name and arguments")


def _read_tool_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Open` that say which tools the reply may call."""
    given_tools = settings.get("tools", ())
    if not isinstance(given_tools, list | tuple):
        raise UsageError("tools is malformed; give a list")
    tools = tuple(map(_read_tool, given_tools))
    tool_choice = settings.get("tool_choice", "auto")
    match tool_choice:
        case {"function": {"name": str(name)}} if name:
            return {"tools": tools, "tool_choice": "required", "only_tool": name, "one_call": True}
    one_call = bool(tools) and not settings.get("parallel_tool_calls", True)
    return {"tools": tools, "tool_choice": tool_choice, "one_call": one_call}


def _read_tool(tool: object) -> Tool:
    match tool:
        case {"type": "function", "function": {"name": name} as function}:
            parameters = _to_json("a tool's parameters", function.get("parameters") or {})
            return Tool(name, function.get("description") or "", parameters, bool(function.get("strict")))
    raise UsageError('one of tools is not supported; give {"type": "function", "function": {"name": ...}}')


def _to_json(name: str, value: Any) -> str:
    """Returns a mapping as JSON text. Raises a UsageError that cites `name` for anything else."""
    try:
        return json.dumps({**value})
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{name} is not a JSON object; give it as a dict") from None
