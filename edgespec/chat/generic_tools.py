"""Tools for a model whose chat template has no form of calls that edgespec can parse.

The tools are described in the system prompt, and past calls and their results become ordinary turns. The grammar and
the parser treat `GENERIC_CALLS` like any format that was detected from a template.
"""

import json
from collections.abc import Sequence
from typing import Any

from edgespec.chat.layouts import Turn, merge_neighbours
from edgespec.chat.output_format import JsonArguments, ToolCallFormat

# A JSON list of calls in a tag, which is the form that SmolLM2 was trained on.
GENERIC_CALLS = ToolCallFormat(
    opening='<tool_call>[{"name": "',
    after_name='", "arguments": ',
    closing="}]</tool_call>",
    between='}, {"name": "',
    arguments=JsonArguments(),
)

_TOOL_LIST = "You have access to these tools:\n<tools>{}</tools>"
_HOW_TO_CALL = (
    "If a tool can help with the request, call it. To do so, your whole reply must be in this format:\n"
    '<tool_call>[{"name": "tool_name", "arguments": {"argument": "value"}}]</tool_call>\n'
    "The list may have several calls. You will then get their results. If no tool is needed, answer in plain text."
)
_DO_NOT_CALL = "Do not call a tool now. Answer in plain text."


def with_tools_described(turns: list[Turn], tools: Sequence[dict[str, Any]], *, may_call: bool) -> list[Turn]:
    """Returns the chat with the tools at the end of its first system message, which is added if there is none."""
    description = f"{_TOOL_LIST.format(_to_json(tools))}\n\n{_HOW_TO_CALL if may_call else _DO_NOT_CALL}"
    instruction = {"role": "system", "content": description}
    if turns[0]["role"] == "system":
        return merge_neighbours([turns[0], instruction]) + turns[1:]
    return [instruction, *turns]


def with_calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Returns the chat with each call in the assistant's text, and each run of results in one turn of the user's."""
    names_by_call_id = {}
    rewritten: list[Turn] = []
    follows_result = False
    for turn in turns:
        if turn["role"] == "tool":
            name = turn.get("name") or names_by_call_id.get(turn.get("tool_call_id", ""))
            opening = f"<tool_response name={_to_json(name)}>" if name else "<tool_response>"
            result = {"role": "user", "content": f"{opening}\n{turn['content']}\n</tool_response>"}
            rewritten += merge_neighbours([rewritten.pop(), result]) if follows_result else [result]
        elif calls := turn.get("tool_calls"):
            names_by_call_id |= {call["id"]: call["function"]["name"] for call in calls if call["id"]}
            text = f"<tool_call>{_to_json([call['function'] for call in calls])}</tool_call>"
            without_calls = {key: value for key, value in turn.items() if key != "tool_calls"}
            rewritten.append(without_calls | {"content": f"{turn['content']}\n{text}".lstrip()})
        else:
            rewritten.append(turn)
        follows_result = turn["role"] == "tool"
    return rewritten


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
