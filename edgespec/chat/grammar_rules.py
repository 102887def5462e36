"""Writes the grammar of a request's reply, in llguidance's dialect of Lark.

There are two kinds. If the request has a JSON Schema or requires a tool call, the whole reply after any thinking is
constrained. If it only offers tools, the reply is free text until the model starts a call, and then that call's
arguments are constrained.

In this dialect, `%json {...}` stands for any JSON that follows a schema, and a rule marked `[lazy]` ends at its first
match. So `thought[lazy]: TEXT /</think>/` is any text up to and including the first `</think>`.
"""

import json

from edgespec.chat.budget import Budget
from edgespec.chat.harmony.rules import message_rules
from edgespec.chat.lark import TERMINALS, json_value, literal, marker
from edgespec.chat.output_format import BareArguments, TaggedArguments, ToolCallFormat, marker_pattern
from edgespec.chat.schemas import enforceable_schema, without_unlisted_keys
from edgespec.chat.tagged_rules import shared_tagged_rules, tagged_rules
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.messages import Open
from edgespec.core.prompt import Tool


def write_grammar(request: Open, vocabulary: Vocabulary) -> str:
    """Raises a Refusal if the request's tools cannot be expressed in the model's tool call format."""
    call_format = vocabulary.output_format.calls
    budget = Budget()
    rules = list(TERMINALS)
    if request.callable_tools:
        if not call_format:
            raise Refusal("tools need a chat template; leave them out, or serve the model with --chat-template")
        rules += _argument_rules(call_format, request.callable_tools, budget)
    json_answer = ""
    if request.json_schema and request.tool_choice != "required":
        schema = enforceable_schema(json.loads(request.json_schema), budget, strict=request.strict_schema)
        json_answer = json_value(schema, strict=request.strict_schema)
    if markers := vocabulary.output_format.harmony:
        rules += message_rules(request, markers, vocabulary.first_part(request), json_answer)
    else:
        rules += _reply_rules(request, vocabulary, json_answer)
    return "\n".join(rules)


def _reply_rules(request: Open, vocabulary: Vocabulary, json_answer: str) -> list[str]:
    """Defines `start`. `json_answer` is the expression that the answer must match, or "" if the request has none."""
    call_format = vocabulary.output_format.calls
    tools = request.callable_tools
    rules = []
    # The expressions for what may follow the thinking.
    answers = []
    if tools and call_format:
        allows_more_calls = call_format.between is not None and not request.one_call
        if not (json_answer or request.tool_choice == "required"):
            return _free_text_rules(call_format, tools, allows_more_calls)
        rules.append(_call_rule(call_format, tools))
        more_calls = f"({marker(call_format.between or '')} call)*" if allows_more_calls else ""
        answers.append(f"{literal(call_format.opening)} call {more_calls} {marker(call_format.closing)}")
    if json_answer:
        answers.append(json_answer)

    thought = ""
    if thinking := vocabulary.output_format.thinking:
        rules.append(f"thought[lazy]: TEXT /{marker_pattern(thinking.closing)}/")
        first_part = vocabulary.first_part(request)
        if first_part == "thinking":
            thought = "thought SPACE?"
        elif first_part == "before_thinking":
            thought = f"({literal(thinking.opening)} thought SPACE?)?"
    return [*rules, f"start: {thought} ({' | '.join(answers)})"]


def _enforceable_tool(tool: Tool, budget: Budget) -> Tool:
    parameters = without_unlisted_keys(json.loads(tool.parameters) | {"type": "object"})
    schema = enforceable_schema(parameters, budget, strict=tool.strict, tool_name=tool.name)
    return tool._replace(parameters=json.dumps(schema))


def _call_rule(call_format: ToolCallFormat, tools: list[Tool]) -> str:
    """Defines `call` as any tool's name, followed by that tool's arguments."""
    calls = [f"{marker(tool.name + call_format.after_name)} arguments_{index}" for index, tool in enumerate(tools)]
    return f"call: {' | '.join(calls)}"


def _free_text_rules(call_format: ToolCallFormat, tools: list[Tool], allows_more_calls: bool) -> list[str]:
    """Defines `start` as any text, except that a call's marker and a tool's name must be followed by its arguments."""
    rules = []
    branches = []
    names = [tool.name + call_format.after_name for tool in tools]
    for index, name in enumerate(names):
        headers = "|".join(marker_pattern(before + name) for before in call_format.before_name)
        rules.append(f"head_{index}[lazy]: TEXT /{headers}/")
        # If no marker follows a name, the lazy rule for `weather` also matches the start of `weather_now`. The longer
        # name must then continue from the shorter one's rule.
        shortest = min((other for other in names if name.startswith(other)), key=len)
        branches.append(f"head_{names.index(shortest)} {literal(name.removeprefix(shortest))} arguments_{index}")
    any_call = " | ".join(branches)
    closing = marker(call_format.closing)
    if not allows_more_calls:
        return [*rules, f"start: ({any_call}) {closing} | TEXT"]
    # Tagged arguments have no closing bracket, so the marker must end them before free text can resume.
    call_end = closing if isinstance(call_format.arguments, TaggedArguments) else ""
    return [*rules, f"start: (({any_call}) {call_end})* TEXT"]


def _argument_rules(call_format: ToolCallFormat, tools: list[Tool], budget: Budget) -> list[str]:
    """Defines `arguments_0`, `arguments_1` and so on, one for each tool, and any rules that those share."""
    syntax = call_format.arguments
    if isinstance(syntax, BareArguments):
        rules = [f"arguments_{index}: {_bare_arguments(tool)}" for index, tool in enumerate(tools)]
        return _bare_object_rules(syntax.quote) + rules
    rules = shared_tagged_rules(syntax) if isinstance(syntax, TaggedArguments) else []
    for index, tool in enumerate(_enforceable_tool(each, budget) for each in tools):
        if isinstance(syntax, TaggedArguments):
            rules += tagged_rules(syntax, tool, f"arguments_{index}", budget)
        else:
            rules.append(f"arguments_{index}: SPACE? {json_value(json.loads(tool.parameters), strict=tool.strict)}")
    return rules


def _bare_object_rules(quote: str) -> list[str]:
    return [
        f"string[lazy]: TEXT {literal(quote)}",
        r"SCALAR: /true|false|null|-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
        f'value: {literal(quote)} string | SCALAR | object | "[" (value ("," value)*)? "]"',
        r'entry: /[^\s:,{}\[\]<]+/ ":" value',
        'object: "{" (entry ("," entry)*)? "}"',
    ]


def _bare_arguments(tool: Tool) -> str:
    """llguidance applies a schema only to JSON, so bare arguments are well formed but may not follow the schema."""
    if tool.strict:
        raise Refusal(f"strict is not supported with the target's form of calls; leave it out of {tool.name}")
    return "object"
