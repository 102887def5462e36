"""How a model marks its thinking and its tool calls, and the reading of those calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from edgespec.core.prompt import Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls read: opening NAME middle ARGUMENTS [between NAME middle ARGUMENTS]... closing.

    The arguments are one of:
    - json: a JSON object.
    - bare: the same, but keys have no quotes and strings lie between two of `marks[0]`.
    - tagged: marks[0] KEY marks[1] VALUE marks[2] for each, where a string has no quotes.
    """

    opening: str
    middle: str
    closing: str
    # None if the template takes one call in a turn.
    between: str | None
    arguments: Literal["json", "bare", "tagged"] = "json"
    marks: tuple[str, ...] = ()

    def read(self, text: str, tools: Sequence[Tool]) -> list[tuple[str, str]] | None:
        """The name and JSON arguments of each call in `text`, or None if one is malformed or cut short."""
        by_name = {tool.name: tool for tool in tools}
        names = "|".join(map(re.escape, sorted(by_name, key=len, reverse=True)))
        before = "|".join(loose(each) for each in (self.opening, self.between) if each)
        head = re.compile(rf"(?:{before})\s*({names})\s*{loose(self.middle)}\s*")
        calls, end = [], 0
        try:
            while found := head.search(text, end):
                arguments, end = self._arguments(text, found.end(), by_name[found[1]])
                if not isinstance(arguments, dict):
                    return None
                calls.append((found[1], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
                calls[-1][1].encode()
        except (ValueError, RecursionError):
            return None
        return calls

    def _arguments(self, text: str, start: int, tool: Tool) -> tuple[Any, int]:
        if self.arguments == "json":
            return json.JSONDecoder(strict=False).raw_decode(text, start)
        if self.arguments == "bare":
            return _bare(text, start, self.marks[0])
        before, inside, after = self.marks
        # One line end on each side of a value is the format's.
        edges = ["\n?" * present for present in (inside.endswith("\n"), after.startswith("\n"))]
        entry = re.compile(rf"\s*{loose(before)}(.*?){loose(inside)}{edges[0]}(.*?){edges[1]}{loose(after)}", re.DOTALL)
        properties, arguments = json.loads(tool.parameters).get("properties"), {}
        while found := entry.match(text, start):
            key, start = found[1].strip(), found.end()
            arguments[key] = _typed(found[2], properties.get(key) if isinstance(properties, dict) else None)
        if not re.compile(rf"\s*(?:{loose(self.closing)}|{loose(self.between or self.closing)})").match(text, start):
            raise ValueError
        return arguments, start


@dataclass(frozen=True)
class OutputFormat:
    # What opens and what closes it.
    thinking: tuple[str, str] | None = None
    calls: ToolCallFormat | None = None


def squeezed(text: str) -> str:
    """Models vary the white space in their markers, so markers are compared without it."""
    return "".join(text.split())


def loose(marker: str) -> str:
    """A pattern for `marker` with any white space inside it."""
    return r"\s*".join(each if each.isalnum() or each > "~" else rf"\x{ord(each):02x}" for each in squeezed(marker))


def _bare(text: str, start: int, quote: str) -> tuple[Any, int]:
    parts, depth, mark = [], 0, re.escape(quote)
    for found in re.compile(rf"{mark}(.*?){mark}|(?<=[{{,])\s*([^\s:,{{}}\[\]<]+)\s*(?=:)|.", re.DOTALL).finditer(
        text, start
    ):
        parts.append(json.dumps(found[found.lastindex]) if found.lastindex else found[0])
        depth += (parts[-1] == "{") - (parts[-1] == "}")
        if not depth:
            return json.loads("".join(parts)), found.end()
    raise ValueError


def is_text(schema: Any) -> bool:
    """Whether a value under this schema may be a string."""
    return _has_type(schema, "string")


def _has_type(schema: Any, name: str) -> bool:
    if not isinstance(schema, dict):
        return False
    options = schema.get("anyOf")
    return name in str(schema.get("type")) or (isinstance(options, list) and any(_has_type(o, name) for o in options))


def _typed(value: str, schema: Any) -> Any:
    word = _PYTHON_WORDS.get(value.strip(), value)
    if is_text(schema) and not (word == "null" and _has_type(schema, "null")):
        return value
    try:
        return json.loads(word)
    except ValueError:
        return value
