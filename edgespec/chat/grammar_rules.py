"""Writes the grammar of a request's reply, in llguidance's dialect of Lark.

There are two kinds. If the request has a JSON Schema or requires a tool call, the whole reply after any thinking is
constrained. If it only offers tools, the reply is free text until the model starts a call, and then that call's
arguments are constrained.

In this dialect, `%json {...}` stands for any JSON that follows a schema, and a rule marked `[lazy]` ends at its first
match. So `thought[lazy]: TEXT /</think>/` is any text up to and including the first `</think>`.
"""

import json
from typing import Any

from edgespec.chat.output_format import BareArguments, TaggedArguments, ToolCallFormat, marker_pattern
from edgespec.chat.tool_call_parser import allows_string
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.messages import Open
from edgespec.core.prompt import Tool

# Runs of white space are limited, because a small model can otherwise generate it for ever.
_WHITE_SPACE = r"[\x20\x0A\x09]"
_TERMINALS = (f"SPACE: /{_WHITE_SPACE}{{1,4}}/", "TEXT: /(?s:.*)/")
_STRICT_JSON_OPTIONS: dict[str, Any] = {"whitespace_pattern": f"{_WHITE_SPACE}{{0,12}}"}
_LENIENT_JSON_OPTIONS = _STRICT_JSON_OPTIONS | {"lenient": True, "coerce_one_of": True}
_MAX_REPEATED_DEFINITIONS_BYTES = 1 << 20


def write_grammar(request: Open, vocabulary: Vocabulary) -> str:
    """Raises a Refusal if the request's tools cannot be expressed in the model's tool call format."""
    call_format = vocabulary.output_format.calls
    tools = request.callable_tools
    must_call = request.tool_choice == "required"
    rules = list(_TERMINALS)
    # The expressions for what may follow the thinking.
    answers = []
    if tools:
        if not call_format:
            raise Refusal("tools are not supported by the target's chat template; leave them out")
        rules += _argument_rules(call_format, tools)
        allows_more_calls = call_format.between is not None and not request.one_call
        if not (request.json_schema or must_call):
            return "\n".join(rules + _free_text_rules(call_format, tools, allows_more_calls))
        rules.append(_call_rule(call_format, tools))
        more_calls = f"({_marker(call_format.between or '')} call)*" if allows_more_calls else ""
        answers.append(f"{_literal(call_format.opening)} call {more_calls} {_marker(call_format.closing)}")
    if request.json_schema and not must_call:
        answers.append(_json(json.loads(request.json_schema), strict=request.strict_schema))

    thought = ""
    if thinking := vocabulary.output_format.thinking:
        rules.append(f"thought[lazy]: TEXT /{marker_pattern(thinking.closing)}/")
        first_part = vocabulary.first_part(request)
        if first_part == "thinking":
            thought = "thought SPACE?"
        elif first_part == "before_thinking":
            thought = f"({_literal(thinking.opening)} thought SPACE?)?"
    rules.append(f"start: {thought} ({' | '.join(answers)})")
    return "\n".join(rules)


def schema_refusal(reason: str) -> Refusal:
    first_line = reason.strip().splitlines()[0][:300]
    return Refusal(f"the JSON schema cannot be followed: {first_line}; simplify or correct it")


def _call_rule(call_format: ToolCallFormat, tools: list[Tool]) -> str:
    """Defines `call` as any tool's name, followed by that tool's arguments."""
    calls = [f"{_marker(tool.name + call_format.after_name)} arguments_{index}" for index, tool in enumerate(tools)]
    return f"call: {' | '.join(calls)}"


def _free_text_rules(call_format: ToolCallFormat, tools: list[Tool], allows_more_calls: bool) -> list[str]:
    """Defines `start` as any text, except that a call's marker and a tool's name must be followed by its arguments."""
    rules = []
    branches = []
    names = [tool.name + call_format.after_name for tool in tools]
    for index, name in enumerate(names):
        headers = "|".join(marker_pattern(marker + name) for marker in call_format.before_name)
        rules.append(f"head_{index}[lazy]: TEXT /{headers}/")
        # If no marker follows a name, the lazy rule for `weather` also matches the start of `weather_now`. The longer
        # name must then continue from the shorter one's rule.
        shortest = min((other for other in names if name.startswith(other)), key=len)
        branches.append(f"head_{names.index(shortest)} {_literal(name.removeprefix(shortest))} arguments_{index}")
    any_call = " | ".join(branches)
    closing = _marker(call_format.closing)
    if not allows_more_calls:
        return [*rules, f"start: ({any_call}) {closing} | TEXT"]
    # Tagged arguments have no closing bracket, so the marker must end them before free text can resume.
    call_end = closing if isinstance(call_format.arguments, TaggedArguments) else ""
    return [*rules, f"start: (({any_call}) {call_end})* TEXT"]


def _argument_rules(call_format: ToolCallFormat, tools: list[Tool]) -> list[str]:
    """Defines `arguments_0`, `arguments_1` and so on, one for each tool, and any rules that those share."""
    syntax = call_format.arguments
    if isinstance(syntax, TaggedArguments):
        shared_rules = [f"string[lazy]: TEXT /{marker_pattern(syntax.after_value)}/"]
        expressions = [_tagged_arguments(syntax, tool) for tool in tools]
    elif isinstance(syntax, BareArguments):
        shared_rules = _bare_object_rules(syntax.quote)
        expressions = [_bare_arguments(tool) for tool in tools]
    else:
        shared_rules = []
        expressions = [_json_arguments(tool) for tool in tools]
    return shared_rules + [f"arguments_{index}: {expression}" for index, expression in enumerate(expressions)]


def _json_arguments(tool: Tool) -> str:
    schema = json.loads(tool.parameters) | {"type": "object"}
    return f"SPACE? {_json(schema, strict=tool.strict)}"


def _bare_object_rules(quote: str) -> list[str]:
    return [
        f"string[lazy]: TEXT {_literal(quote)}",
        r"SCALAR: /true|false|null|-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
        f'value: {_literal(quote)} string | SCALAR | object | "[" (value ("," value)*)? "]"',
        r'entry: /[^\s:,{}\[\]<]+/ ":" value',
        'object: "{" (entry ("," entry)*)? "}"',
    ]


def _bare_arguments(tool: Tool) -> str:
    """llguidance applies a schema only to JSON, so bare arguments are well formed but may not follow the schema."""
    if tool.strict:
        raise Refusal(f"strict is not supported with the target's form of calls; leave it out of {tool.name}")
    return "object"


def _tagged_arguments(tags: TaggedArguments, tool: Tool) -> str:
    """The arguments must come in the schema's order, and each that is not required may be left out."""
    schema = json.loads(tool.parameters)
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise schema_refusal(f"the parameters of {tool.name} are malformed")
    # Each parameter becomes a schema of its own, so each needs a copy of what its $refs may point to.
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    if len(json.dumps(definitions)) * len(properties) > _MAX_REPEATED_DEFINITIONS_BYTES:
        raise schema_refusal(f"the definitions of {tool.name}, repeated for each of its parameters, are over 1 MB")
    arguments = []
    for key, parameter in properties.items():
        value_schema = definitions | parameter if isinstance(parameter, dict) else {}
        opening_tag = _literal(tags.before_key + key + tags.before_value)
        argument = f"(SPACE? {opening_tag} {_tagged_value(value_schema, tags.after_value, strict=tool.strict)})"
        arguments.append(argument if key in required else f"{argument}?")
    return " ".join(arguments) or '""'


def _tagged_value(schema: dict[str, Any], closing_tag: str, *, strict: bool) -> str:
    """Returns the expression for one value and its closing tag. Of a string's constraints, only `enum` is enforced."""
    if not allows_string(schema):
        return _json(schema, strict=strict) + _marker(closing_tag)
    choices = schema.get("enum")
    if choices and isinstance(choices, list):
        literals = [_literal(f"{choice}{closing_tag.rstrip()}") for choice in choices]
        return f"({' | '.join(literals)})"
    return "string"


def _json(schema: dict[str, Any], *, strict: bool) -> str:
    """If a schema has keywords that no grammar can enforce, llguidance refuses it if `strict`, or else ignores them."""
    options = _STRICT_JSON_OPTIONS if strict else _LENIENT_JSON_OPTIONS
    return f"%json {json.dumps(schema | {'x-guidance': options})} "


def _marker(text: str) -> str:
    """llguidance's lexer never backtracks, so the white space at the start of a marker must be a separate lexeme."""
    literal = _literal(text.strip())
    return f"SPACE? {literal}" if text[:1].isspace() else literal


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
