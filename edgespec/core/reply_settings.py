"""Builds an `Open` request from a prompt and settings, in the form that `Client.generate` takes them.

Messages and tools have the shapes of OpenAI's API, so the HTTP layer builds its requests here too.

A client sends its whole history with each turn, so one turn that is refused would end the chat for good. What past
turns may have picked up is therefore mended here: half of a surrogate pair, and arguments that are not a JSON object.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from numbers import Integral
from os import PathLike
from typing import Any, Literal, TypedDict, TypeVar

from edgespec.core.content import GivenPart, ImageFile, read_image, read_part
from edgespec.core.errors import UsageError, check_choice, check_range
from edgespec.core.messages import Mode, Open, Rule
from edgespec.core.prompt import (
    MAX_IMAGES,
    MAX_PROMPT_TOKENS,
    REASONING_EFFORTS,
    ChatPrompt,
    Message,
    Part,
    Prompt,
    TextPart,
    TextPrompt,
    TokensPrompt,
    Tool,
    ToolCall,
    check_json_object,
    check_prompt_size,
)
from edgespec.core.sampling import Sampling

DEFAULT_TEMPERATURE = 0.7
# These settings are fields of `Open`, under the same names.
_REQUEST_FIELDS = ("max_tokens", "logprobs", "mode", "rule", "lora")

# A user message or a raw text, the messages of a chat, or token ids.
PromptInput = str | Sequence[Mapping[str, Any]] | Sequence[int]

_T = TypeVar("_T")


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
    lora: str | None
    images: Sequence[bytes | PathLike[str]] | None
    json_schema: Mapping[str, Any] | None
    strict_schema: bool
    raw: bool
    special_tokens: bool
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    thinking: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


def make_request(prompt: PromptInput, settings: Mapping[str, Any]) -> Open:
    """Returns a validated request, or raises a UsageError. A setting that is None takes its default."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise UsageError(f"there is no setting {min(unknown)}; use {', '.join(Settings.__annotations__)}")
    given = {name: value for name, value in settings.items() if value is not None}
    arguments: dict[str, Any] = {name: given[name] for name in _REQUEST_FIELDS if name in given}
    uploads: set[bytes] = set()
    arguments["prompt"] = _read_prompt(prompt, given, uploads)
    # `Open` would refuse too many as well, but in the words of the protocol.
    check_prompt_size(len(uploads), MAX_IMAGES, "images")
    arguments["uploads"] = tuple(uploads)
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


def _read_prompt(prompt: PromptInput, settings: Mapping[str, Any], uploads: set[bytes]) -> Prompt:
    """Adds the files of the prompt's images to `uploads`."""
    variables_json = _read_template_variables(settings)
    continues = bool(settings.get("continue_final_message"))
    special_tokens = bool(settings.get("special_tokens"))
    is_token_ids = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
    if not (is_token_ids or settings.get("raw")):
        if special_tokens:
            raise UsageError("special_tokens is only for a raw prompt; leave it out, or set raw too")
        messages = _with_images(_read_messages(prompt, uploads), settings.get("images", ()), uploads)
        return ChatPrompt(messages, variables_json, continues)
    if settings.get("images"):
        raise UsageError("images are only for a chat; leave them out, or give messages")
    if continues:
        raise UsageError("continue_final_message is only for a chat; leave it out, or give messages")
    if is_token_ids:
        return TokensPrompt(_read_token_ids(prompt))
    if not (prompt and isinstance(prompt, str)):
        raise UsageError("a raw prompt is empty or not a string; give the text to continue, or its token ids")
    return TextPrompt(mend_text(prompt), special_tokens=special_tokens)


def _read_template_variables(settings: Mapping[str, Any]) -> str:
    """`thinking` and `reasoning_effort` travel as variables of the chat template. `chat_template_kwargs` overrides."""
    variables: dict[str, Any] = {}
    if "reasoning_effort" in settings:
        effort = settings["reasoning_effort"]
        check_choice("reasoning_effort", effort, REASONING_EFFORTS)
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    if "thinking" in settings:
        if settings["thinking"] not in (True, False):
            raise UsageError(f"thinking is {repr(settings['thinking'])[:40]}; give true or false")
        variables["enable_thinking"] = bool(settings["thinking"])
    variables |= json.loads(_to_json("chat_template_kwargs", settings.get("chat_template_kwargs") or {}))
    return json.dumps(variables, ensure_ascii=False) if variables else ""


def _read_token_ids(prompt: Sequence[Any]) -> tuple[int, ...]:
    """The server checks the ids against its vocabulary. Here they only have to fit the protocol's 32 bits."""
    check_prompt_size(len(prompt), MAX_PROMPT_TOKENS, "tokens")
    for token in prompt:
        check_range("a token id", token, 0, 2**32 - 1, whole=True)
    return tuple(map(int, prompt))


def _with_images(messages: tuple[Message, ...], images: Any, uploads: set[bytes]) -> tuple[Message, ...]:
    """The setting `images` goes before the text of the last message that is not the assistant's."""
    if not isinstance(images, list | tuple):
        raise UsageError(f"images is a {type(images).__name__}; give a list")
    check_prompt_size(len(images), MAX_IMAGES, "images")
    if not (images and messages):
        return messages
    last = max((index for index, message in enumerate(messages) if message.role != "assistant"), default=0)
    parts = [_finish_part(read_image(image), uploads) for image in images]
    message = messages[last]._replace(parts=(*parts, *messages[last].parts))
    return (*messages[:last], message, *messages[last + 1 :])


def _read_messages(prompt: Sequence[Any], uploads: set[bytes]) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        return (Message.from_text("user", mend_text(prompt)),)
    try:
        return tuple(_read_message(message, uploads) for message in prompt)
    except (KeyError, TypeError, AttributeError):
        raise UsageError("cannot read the prompt; give a string, or a list of dicts with role and content") from None


def _read_message(message: Mapping[str, Any], uploads: set[bytes]) -> Message:
    role = message["role"]
    if message.get("images"):
        raise UsageError("a message has the key images, which only Ollama's API reads; make each a part of its content")
    # The assistant may have only thought, or only called a tool, and a tool may have returned nothing.
    may_be_empty = role in ("assistant", "tool") or message.get("tool_calls")
    content = "" if may_be_empty and message.get("content") in (None, [], ()) else message["content"]
    return Message(
        role="system" if role == "developer" else role,
        parts=_read_parts(content, uploads),
        reasoning=mend_text(message.get("reasoning_content") or message.get("reasoning") or ""),
        tool_calls=tuple(map(_read_tool_call, message.get("tool_calls") or ())),
        tool_call_id=mend_text(message.get("tool_call_id") or ""),
        name=mend_text(message.get("name") or ""),
    )


def _read_parts(content: Any, uploads: set[bytes]) -> tuple[Part, ...]:
    """Content is a string, or a list of parts. `Open` refuses anything else."""
    if isinstance(content, list | tuple) and content:
        return tuple(_finish_part(read_part(part), uploads) for part in content)
    return (TextPart(mend_text(content)),)


def _finish_part(part: GivenPart, uploads: set[bytes]) -> Part:
    if isinstance(part, ImageFile):
        uploads.add(part.data)
        return part.part
    return TextPart(mend_text(part.text)) if isinstance(part, TextPart) else part


def _read_tool_call(call: Any) -> ToolCall:
    match call:
        case ToolCall():
            call_id, name, arguments = call
        case {"function": {"name": name} as function}:
            call_id = call.get("id") or ""
            arguments = function.get("arguments")
        case _:
            raise UsageError(
                "one of a message's tool_calls is malformed; give id, and function with name and arguments"
            )
    return ToolCall(mend_text(call_id), mend_text(name), _read_arguments(arguments))


def _read_arguments(arguments: Any) -> str:
    """Returns a past call's arguments as a JSON object. Whatever is not one becomes the value of its only key."""
    value = arguments
    # Some clients encode the arguments twice.
    for _ in range(2):
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value.strip() or "null")
    if value in (None, []):
        return "{}"
    with suppress(UsageError):
        text = _to_json("a call's arguments", value)
        check_json_object("a call's arguments", text)
        return text
    return _to_json("a call's arguments", {"arguments": arguments})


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
            description = mend_text(function.get("description") or "")
            return Tool(name, description, parameters, bool(function.get("strict")))
    raise UsageError('one of tools is not supported; give {"type": "function", "function": {"name": ...}}')


def _to_json(name: str, value: Any) -> str:
    """Returns a mapping as JSON text. Raises a UsageError that cites `name` for anything else."""
    try:
        return mend_text(json.dumps({**value}, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{name} is not a JSON object; give it as a dict") from None


def mend_text(value: _T) -> _T | str:
    """Replaces half of a surrogate pair with U+FFFD. JavaScript leaves one behind when it cuts a text in an emoji.

    Anything but a string is returned as it is, for `Open` to refuse by name.
    """
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
