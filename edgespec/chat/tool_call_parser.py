"""Parses the tool calls in a finished reply, and converts their arguments to JSON whatever syntax the model uses."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from edgespec.chat.output_format import BareArguments, TaggedArguments, ToolCallFormat, marker_pattern
from edgespec.core.prompt import Tool

# A chat template that prints a value with no filter shows the model Python's spelling of it.
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


class ParsedCall(NamedTuple):
    name: str
    # A JSON object.
    arguments: str


def parse_tool_calls(text: str, call_format: ToolCallFormat, tools: Sequence[Tool]) -> list[ParsedCall]:
    """Returns the calls to `tools` in `text`. If any of them is malformed or cut short, it returns none at all."""
    tools_by_name = {tool.name: tool for tool in tools}
    # Longer names go first, because one name can be the start of another.
    names = "|".join(map(re.escape, sorted(tools_by_name, key=len, reverse=True)))
    before_name = "|".join(map(marker_pattern, call_format.before_name))
    header_pattern = re.compile(rf"(?:{before_name})\s*({names})\s*{marker_pattern(call_format.after_name)}\s*")
    calls = []
    position = 0
    try:
        while header := header_pattern.search(text, position):
            tool = tools_by_name[header[1]]
            arguments, position = _parse_arguments(text, header.end(), call_format, tool)
            calls.append(ParsedCall(tool.name, _to_json_object(arguments)))
    except (ValueError, RecursionError):
        return []
    return calls


def allows_string(schema: Any) -> bool:
    """Whether a value that follows this JSON Schema may be a string."""
    return _allows_type(schema, "string")


def _to_json_object(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # An escape can spell half of a surrogate pair, which cannot be sent. Encoding it raises a ValueError.
    text.encode()
    return text


def _parse_arguments(text: str, start: int, call_format: ToolCallFormat, tool: Tool) -> tuple[Any, int]:
    """Returns the arguments that begin at `start`, and the position after them. Raises a ValueError if it cannot."""
    syntax = call_format.arguments
    if isinstance(syntax, BareArguments):
        return _parse_bare(text, start, syntax.quote)
    if isinstance(syntax, TaggedArguments):
        arguments, end = _parse_tagged(text, start, syntax, tool)
        # Tagged arguments have no closing bracket, so only the marker after them shows that they are complete.
        closing = marker_pattern(call_format.closing)
        between = marker_pattern(call_format.between or call_format.closing)
        if not re.compile(rf"\s*(?:{closing}|{between})").match(text, end):
            raise ValueError("the call is cut short")
        return arguments, end
    return json.JSONDecoder(strict=False).raw_decode(text, start)


def _parse_bare(text: str, start: int, quote: str) -> tuple[Any, int]:
    """Rewrites the strings and keys with JSON's quotes, up to the brace that closes the object, and parses that."""
    string = rf"{re.escape(quote)}(.*?){re.escape(quote)}"
    key = r"(?<=[{,])\s*([^\s:,{}\[\]<]+)\s*(?=:)"
    lexemes = []
    depth = 0
    for match in re.compile(f"{string}|{key}|.", re.DOTALL).finditer(text, start):
        # A string or a key has a group. Any other character passes through as it is.
        lexeme = json.dumps(match[match.lastindex]) if match.lastindex else match[0]
        lexemes.append(lexeme)
        if lexeme == "{":
            depth += 1
        elif lexeme == "}":
            depth -= 1
        if depth == 0:
            return json.loads("".join(lexemes)), match.end()
    raise ValueError("the call is cut short")


def _parse_tagged(text: str, start: int, tags: TaggedArguments, tool: Tool) -> tuple[dict[str, Any], int]:
    # If the template puts a line break on either side of a value, one there is not part of the value.
    leading_break = "\n?" if tags.before_value.endswith("\n") else ""
    trailing_break = "\n?" if tags.after_value.startswith("\n") else ""
    argument_pattern = re.compile(
        rf"\s*{marker_pattern(tags.before_key)}(.*?){marker_pattern(tags.before_value)}"
        rf"{leading_break}(.*?){trailing_break}{marker_pattern(tags.after_value)}",
        re.DOTALL,
    )
    properties = json.loads(tool.parameters).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    arguments = {}
    position = start
    while match := argument_pattern.match(text, position):
        key = match[1].strip()
        arguments[key] = _parse_tagged_value(match[2], schemas.get(key))
        position = match.end()
    return arguments, position


def _parse_tagged_value(text: str, schema: Any) -> Any:
    """A tagged string has no quotes, so only the parameter's schema tells the string "12" from the number 12."""
    as_json = _PYTHON_TO_JSON.get(text.strip(), text)
    is_null = as_json == "null" and _allows_type(schema, "null")
    if allows_string(schema) and not is_null:
        return text
    try:
        return json.loads(as_json)
    except ValueError:
        return text


def _allows_type(schema: Any, type_name: str) -> bool:
    if not isinstance(schema, dict):
        return False
    # `type` is a name or a list of names.
    if type_name in str(schema.get("type")):
        return True
    options = schema.get("anyOf")
    return isinstance(options, list) and any(_allows_type(option, type_name) for option in options)
