"""From a prompt and settings, as the Python API takes them, to a request."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, TypedDict

from edgespec.core.errors import UsageError
from edgespec.core.messages import Mode, Open, Rule
from edgespec.core.prompt import ChatPrompt, Message, Prompt, TextPart, TextPrompt, Tool, ToolCall
from edgespec.core.sampling import Sampling

DEFAULT_TEMPERATURE = 0.7

PromptInput = str | Sequence[Mapping[str, Any]]


class Settings(TypedDict, total=False):
    """A reply's settings. docs/reference/python.md gives their ranges and defaults."""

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
    raw: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None


def make_request(prompt: PromptInput, given: Mapping[str, Any], credential: bytes = b"") -> Open:
    if unknown := given.keys() - Settings.__annotations__.keys():
        raise UsageError(f"there is no setting {min(unknown)}; use {', '.join(Settings.__annotations__)}")
    try:
        messages = (Message.from_text("user", prompt),) if isinstance(prompt, str) else tuple(map(_message, prompt))
    except (KeyError, TypeError, AttributeError):
        raise UsageError("cannot read the prompt; give a string, or a list of dicts with role and content") from None
    settings = {name: value for name, value in given.items() if value is not None}
    # 53 bits, which any JSON reader can hold.
    sampling = {"seed": secrets.randbits(53), "temperature": DEFAULT_TEMPERATURE}
    sampling |= {each.name: settings.pop(each.name) for each in fields(Sampling) if each.name in settings}
    variables = settings.pop("chat_template_kwargs", None)
    chosen: Prompt = ChatPrompt(messages, _json("chat_template_kwargs", variables) if variables else "")
    if settings.pop("raw", False):
        if not (prompt and isinstance(prompt, str)):
            raise UsageError("a raw prompt is empty or not a string; give the text to continue")
        chosen = TextPrompt(prompt)
    if "json_schema" in settings:
        settings["json_schema"] = _json("json_schema", settings["json_schema"])
    settings["no_lookup"] = not settings.pop("server_lookup", True)
    stop = settings.pop("stop", ())
    settings["stop"] = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    _read_tools(settings)
    return Open(chosen, sampling=Sampling(**sampling), credential=credential, **settings)  # type: ignore[arg-type]


def _message(given: Mapping[str, Any]) -> Message:
    role, calls = given["role"], given.get("tool_calls") or ()
    content = given.get("content") or "" if calls else given["content"]
    optional = (given.get(name) or "" for name in ("reasoning_content", "tool_call_id", "name"))
    return Message(role, (TextPart(content),), next(optional), tuple(map(_call, calls)), *optional)


def _call(given: Any) -> ToolCall:
    match given:
        case ToolCall():
            return given
        case {"function": {"name": name, "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else _json("a call's arguments", arguments)
            return ToolCall(given.get("id") or "", name, text or "{}")
    raise UsageError("one of a message's tool_calls is malformed; give id, and function with name and arguments")


def _read_tools(settings: dict[str, Any]) -> None:
    if not isinstance(tools := settings.get("tools", ()), list | tuple):
        raise UsageError("tools is malformed; give a list")
    settings["tools"] = tuple(map(_tool, tools))
    settings["one_call"] = not settings.pop("parallel_tool_calls", True) and bool(tools)
    match settings.get("tool_choice"):
        case {"function": {"name": str(name)}} if name:
            settings |= {"tool_choice": "required", "only_tool": name, "one_call": True}


def _tool(given: object) -> Tool:
    match given:
        case {"type": "function", "function": {"name": name} as function}:
            parameters = _json("a tool's parameters", function.get("parameters") or {})
            return Tool(name, function.get("description") or "", parameters, bool(function.get("strict")))
    raise UsageError('one of tools is not supported; give {"type": "function", "function": {"name": ...}}')


def _json(name: str, value: Any) -> str:
    try:
        return json.dumps({**value})
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{name} is not a JSON object; give it as a dict") from None
