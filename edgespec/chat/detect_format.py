"""Finds out what a chat template can do, by rendering small chats with it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from edgespec.chat.output_format import OutputFormat, ToolCallFormat, squeezed
from edgespec.core.prompt import Tool

Render = Callable[..., str]

_THINKING = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_USER = {"role": "user", "content": "QUESTION"}
_NAMES = ("first_tool", "other_tool")
_PLAIN = {"key_a": "value_a", "key_b": "value_b"}
# A form is taken only if these come back from it unchanged.
_AWKWARD = {"key_a": 'a "b",\n{c}', "key_b": "12", "key_c": [1.5, {"d": True}], "key_d": False}
_TYPES = {"key_a": "string", "key_b": "string", "key_c": "array", "key_d": "boolean"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "d"} for key, kind in _TYPES.items()},
    "required": list(_PLAIN),
}


def takes_system(render: Render) -> bool:
    return "RULES" in _tried(render, messages=[{"role": "system", "content": "RULES"}, _USER])


def find_thinking(source: str) -> tuple[str, str] | None:
    return next((pair for pair in _THINKING if pair[1] in source), None)


def detect_output_format(source: str, render: Render, ends: Sequence[str]) -> OutputFormat:
    """`ends` spells the tokens that end a reply."""
    thinking = find_thinking(source)
    tools = [Tool(name, "", json.dumps(_SCHEMA)) for name in _NAMES]
    for count in (2, 1):
        plain, awkward = (_written(render, ends, _NAMES[:count], each) for each in (_PLAIN, _AWKWARD))
        if thinking:
            plain, awkward = (text.rpartition(thinking[1])[2] for text in (plain, awkward))
        for form in _forms(plain.strip(), count):
            # A call's id or number differs from one reply to the next, so a form that has one cannot be matched.
            fixed = not re.search(r"\d", f"{form.opening}{form.middle}{form.between}")
            calls = form.read(awkward, tools) if fixed and form.opening.startswith(("<", "[", "{")) else None
            if [(name, json.loads(each)) for name, each in calls or ()] == [(n, _AWKWARD) for n in _NAMES[:count]]:
                return OutputFormat(thinking, form)
    return OutputFormat(thinking)


def markers(output_format: OutputFormat) -> list[str]:
    form = output_format.calls
    calls = (form.opening, form.middle, form.closing, form.between or "", *form.marks) if form else ()
    return [*(output_format.thinking or ()), *calls]


def _tried(render: Render, **variables: Any) -> str:
    with suppress(Exception):  # A template is a program, and can fail in any way.
        return render(**variables)
    return ""


def _written(render: Render, ends: Sequence[str], names: Sequence[str], arguments: dict[str, Any]) -> str:
    """What the model itself would write of a turn that calls `names`, or nothing if it is never told of them."""
    functions = [{"name": name, "description": "PURPOSE", "parameters": _SCHEMA} for name in _NAMES]
    calls = [
        {"type": "function", "function": {"name": name, "arguments": dict(arguments)}, "id": f"call0000{index}"}
        for index, name in enumerate(names)
    ]
    spoken, called = (
        _tried(
            render,
            messages=[dict(_USER), {"role": "assistant", **turn}],
            tools=[{"type": "function", "function": each} for each in functions],
            add_generation_prompt=False,
        )
        for turn in ({"content": "ANSWER"}, {"content": "", "tool_calls": calls})
    )
    before, _, after = spoken.partition("ANSWER")
    # What the two share may end inside a tag.
    shared = re.sub(r"[<\[][^\s<>\[\]]*$", "", commonprefix([before, called]))  # noqa: RUF071
    text = called[len(shared) :].removesuffix(after) if "PURPOSE" in called else ""
    return text[: min((text.index(end) for end in ends if end in text), default=None)]


def _forms(text: str, count: int) -> Iterator[ToolCallFormat]:
    """The forms that `text`, which has `count` calls with the plain arguments, may have."""
    parts = re.split("|".join([*_NAMES, *_PLAIN, *_PLAIN.values()]), text)
    if len(parts) != 1 + 5 * count or (count == 2 and parts[1] != parts[6]):
        return
    opening, first, inside, separator = parts[:4]

    def form(start: str, end: str, *arguments: Any) -> Iterator[ToolCallFormat]:
        """`start` and `end` match what the arguments have before their first key and after their last value."""
        middle = re.fullmatch(f"(.*){start}", first, re.DOTALL)
        between, closing = (re.fullmatch(f"{end}(.*)", each, re.DOTALL) for each in (parts[5], parts[-1]))
        if middle and between and closing:
            yield ToolCallFormat(opening, middle[1], closing[1], between[1] if count == 2 else None, *arguments)

    yield from form(r'\{\s*"', r'"\s*\}')
    if inside.startswith(":") and (quote := inside[1:].strip()):
        yield from form(r"\{", re.escape(quote) + r"\}", "bare", (quote,))
    after, bracket, before = separator.rpartition("<")
    if squeezed(after):
        marks = bracket + before, inside, after
        yield from form(re.escape(marks[0]), re.escape(after.rstrip()), "tagged", marks)
