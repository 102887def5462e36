"""Parses the tool calls in a finished reply, and converts their arguments to JSON whatever syntax the model uses."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from edgespec.chat.budget import Budget
from edgespec.chat.output_format import BareArguments, TaggedArguments, ToolCallFormat, marker_pattern
from edgespec.chat.parameters import JSON_SHAPES, Parameter, Signature
from edgespec.core.messages import Open
from edgespec.core.prompt import Tool, ToolCall

# Some chat templates demand that a call's id is nine letters and digits.
_CALL_ID_LENGTH = 9
# A chat template that prints a value with no filter shows the model Python's spelling of it.
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


class ParsedCall(NamedTuple):
    name: str
    # A JSON object.
    arguments: str


class ToolCallParser:
    """Parses calls to `tools`. Their schemas are read when it is made, because `parse` runs between two steps."""

    def __init__(self, call_format: ToolCallFormat, tools: Sequence[Tool]) -> None:
        self._format = call_format
        # Longer names go first, because one name can be the start of another.
        names = "|".join(map(re.escape, sorted((tool.name for tool in tools), key=len, reverse=True)))
        before_name = "|".join(map(marker_pattern, call_format.before_name))
        self._header = re.compile(rf"(?:{before_name})\s*({names})\s*{marker_pattern(call_format.after_name)}\s*")
        self._signatures: dict[str, Signature] = {}
        if isinstance(call_format.arguments, TaggedArguments):
            budget = Budget()
            self._signatures = {tool.name: Signature(tool.parameters, budget) for tool in tools}

    def parse(self, text: str) -> list[ParsedCall]:
        """Returns the calls in `text`. It stops before the first that is malformed or cut short."""
        calls = []
        position = 0
        with suppress(ValueError, RecursionError):
            while header := self._header.search(text, position):
                arguments, position = self._parse_arguments(text, header.end(), header[1])
                calls.append(ParsedCall(header[1], _to_json_object(arguments)))
        return calls

    def _parse_arguments(self, text: str, start: int, tool_name: str) -> tuple[Any, int]:
        """Returns the arguments that begin at `start`, and the position after them, or raises a ValueError."""
        syntax = self._format.arguments
        if isinstance(syntax, BareArguments):
            return _parse_bare(text, start, syntax.quote)
        if isinstance(syntax, TaggedArguments):
            arguments, end = _parse_tagged(text, start, syntax, self._signatures[tool_name])
            # Tagged arguments have no closing bracket, so only the marker after them shows that they are complete.
            closing = marker_pattern(self._format.closing)
            between = marker_pattern(self._format.between or self._format.closing)
            if not re.compile(rf"\s*(?:{closing}|{between})").match(text, end):
                raise ValueError("the call is cut short")
            return arguments, end
        return json.JSONDecoder(strict=False).raw_decode(text, start)


def with_ids(calls: Sequence[ParsedCall], request: Open, text: str) -> tuple[ToolCall, ...]:
    """Each id is a hash of the calls' `text`, so that a reply that is repeated or resumed gives the same ids."""
    identified = []
    for index, call in enumerate(calls):
        identity = f"{index} {request.sampling.seed} {len(request.prompt_token_ids)} {text}"
        call_id = hashlib.sha256(identity.encode()).hexdigest()[:_CALL_ID_LENGTH]
        identified.append(ToolCall(call_id, call.name, call.arguments))
    return tuple(identified)


def _to_json_object(arguments: Any) -> str:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # An escape can spell half of a surrogate pair, which cannot be sent. Encoding it raises a ValueError.
    text.encode()
    return text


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


def _parse_tagged(text: str, start: int, tags: TaggedArguments, signature: Signature) -> tuple[dict[str, Any], int]:
    # If the template puts a line break on either side of a value, one there is not part of the value.
    leading_break = "\n?" if tags.before_value.endswith("\n") else ""
    trailing_break = "\n?" if tags.after_value.startswith("\n") else ""
    argument_pattern = re.compile(
        rf"\s*{marker_pattern(tags.before_key)}(.*?){marker_pattern(tags.before_value)}"
        rf"{leading_break}(.*?){trailing_break}{marker_pattern(tags.after_value)}",
        re.DOTALL,
    )
    arguments = {}
    position = start
    while match := argument_pattern.match(text, position):
        key = match[1].strip()
        arguments[key] = _parse_tagged_value(match[2], signature.parameters.get(key, signature.unlisted))
        position = match.end()
    return arguments, position


def _parse_tagged_value(text: str, parameter: Parameter) -> Any:
    as_json = _PYTHON_TO_JSON.get(text.strip(), text)
    if parameter.strings:
        is_choice = text in parameter.string_choices
        is_null = as_json == "null" and "null" in parameter.other_types
        shapes = [shape for name, shape in JSON_SHAPES.items() if name in parameter.other_types]
        if is_choice or not (is_null or any(re.fullmatch(shape, text) for shape in shapes)):
            return text
    try:
        return json.loads(as_json)
    except ValueError:
        return text
