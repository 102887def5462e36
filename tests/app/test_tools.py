"""Tool calls and thinking through the real `openai` package. SmolLM2 shares its turn markers with Qwen."""

import json

import jsonschema
import pytest

from tests.app.test_app import client_of
from tests.chat.test_template import TOOLS, WEATHER
from tests.conftest import SMALL, app_on, serving
from tests.tiny import template_path

RAIN = [{"role": "user", "content": "Will it rain in Bern in 3 days?"}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # This is Qwen3's template, changed to open the thinking itself as later ones do, and saved as Notepad would.
    source = template_path("Qwen-Qwen3-0.6B").read_text() + "{% if enable_thinking %}<think>\n{% endif %}"
    path = tmp_path_factory.mktemp("template") / "qwen.jinja"
    path.write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    with (
        serving("--chat-template", str(path), "--context=1024", "--alias=office", "--drafter", SMALL) as daemon,
        app_on(daemon.address, "--drafter=auto") as app,
        client_of(app) as client,
    ):
        yield client


def test_a_call_comes_whole_and_streamed_and_its_result_goes_back(client):
    ask = {"model": "any", "tools": TOOLS[:1], "seed": 1, "reasoning_effort": "none", "max_tokens": 100}
    forced = {"messages": RAIN, "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(**ask, **forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ask, **forced, stream=True)]
    (streamed,) = (part for delta in deltas for part in delta.tool_calls or ())
    assert (streamed.index, streamed.id, streamed.function.arguments) == (0, call.id, call.function.arguments)

    messages = [*RAIN, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It will rain."}]
    for how in ("auto", "none"):
        (choice,) = client.chat.completions.create(
            **ask | {"max_tokens": 5}, messages=messages, tool_choice=how
        ).choices
        assert (bool(choice.message.content), choice.message.tool_calls) == (True, None)


@pytest.mark.parametrize("thinks", [True, False])
def test_thinking_streams_under_both_names_unless_the_template_is_told_otherwise(client, thinks):
    extra = {"chat_template_kwargs": {"enable_thinking": thinks}}
    chunks = client.chat.completions.create(
        model="any", messages=RAIN, temperature=0, max_tokens=6, stream=True, extra_body=extra
    )
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    thought, answer = ("".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning_content", "content"))
    assert (bool(thought), bool(answer)) == (thinks, not thinks)
    assert [delta.get("reasoning") for delta in deltas] == [delta.get("reasoning_content") for delta in deltas]


def test_a_call_through_the_responses_api_is_parsed_and_its_output_makes_the_same_prompt_as_a_chats(client):
    ask = {"model": "any", "tools": [{"type": "function", "strict": True, **TOOLS[0]["function"]}]}
    ask |= {"reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 100}
    with client.responses.stream(**ask, **forced, input=RAIN) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(call.parsed_arguments, WEATHER)

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "It will rain."}
    response = client.responses.create(**ask, input=[*RAIN, call, output], max_output_tokens=3, tool_choice="none")
    chat_call = {"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    messages = [
        *RAIN,
        {"role": "assistant", "tool_calls": [chat_call]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "It will rain."},
    ]
    completion = client.chat.completions.create(
        model="any",
        messages=messages,
        tools=TOOLS[:1],
        tool_choice="none",
        reasoning_effort="none",
        seed=1,
        max_tokens=3,
    )
    assert response.usage.input_tokens == completion.usage.prompt_tokens
    assert response.output_text == completion.choices[0].message.content


def test_the_model_goes_by_its_alias_whatever_name_a_request_gives(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == ("office", 1024)
    assert client.chat.completions.create(model=SMALL, messages=RAIN, max_tokens=1).model == "office"
    assert client.responses.create(model="gpt-5", input=RAIN, max_output_tokens=1).model == "office"
