"""Works out what a chat template supports, by rendering small chats with it.

edgespec has no table of tool call formats by model. It renders a turn that calls tools, with placeholders for every
name, key and value. Whatever lies between the placeholders must be the model's markers. It then tests each format that
those markers suggest on a second turn, whose arguments are hard to parse, and takes the first that recovers them.
If none does, the model gets the generic format.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any

from edgespec.chat.generic_tools import GENERIC_CALLS
from edgespec.chat.output_format import (
    ArgumentSyntax,
    BareArguments,
    JsonArguments,
    OutputFormat,
    TaggedArguments,
    ThinkingMarkers,
    ToolCallFormat,
)
from edgespec.chat.tool_call_parser import ToolCallParser
from edgespec.core.prompt import Tool

# A compiled chat template. It takes the template's variables as keyword arguments.
Render = Callable[..., str]

_KNOWN_THINKING_MARKERS = (
    ThinkingMarkers("<think>", "</think>"),
    ThinkingMarkers("<|channel>thought", "<channel|>"),
    ThinkingMarkers("[THINK]", "[/THINK]"),
    ThinkingMarkers("<seed:think>", "</seed:think>"),
    ThinkingMarkers("<|START_THINKING|>", "<|END_THINKING|>"),
)

_USER_MESSAGE = {"role": "user", "content": "QUESTION"}
_TOOL_NAMES = ("first_tool", "other_tool")
_SIMPLE_ARGUMENTS = {"key_a": "value_a", "key_b": "value_b"}
_HARD_ARGUMENTS = {"key_a": 'a "b",\n{c}', "key_b": "12", "key_c": [1.5, {"d": True}], "key_d": False}
_ARGUMENT_TYPES = {"key_a": "string", "key_b": "string", "key_c": "array", "key_d": "boolean"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": type_name, "description": "d"} for key, type_name in _ARGUMENT_TYPES.items()},
    "required": list(_SIMPLE_ARGUMENTS),
}
_PLACEHOLDER = re.compile("|".join([*_TOOL_NAMES, *_SIMPLE_ARGUMENTS, *_SIMPLE_ARGUMENTS.values()]))
# A call with the simple arguments has a name, two keys and two values.
_PLACEHOLDERS_PER_CALL = 5
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*$")


def find_thinking(source: str) -> ThinkingMarkers | None:
    """Returns the thinking markers that a chat template's source mentions, if any."""
    return next((markers for markers in _KNOWN_THINKING_MARKERS if markers.closing in source), None)


def detect_output_format(source: str, render: Render, end_tokens: Sequence[str]) -> OutputFormat:
    """`render` is the template that is used with tools, and `end_tokens` spells the tokens that end a reply."""
    thinking = find_thinking(source)

    def render_calls(names: Sequence[str], arguments: dict[str, Any]) -> str:
        text = _render_calls(render, end_tokens, names, arguments)
        return text.rpartition(thinking.closing)[2] if thinking else text

    # Some templates allow only one call in a turn.
    for names in (_TOOL_NAMES, _TOOL_NAMES[:1]):
        simple_text = render_calls(names, _SIMPLE_ARGUMENTS).strip()
        hard_text = render_calls(names, _HARD_ARGUMENTS)
        for call_format in _candidate_formats(simple_text, len(names)):
            if _has_usable_markers(call_format) and _recovers_hard_arguments(call_format, hard_text, names):
                return OutputFormat(thinking, call_format)
    return OutputFormat(thinking, GENERIC_CALLS)


def _try_render(render: Render, **variables: Any) -> str:
    try:
        return render(**variables)
    except Exception:  # A template is a program, and can fail in any way.
        return ""


def _render_calls(render: Render, end_tokens: Sequence[str], names: Sequence[str], arguments: dict[str, Any]) -> str:
    """Returns the text that the model would generate to call `names`, or "" if the template ignores tools.

    That text is found by comparing two chats: in one the assistant calls the tools, and in the other it just answers.
    """
    tools = [
        {"type": "function", "function": {"name": name, "description": "PURPOSE", "parameters": _PARAMETERS}}
        for name in _TOOL_NAMES
    ]
    calls = [
        {"type": "function", "function": {"name": name, "arguments": dict(arguments)}, "id": f"call0000{index}"}
        for index, name in enumerate(names)
    ]

    def render_turn(**turn: Any) -> str:
        messages = [dict(_USER_MESSAGE), {"role": "assistant", **turn}]
        return _try_render(render, messages=messages, tools=list(tools), add_generation_prompt=False)

    before_answer, _, after_answer = render_turn(content="ANSWER").partition("ANSWER")
    with_calls = render_turn(content="", tool_calls=calls)
    if "PURPOSE" not in with_calls:
        return ""
    # The two chats can diverge in the middle of a tag, and then the whole tag belongs to the calls.
    prompt = _UNFINISHED_TAG.sub("", commonprefix([before_answer, with_calls]))  # noqa: RUF071
    text = with_calls.removeprefix(prompt).removesuffix(after_answer)
    end = min((text.index(token) for token in end_tokens if token in text), default=len(text))
    return text[:end]


def _candidate_formats(text: str, call_count: int) -> Iterator[ToolCallFormat]:
    """Yields the formats that `text` may be in. It holds `call_count` calls, each with the simple arguments."""
    gaps = _PLACEHOLDER.split(text)
    if len(gaps) != 1 + _PLACEHOLDERS_PER_CALL * call_count:
        return
    opening, name_to_key, key_to_value, value_to_key, after_first_call = gaps[0], gaps[1], gaps[2], gaps[3], gaps[5]
    # Both calls must have the same text after the tool's name.
    if call_count == 2 and gaps[1 + _PLACEHOLDERS_PER_CALL] != name_to_key:
        return
    for syntax, start, end in _candidate_syntaxes(key_to_value, value_to_key):
        after_name = re.fullmatch(f"(.*){start}", name_to_key, re.DOTALL)
        between = re.fullmatch(f"{end}(.*)", after_first_call, re.DOTALL)
        closing = re.fullmatch(f"{end}(.*)", gaps[-1], re.DOTALL)
        if after_name and between and closing:
            yield ToolCallFormat(opening, after_name[1], closing[1], between[1] if call_count == 2 else None, syntax)


def _candidate_syntaxes(key_to_value: str, value_to_key: str) -> Iterator[tuple[ArgumentSyntax, str, str]]:
    """Yields the syntaxes that fit the text between a key and its value, and between that value and the next key.

    With each come two regular expressions, for what the arguments have before their first key and after their last
    value.
    """
    yield JsonArguments(), r'\{\s*"', r'"\s*\}'
    if key_to_value.startswith(":") and (quote := key_to_value[1:].strip()):
        yield BareArguments(quote), r"\{", re.escape(quote) + r"\}"
    after_value, bracket, rest_of_tag = value_to_key.rpartition("<")
    if after_value.strip():
        tags = TaggedArguments(bracket + rest_of_tag, key_to_value, after_value)
        yield tags, re.escape(tags.before_key), re.escape(after_value.rstrip())


def _has_usable_markers(call_format: ToolCallFormat) -> bool:
    """Whether the markers are the same in every reply, and cannot be mistaken for prose."""
    # A digit comes from a call's id or its number, which varies.
    has_digit = re.search(r"\d", "".join([*call_format.before_name, call_format.after_name]))
    return not has_digit and call_format.opening.startswith(("<", "[", "{"))


def _recovers_hard_arguments(call_format: ToolCallFormat, text: str, names: Sequence[str]) -> bool:
    tools = [Tool(name, "", json.dumps(_PARAMETERS)) for name in _TOOL_NAMES]
    parsed = [(call.name, json.loads(call.arguments)) for call in ToolCallParser(call_format, tools).parse(text)]
    return parsed == [(name, _HARD_ARGUMENTS) for name in names]
