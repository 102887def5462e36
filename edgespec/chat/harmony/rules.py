"""Writes the grammar of a harmony reply's messages, in llguidance's dialect of Lark.

`<[12]>` stands for the token with the id 12. grammar.py makes special tokens of the markers, and no text matches those.
So `TEXT` ends at the next marker, and JSON cannot have one in a string.
"""

from edgespec.chat.harmony.headers import CONTENT_TYPES, FUNCTIONS
from edgespec.chat.lark import literal
from edgespec.chat.output_format import FirstPart, HarmonyTokens
from edgespec.core.messages import Open


def message_rules(request: Open, markers: HarmonyTokens, first_part: FirstPart, json_answer: str) -> list[str]:
    """Defines `start`. Each tool's `arguments_N` must be defined already.

    `json_answer` is the expression that the answer must match, or "" if the request has none.
    """
    may_think = first_part in ("before_thinking", "thinking")
    must_call = request.tool_choice == "required"
    rules = _header_rules(markers)
    # The messages that may come before the last, and those that may be the last.
    earlier = ["thinking_header TEXT"] if may_think else []
    last = []
    if request.callable_tools:
        rules += _call_rules(request, may_think)
        last.append("call")
    if json_answer:
        last.append(f"final_header {json_answer}")
    elif not must_call:
        free_text = "(final_header | preamble_header) TEXT"
        earlier.append(free_text)
        last.append(free_text)

    messages = f"({' | '.join(last)})"
    if earlier:
        # A model that would rather answer than call could otherwise start one thought after another.
        repeat = "?" if must_call else "*"
        messages = f"(({' | '.join(earlier)}) next_message){repeat} {messages}"
    if first_part == "thinking":
        return [*rules, f"start: TEXT next_message {messages}"]
    if first_part != "answer":
        return [*rules, f"start: {messages}"]

    # The prompt has opened the answer, which a call can follow only as a new message.
    if must_call:
        return [*rules, "start: next_message call"]
    if json_answer:
        return [*rules, f"start: {json_answer}" + (" | next_message call" if request.callable_tools else "")]
    return [*rules, f"start: TEXT (next_message {messages})?"]


def _header_rules(markers: HarmonyTokens) -> list[str]:
    """Headers vary, and one that the grammar refused halfway would be forced into another kind of message."""
    return [
        *(f"{name}_token: <[{token}]>" for name, token in markers._asdict().items()),
        'next_message: end_token start_token "assistant"',
        'content_type: " "? constrain_token " "? CONTENT_TYPE | " " CONTENT_TYPE',
        f"CONTENT_TYPE: {' | '.join(map(literal, CONTENT_TYPES))}",
        'stray_channel: channel_token "commentary" " to=assistant"?',
        'thinking_header: stray_channel? channel_token "analysis" message_token',
        'preamble_header: channel_token "commentary" message_token',
        'final_header: stray_channel? channel_token "final" content_type? message_token',
    ]


def _call_rules(request: Open, may_think: bool) -> list[str]:
    """The model also calls tools from its thinking channel."""
    channels = '"commentary" | "analysis"' if may_think else '"commentary"'
    calls = []
    for index, tool in enumerate(request.callable_tools):
        recipient = literal(f" to={FUNCTIONS}{tool.name}")
        header = f"({recipient} call_channel | call_channel {recipient}) content_type? message_token"
        calls.append(f"{header} arguments_{index}")
    return [f"call_channel: channel_token ({channels})", f"call: {' | '.join(calls)}"]
