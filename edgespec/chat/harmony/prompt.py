"""Fits a request to gpt-oss's chat template, which would refuse or misprint much of what clients send."""

import json
from dataclasses import dataclass, field, replace
from itertools import groupby

from edgespec.chat.harmony.headers import EMPTY_THINKING
from edgespec.core.messages import Open
from edgespec.core.prompt import MAX_MESSAGES, ChatPrompt, Message, Tool, ToolCall, check_prompt_size

# The template prints any level, but the model was trained on low, medium and high.
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def fit_to_template(request: Open) -> Open:
    """Under `tool_choice: "none"` the tools are left out, because no grammar would keep the model from calling one."""
    prompt = request.prompt
    if not isinstance(prompt, ChatPrompt):
        return request
    # Each call becomes a message.
    check_prompt_size(sum(len(message.tool_calls) or 1 for message in prompt.messages), MAX_MESSAGES, "messages")
    messages: list[Message] = []
    for uses_tools, group in groupby(prompt.messages, lambda message: message.uses_tools):
        run = list(group)
        messages += _one_call_at_a_time(run) if uses_tools else run
    prompt = replace(prompt, messages=tuple(messages), template_variables=_with_known_effort(prompt.template_variables))
    tools = tuple(map(_with_printable_defaults, request.tools)) if request.callable_tools else ()
    return request.copy_unchecked(prompt=prompt, tools=tools)


def skip_thinking(request: Open) -> str:
    """Returns the text that switches thinking off, when it follows the prompt. The template has no such switch."""
    return EMPTY_THINKING if request.callable_tools else "<|channel|>final<|message|>"


def _with_known_effort(template_variables: str) -> str:
    variables = json.loads(template_variables or "{}")
    if variables.get("enable_thinking") is False:
        variables.setdefault("reasoning_effort", "low")
    effort = variables.get("reasoning_effort")
    if isinstance(effort, str):
        variables["reasoning_effort"] = _NEAREST_EFFORTS.get(effort, effort)
    return json.dumps(variables)


def _with_printable_defaults(tool: Tool) -> Tool:
    """The template fails on the default of an `enum` or a `oneOf`, unless it is a string."""
    parameters = json.loads(tool.parameters)
    properties = parameters.get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return tool._replace(parameters=json.dumps(parameters))


@dataclass
class _Exchange:
    """A message of the assistant's with one call, and the results that answer it."""

    message: Message
    results: list[Message] = field(default_factory=list)

    @property
    def call(self) -> ToolCall:
        return self.message.tool_calls[0]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Gives each call a message of its own, and puts its result right after it.

    The template prints only a message's first call, and credits every result to the last call that it printed.
    """
    results_without_call = []
    exchanges: list[_Exchange] = []
    for message in messages:
        if message.role != "tool":
            exchanges += map(_Exchange, _split_calls(message))
        elif exchanges:
            _exchange_of(message, exchanges).results.append(message)
        else:
            results_without_call.append(message)
    return results_without_call + [message for each in exchanges for message in (each.message, *each.results)]


def _split_calls(message: Message) -> list[Message]:
    """The template prints a call's preamble as thinking, and refuses a call that has both. So the two are joined."""
    reasoning = "\n\n".join(text for text in (message.reasoning, message.text) if text)
    first, *others = (Message(message.role, (), tool_calls=(call,)) for call in message.tool_calls)
    return [first._replace(reasoning=reasoning), *others]


def _exchange_of(result: Message, exchanges: list[_Exchange]) -> _Exchange:
    """A result is matched by its id, or else by its tool's name, or else by its order."""
    unanswered = [each for each in exchanges if not each.results] or exchanges[-1:]
    same_id = (each for each in unanswered if each.call.id and each.call.id == result.tool_call_id)
    same_name = (each for each in unanswered if each.call.name == result.name)
    return next(same_id, None) or next(same_name, unanswered[0])
