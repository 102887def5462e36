"""Tools for a model whose chat template has no form of calls that edgespec can parse.

The tools are described in the system prompt, and past calls and their results become ordinary turns. The grammar and
the parser treat `GENERIC_CALLS` like any format that was detected from a template.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from edgespec.chat.layouts import Turn
from edgespec.chat.output_format import JsonArguments, ToolCallFormat

# A JSON list of calls in a tag, which is the form that SmolLM2 was trained on.
GENERIC_CALLS = ToolCallFormat(
    opening='<tool_call>[{"name": "',
    after_name='", "arguments": ',
    closing="}]</tool_call>",
    between='}, {"name": "',
    arguments=JsonArguments(),
)

# A small model needs all of this. With less, SmolLM2-1.7B calls a tool to say hello, and again after its result.
_DEFAULT_ROLE = "You are a helpful assistant."
_TOOL_LIST = (
    "Most requests need no tool, and you answer those yourself in plain text.\n\n"
    "You have access to these tools:\n<tools>{}</tools>"
)
_HOW_TO_CALL = (
    "Only if the request asks for exactly what a tool does, call it in this format:\n"
    '<tool_call>[{"name": "tool_name", "arguments": {"argument": "value"}}]</tool_call>\n'
    "If none of the tools fits the request, do not call one. Answer in plain text."
)
_AFTER_RESULTS = "If that is enough, answer me in plain text."
_ANSWER_NOW = "Now answer me in plain text."


def with_tools_described(turns: list[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    """Returns the chat with the tools at the end of its first system message, which is added if there is none."""
    description = f"{_TOOL_LIST.format(_to_json(tools))}\n\n{_HOW_TO_CALL}"
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": f"{_DEFAULT_ROLE} {description}"}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{description}"}, *turns[1:]]


def with_calls_as_text(turns: list[Turn], *, may_call: bool = True) -> list[Turn]:
    """Returns the chat with each call in the assistant's text, and each run of results in one turn of the user's.

    A small model copies the form of its earlier turns. So unless the reply `may_call` a tool, the user tells of the
    calls instead, in words.
    """
    names_by_call_id: dict[str, str] = {}
    rewritten = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = [_result_as_text(turn, names_by_call_id) for turn in run]
            request = _AFTER_RESULTS if may_call else _ANSWER_NOW
            rewritten.append({"role": "user", "content": "\n\n".join([*results, request])})
            continue
        for turn in run:
            calls = turn.get("tool_calls", ())
            names_by_call_id |= {call["id"]: call["function"]["name"] for call in calls if call["id"]}
            if not calls:
                rewritten.append(turn)
            elif may_call:
                rewritten.append(_calls_as_text(turn))
            else:
                rewritten += _calls_in_words(turn)
    return rewritten


def _calls_as_text(turn: Turn) -> Turn:
    calls = _to_json([call["function"] for call in turn["tool_calls"]])
    return _without_calls(turn) | {"content": f"{turn['content']}\n<tool_call>{calls}</tool_call>".lstrip()}


def _calls_in_words(turn: Turn) -> list[Turn]:
    sentences = []
    for call in turn["tool_calls"]:
        arguments = ", ".join(f"{name} {_to_json(value)}" for name, value in call["function"]["arguments"].items())
        sentences.append(f"The tool {call['function']['name']} was called with {arguments or 'no arguments'}.")
    told = {"role": "user", "content": "\n".join(sentences)}
    return [_without_calls(turn), told] if turn["content"] else [told]


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}


def _result_as_text(turn: Turn, names_by_call_id: dict[str, str]) -> str:
    name = turn.get("name") or names_by_call_id.get(turn.get("tool_call_id", ""))
    source = f"The tool {name}" if name else "The tool"
    return f"{source} returned:\n{turn['content']}"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
