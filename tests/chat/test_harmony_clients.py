"""gpt-oss through the official clients of each API, whole and streamed.

No weights of gpt-oss run. A script stands in for the model, or else a tiny random model that its grammar steers.
"""

import json

import anthropic
import jsonschema
import ollama
import openai
import pytest

from edgespec.core.messages import Commit
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.chat.gpt_oss import loaded_model, write_model
from tests.chat.letters import tool
from tests.conftest import serving

CITY = {"type": "object", "properties": {"city": {"enum": ["Bern", "Köln"]}}, "required": ["city"]}
TOOLS = [tool(CITY, "weather")]
USER = {"role": "user", "content": "Rain?"}
CALLING = (
    "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
    '<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Köln"}'
    "<|call|>"
)
ANSWERING = "<|channel|>analysis<|message|>It is wet.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
PROMPT_AFTER_RESULT = (
    "Rain?<|end|><|start|>assistant<|channel|>analysis<|message|>Look it up.\n\nOne moment.<|end|>"
    '<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>'
    '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"WET"<|end|><|start|>assistant'
)


class ScriptedGptOss(ScriptedEngine):
    """Calls the tool, or answers if the prompt ends with that call and its result. Each token is one commit."""

    def __init__(self, model):
        super().__init__([])
        self._model = model

    def start_reply(self, request, user, follower=None):
        encoded = self._model.template.encode(request)
        reply = ANSWERING if self._model.spell(encoded.prompt_token_ids).endswith(PROMPT_AFTER_RESULT) else CALLING
        assert self._model.allows(encoded, reply)
        tokens = self._model.tokens(reply)
        deltas = enumerate(self._model.deltas(encoded, tokens))
        self.steps = [Commit(index, (tokens[index],), **delta._asdict()) for index, delta in deltas]
        return super().start_reply(request, user, follower)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with loaded_model(tmp_path_factory.mktemp("gpt-oss")) as model, serving_http(ScriptedGptOss(model)) as server:
        yield server.address


def openai_client(address):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address.rstrip('/')}/v1", api_key="unused", http_client=http_client)


def test_a_call_and_its_result_through_chat_completions(address):
    with openai_client(address) as client:
        [choice] = client.chat.completions.create(model="m", messages=[USER], tools=TOOLS).choices
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
        assert choice.finish_reason == "tool_calls"
        chat = [USER, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "WET"}]
        stream = client.chat.completions.create(model="m", messages=chat, tools=TOOLS, stream=True)
        deltas = [chunk.choices[0].delta for chunk in stream]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "It is wet."
    assert "".join(delta.content or "" for delta in deltas) == "Yes."


@pytest.mark.long
def test_a_call_and_its_result_through_responses(address):
    ask = {"model": "m", "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    with openai_client(address) as client:
        with client.responses.stream(input=[USER], **ask) as stream:
            items = stream.get_final_response().output
        assert [item.type for item in items] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": "WET"}
        response = client.responses.create(input=[USER, *items, result], **ask)
    assert (response.output[0].content[0].text, response.output_text) == ("It is wet.", "Yes.")


@pytest.mark.long
def test_a_call_and_its_result_through_anthropics_api(address):
    ask = {"model": "m", "max_tokens": 2000, "tools": [{"name": "weather", "input_schema": CITY}]}
    ask["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=address, api_key="unused", http_client=http_client) as client:
        with client.messages.stream(messages=[USER], **ask) as stream:
            blocks = stream.get_final_message().content
        assert [block.type for block in blocks] == ["thinking", "text", "tool_use"]
        result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "WET"}
        chat = [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        thinking, answer = client.messages.create(messages=chat, **ask).content
    assert (thinking.thinking, answer.text) == ("It is wet.", "Yes.")


@pytest.mark.long
def test_a_call_and_its_result_through_ollamas_api(address):
    with ollama.Client(address, trust_env=False) as client:
        message = client.chat("m", [USER], tools=TOOLS, think="high").message
        assert (message.thinking, message.content) == ("Look it up.", "One moment.")
        chat = [USER, message, {"role": "tool", "tool_name": "weather", "content": "WET"}]
        messages = [chunk.message for chunk in client.chat("m", chat, tools=TOOLS, stream=True)]
    assert "".join(message.thinking or "" for message in messages) == "It is wet."
    assert "".join(message.content or "" for message in messages) == "Yes."


@pytest.mark.long
def test_a_real_daemon_steers_a_random_model_to_a_call_and_to_a_schema(tmp_path):
    ask = {"model": "m", "messages": [USER], "reasoning_effort": "none", "seed": 0}
    schema = {"name": "city", "schema": CITY | {"additionalProperties": False}}
    with (
        serving("--policy=fixed", "--http=127.0.0.1:0", "--context=1024", target=write_model(tmp_path)) as daemon,
        openai_client(daemon.http.address) as client,
    ):
        [called] = client.chat.completions.create(tools=TOOLS, tool_choice="required", **ask).choices
        response_format = {"type": "json_schema", "json_schema": schema}
        [answered] = client.chat.completions.create(response_format=response_format, **ask).choices
    assert (called.finish_reason, answered.finish_reason) == ("tool_calls", "stop")
    jsonschema.validate(json.loads(called.message.tool_calls[0].function.arguments), CITY)
    jsonschema.validate(json.loads(answered.message.content), CITY)
