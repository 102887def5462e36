"""The Responses API, through the real `openai` package. Its own types check the shape of every object and event."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from edgespec.core.errors import EdgespecError
from edgespec.core.messages import Commit, Logprob, Logprobs
from edgespec.core.prompt import Message, TextPart, Tool, ToolCall
from tests.app.test_app import CITY, ESSAY, chat, client_of

CALLS = (ToolCall("a1", "weather", '{"city": "Bern"}'), ToolCall("b2", "weather", '{"city": "Thun"}'))
THINKS_SPEAKS_AND_CALLS = [
    Commit(9, (0,), "", reasoning="Two ", cached_tokens=7),
    Commit(10, (0,), "Let me ", reasoning="cities."),
    Commit(11, (0,), "look."),
    Commit(12, (0,), "", tool_calls=CALLS, finish_reason="tool_calls"),
]
WEATHER_TOOL = {"type": "function", "name": "weather", "description": "d", "parameters": CITY, "strict": True}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def client(scripted_client, engine):
    return scripted_client


def respond(client, **fields):
    answer = client.responses.with_raw_response.create(**{"model": "any", "input": "Hi"} | fields)
    return Response.model_validate_json(answer.text)


def read_events(client, **fields):
    with client.responses.with_streaming_response.create(model="any", input="Hi", stream=True, **fields) as answer:
        blocks = answer.text().strip().split("\n\n")
    events = []
    for block in blocks:
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(items):
    return [item.model_dump(exclude={"id"}) for item in items]


def test_a_stream_has_openais_sequence_of_events(client, engine):
    engine.steps = THINKS_SPEAKS_AND_CALLS
    events = read_events(client, tools=[WEATHER_TOOL])

    def text_item(kind):
        inside = ["content_part.added", f"{kind}.delta", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *inside, "output_item.done"]

    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    expected = ["created", "in_progress", *text_item("reasoning_text"), *text_item("output_text"), *call, *call]
    assert [event.type.removeprefix("response.") for event in events] == [*expected, "completed"]
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert all(event.item_id == output[event.output_index].id for event in events if hasattr(event, "item_id"))
    assert without_ids(output) == without_ids(respond(client).output)


def test_the_clients_stream_helper_builds_the_response(client, engine):
    engine.steps = THINKS_SPEAKS_AND_CALLS
    with client.responses.stream(model="gpt-5", input="Hi", tools=[WEATHER_TOOL]) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    thinking, _, *calls = response.output
    assert snapshots == ["Let me ", "Let me look."]
    assert (response.status, response.model, response.output_text) == ("completed", "scripted", "Let me look.")
    assert thinking.content[0].text == "Two cities."
    assert [(call.call_id, call.parsed_arguments["city"]) for call in calls] == [("a1", "Bern"), ("b2", "Thun")]
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (4, 2)
    assert usage.input_tokens_details.cached_tokens == 7


def test_thinking_is_a_summary_for_a_client_that_asks_for_one(client, engine):
    engine.steps = THINKS_SPEAKS_AND_CALLS
    events = read_events(client, reasoning={"summary": "auto"})
    deltas = [event.delta for event in events if event.type == "response.reasoning_summary_text.delta"]
    thinking = events[-1].response.output[0]
    assert (deltas, thinking.summary[0].text, thinking.content) == (["Two ", "cities."], "Two cities.", None)


@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
def test_output_that_is_sent_back_becomes_one_turn_of_the_chat(client, engine, reasoning):
    engine.steps = THINKS_SPEAKS_AND_CALLS
    history = [
        {"role": "developer", "content": "Use tools."},
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        *respond(client, reasoning=reasoning).output,
        {"type": "function_call_output", "call_id": "a1", "output": "Yes"},
        {"type": "function_call_output", "call_id": "b2", "output": [{"type": "input_text", "text": "No"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "from another server"},
        {"type": "item_reference", "id": "rs_2"},
    ]
    respond(client, instructions="Be brief.", input=history)
    assert engine.replies[-1].request.prompt.messages == (
        Message.from_text("system", "Be brief."),
        Message.from_text("system", "Use tools."),
        Message.from_text("user", "Rain?"),
        Message("assistant", (TextPart("Let me look."),), "Two cities.", CALLS),
        Message("tool", (TextPart("Yes"),), tool_call_id="a1"),
        Message("tool", (TextPart("No"),), tool_call_id="b2"),
    )


def test_settings_reach_the_engine_and_are_repeated_in_the_response(client, engine):
    settings = {
        "instructions": "Be brief.",
        "max_output_tokens": 9,
        "metadata": {"title": "Rain"},
        "parallel_tool_calls": False,
        "temperature": 0.5,
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}},
        "tool_choice": {"type": "function", "name": "weather"},
        "tools": [WEATHER_TOOL],
        "top_p": 0.9,
    }
    assert respond(client, **settings).to_dict().items() >= settings.items()
    request = engine.replies[0].request
    assert (request.max_tokens, request.sampling.temperature, request.sampling.top_p) == (9, 0.5, 0.9)
    assert (json.loads(request.json_schema), request.strict_schema) == (CITY, True)
    assert request.tools == (Tool("weather", "d", json.dumps(CITY), strict=True),)
    assert (request.tool_choice, request.only_tool, request.one_call) == ("required", "weather", True)


def test_what_frameworks_send_by_default_changes_nothing(client, engine):
    defaults = {"store": True, "tools": [], "include": ["reasoning.encrypted_content"], "truncation": "auto"}
    defaults |= {"background": False, "previous_response_id": None, "tool_choice": "auto", "prompt_cache_key": "k"}
    defaults |= {"text": {"verbosity": "low"}, "reasoning": {"effort": None}, "service_tier": "auto", "user": "u"}
    assert respond(client, **defaults, extra_body={"seed": 1}).store is False
    respond(client, extra_body={"seed": 1})
    assert engine.replies[0].request == engine.replies[1].request


def test_half_an_emoji_is_mended_wherever_the_response_repeats_it(client):
    body = {"input": "a\ud83d", "instructions": "b\ud83d", "metadata": {"title": "c\ud83d"}}
    response = client.post("/responses", content=json.dumps(body), cast_to=Response)
    assert (response.instructions, response.metadata) == ("b�", {"title": "c�"})


@pytest.mark.parametrize(("text", "thinking"), [("Par", ""), ("", "Hmm"), ("", "")])
def test_a_reply_that_reaches_its_limit_is_incomplete(client, engine, text, thinking):
    engine.steps = [Commit(9, (0,), text, reasoning=thinking, finish_reason="length")]
    last_event = read_events(client)[-1]
    assert last_event.type == "response.incomplete"
    for response in (last_event.response, respond(client)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.status for item in response.output] == ["incomplete"]


def test_log_probabilities_are_given_for_the_answer_only(client, engine):
    def step(piece, text="", **fields):
        entry = Logprob(0, piece, -0.5)
        return Commit(9, (0,), text, logprobs=(Logprobs(entry, (entry,)),), **fields)

    engine.steps = [step(b"Hmm", reasoning="Hmm"), step(b"\xc3"), step(b"\xa9", text="é")]
    events = read_events(client, include=["message.output_text.logprobs"], top_logprobs=1)
    (part,) = events[-1].response.output[1].content
    assert [entry.bytes for entry in part.logprobs] == [[0xC3], [0xA9]]
    assert engine.replies[0].request.logprobs == 1


def test_a_stream_that_fails_ends_with_an_error_and_a_failed_response(client, engine):
    engine.error = EdgespecError("gone")
    *_, error, failed = read_events(client)
    assert (error.type, error.message) == ("error", "gone")
    assert (failed.type, failed.response.status, failed.response.error.message) == ("response.failed", "failed", "gone")
    with pytest.raises(openai.APIError, match="gone"):
        list(client.responses.create(model="any", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"conversation": {"id": "conv_1"}}, "conversation is not supported"),
        ({"background": True}, "background is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt is not supported"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference.*set store to false"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "mcp_call"}]}, "mcp_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "takes no images"),
        ({"input": []}, "input has no message"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        respond(client, **fields)
    assert caught.value.type == "invalid_request_error"


def test_a_response_cannot_be_fetched_again(client):
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        client.responses.retrieve(respond(client).id)


def test_a_real_response_has_the_text_and_counts_of_the_same_chat_even_without_v1(tiny_daemon):
    with client_of(tiny_daemon.http) as client:
        completion = chat(client, ESSAY, seed=5, max_tokens=6)
        client.base_url = tiny_daemon.http.address
        response = respond(client, input=ESSAY[0]["content"], max_output_tokens=6, extra_body={"seed": 5})
    assert (response.output_text, response.status) == (completion.choices[0].message.content, "incomplete")
    assert (response.usage.input_tokens, response.usage.output_tokens, response.usage.total_tokens) == (37, 6, 43)


def test_a_real_response_is_parsed_into_its_pydantic_model(tiny_app):
    class Town(pydantic.BaseModel):
        size: Literal["small", "large"]
        is_capital: bool

    ask = {"model": "any", "input": "Describe Bern.", "text_format": Town, "extra_body": {"seed": 1}}
    with client_of(tiny_app) as client:
        parsed = client.responses.parse(**ask).output_parsed
        with client.responses.stream(**ask) as stream:
            assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Town)
