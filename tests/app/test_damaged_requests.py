"""A body for Ollama's or Anthropic's API, with any one value replaced, is either taken or refused with a cause."""

import random

import pytest

from edgespec.app.anthropic.requests import read_request
from edgespec.app.ollama.requests import read_chat, read_generate
from edgespec.core.errors import UsageError
from tests.app.test_anthropic import WEATHER, text, user
from tests.app.test_ollama import ESSAY, SIZE
from tests.inputs.damage import in_table

ODD_VALUES = [None, True, False, -1, 0, 1.5, 1e400, "", "a", "\ud83d", [], [1], [None], [{}], {}, {"type": {}}]
OPTIONS = {"seed": 1, "top_k": 4, "num_predict": 9, "stop": ["a"], "temperature": 1, "repeat_penalty": 1, "tfs_z": 1}
OLLAMA = {"options": OPTIONS, "format": SIZE, "think": True, "logprobs": True, "top_logprobs": 1}
CHAT = OLLAMA | {
    "messages": [
        *ESSAY,
        {
            "role": "assistant",
            "thinking": "Hm",
            "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {}}}],
        },
        {"role": "tool", "tool_name": "f", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SIZE}}],
}
CALL = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
MESSAGES = {
    "max_tokens": 9,
    "system": [text("Be brief.")],
    "messages": [
        *ESSAY,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, CALL]},
        user({"type": "tool_result", "tool_use_id": "a", "content": [text("Rain")], "is_error": False}),
    ],
    "tools": [WEATHER],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["a"],
    "output_config": {"format": {"type": "json_schema", "schema": SIZE}},
}


@pytest.mark.parametrize(
    ("read", "body"),
    [(read_chat, CHAT), (read_generate, OLLAMA | {"prompt": "Hi", "system": "Be brief."}), (read_request, MESSAGES)],
)
def test_a_damaged_body_is_taken_or_refused(read, body):
    assert read(body)
    refusals = []
    for seed in range(1000):
        try:
            read(in_table(random.Random(seed), body, ODD_VALUES))
        except UsageError as error:
            refusals.append(str(error))
    assert refusals
    # Each message has a cause, and then a next step.
    assert [message for message in refusals if "; " not in message] == []
