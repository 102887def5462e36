"""Anthropic's Messages API, through the real `anthropic` package."""

import json
from contextlib import contextmanager
from typing import Literal

import anthropic
import pydantic
import pytest

from edgespec.core.errors import BusyError, EdgespecError
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import events, request
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.app.test_ollama import ESSAY, SIZE, THINKS_AND_CALLS

ASK = {"model": "any", "max_tokens": 8, "messages": ESSAY}
GREEDY = {"extra_body": {"temperature": 0}}
CACHED = {"cache_control": {"type": "ephemeral"}}
WEATHER = {"name": "weather", "description": "The forecast", "input_schema": SIZE}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def client_of(server, api_key="unused"):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.address, api_key=api_key, max_retries=0, http_client=http_client)


@pytest.fixture(scope="module")
def client(tiny_daemon):
    with client_of(tiny_daemon.http) as client:
        yield client


@contextmanager
def serving_client(engine):
    with serving_http(engine) as server, client_of(server) as client:
        server.client = client
        server.last_request = lambda: engine.replies[-1].request
        yield server


@pytest.fixture(scope="module")
def scripted():
    with serving_client(ScriptedEngine(THINKS_AND_CALLS)) as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    """Returns a function that gets a message from a client, in one of the two ways."""

    def streamed(client, **settings):
        with client.messages.stream(**settings) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else lambda client, **settings: client.messages.create(**settings)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def ollama_text(server, messages):
    body = {"messages": messages, "stream": False, "options": {"temperature": 0, "num_predict": 8}}
    return json.load(request(server, "/api/chat", body))["message"]["content"]


def test_a_message_has_the_text_of_the_other_apis(client, tiny_daemon, create):
    expected = ollama_text(tiny_daemon.http, ESSAY)
    message = create(client, **ASK, **GREEDY, metadata={"user_id": "ada"})
    assert (message.role, message.content[0].text, message.stop_reason) == ("assistant", expected, "max_tokens")
    usage = message.usage
    # The template's 30 tokens, and the message's 7.
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (37, 8)


def test_cached_tokens_are_counted_apart_from_the_rest_of_the_prompt(scripted, create):
    usage = create(scripted.client, **ASK).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens, usage.output_tokens) == (5, 2, 4)


def test_a_stop_sequence_is_named(client, tiny_daemon, create):
    stop = ollama_text(tiny_daemon.http, ESSAY)[-2:]
    message = create(client, **ASK, **GREEDY, stop_sequences=["never said", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_a_last_message_from_the_assistant_is_continued(client, tiny_daemon):
    messages = [*ESSAY, {"role": "assistant", "content": "Rivers are"}]
    expected = ollama_text(tiny_daemon.http, messages)
    assert client.messages.create(**ASK | {"messages": messages}, **GREEDY).content[0].text == expected
    assert client.messages.count_tokens(model="any", messages=messages).input_tokens == 37 + 3


def test_structured_output_is_parsed(client):
    class City(pydantic.BaseModel):
        size: Literal["small", "large"]

    message = client.messages.parse(**ASK | {"max_tokens": 100}, output_format=City)
    assert (message.stop_reason, type(message.parsed_output)) == ("end_turn", City)


@pytest.mark.parametrize("through", ["daemon", "app"])
def test_tokens_are_counted_even_past_the_context(tiny_daemon, tiny_app, through):
    with client_of(tiny_app if through == "app" else tiny_daemon.http) as client:
        for words in (1, 400, 2000):
            messages = [user(text(" ".join(["word"] * words)))]
            assert client.messages.count_tokens(model="any", messages=messages).input_tokens == 30 + words
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.create(**ASK | {"messages": messages})
        # The daemon will not even tokenize a prompt that is this far over its context.
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.count_tokens(model="any", messages=[user(text("word " * 20000))])


def test_counting_cancels_its_reply_unread():
    engine = ScriptedEngine(THINKS_AND_CALLS)
    with serving_client(engine) as server:
        server.client.messages.count_tokens(model="any", messages=ESSAY, tools=[WEATHER])
    (reply,) = engine.replies
    assert (reply.cancelled.is_set(), reply.totals.tokens, len(reply.request.tools)) == (True, [], 1)


def test_a_reply_that_fills_the_context_says_so(client):
    message = client.messages.create(model="any", max_tokens=4096, messages=[user(text(" word" * 478))], **GREEDY)
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_tool_loop_with_thinking(scripted, create):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = create(scripted.client, **ASK, tools=[WEATHER | CACHED], thinking=thinking)
    thought, said, first, second = message.content
    assert (thought.thinking, bool(thought.signature), said.text) == ("Ask for both.", True, "I will look.")
    assert (first.name, first.input, second.input) == ("weather", {"city": "Bern"}, {"city": 8001})
    assert message.stop_reason == "tool_use"
    asked = scripted.last_request()
    assert json.loads(asked.tools[0].parameters) == SIZE
    assert json.loads(asked.prompt.template_variables) == {"enable_thinking": True}

    results = user(
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain")]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "no such city", "is_error": True},
        text("Go on."),
    )
    messages = [*ESSAY, {"role": "assistant", "content": message.content}, results]
    create(scripted.client, **ASK | {"messages": messages})
    _, assistant, *rest = scripted.last_request().prompt.messages
    assert (assistant.text, assistant.reasoning) == ("I will look.", "Ask for both.")
    assert assistant.tool_calls == THINKS_AND_CALLS[-1].tool_calls
    assert [(each.role, each.tool_call_id, each.text) for each in rest] == [
        ("tool", "a", "Rain"),
        ("tool", "b", "Error: no such city"),
        ("user", "", "Go on."),
    ]


def test_thinking_is_off_and_unseen_unless_asked_for(scripted, create):
    assert [block.type for block in create(scripted.client, **ASK).content] == ["text", "tool_use", "tool_use"]
    assert json.loads(scripted.last_request().prompt.template_variables) == {"enable_thinking": False}


def test_each_streamed_block_starts_and_stops_before_the_next(scripted):
    body = ASK | {"stream": True, "thinking": {"type": "adaptive"}}
    sent = [json.loads(data) for data in events(request(scripted, "/v1/messages?beta=true", body))]
    expected = [("message_start", None)]
    for index, deltas in enumerate([3, 1, 1, 1]):
        expected += [(f"content_block_{kind}", index) for kind in ["start", *["delta"] * deltas, "stop"]]
    expected += [("message_delta", None), ("message_stop", None)]
    assert [(event["type"], event.get("index")) for event in sent] == expected


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", "", True)),
        ({"type": "any"}, ("required", "", False)),
        ({"type": "tool", "name": "weather"}, ("required", "weather", True)),
        ({"type": "none"}, ("none", "", False)),
    ],
)
def test_tool_choice(scripted, choice, expected):
    scripted.client.messages.create(**ASK, tools=[WEATHER], tool_choice=choice)
    asked = scripted.last_request()
    assert (asked.tool_choice, asked.only_tool, asked.one_call) == expected


def test_blocks_and_turns_of_one_role_are_joined(scripted):
    system = [text("x-anthropic-billing-header: cch=1a2b3;"), text("Be brief.") | CACHED, text("Be kind.")]
    messages = [user(text("One"), text("Two") | CACHED), {"role": "user", "content": "Three"}]
    scripted.client.messages.create(**ASK | {"messages": messages}, system=system)
    prompt = [(message.role, message.text) for message in scripted.last_request().prompt.messages]
    assert prompt == [("system", "Be brief.\nBe kind."), ("user", "One\nTwo\nThree")]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [user(IMAGE)]}, "takes no images"),
        ({"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]}, "takes no images"),
        ({"messages": [user({"type": "document"})]}, "'document'"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "role"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "files"}]}, "mcp_servers"),
        ({"output_config": {"format": {"type": "xml"}}}, "format"),
    ],
)
def test_a_refusal_names_its_cause_in_anthropics_shape(scripted, fields, named):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        response = request(scripted, path, ASK | fields)
        body = json.load(response)
        assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
        assert named in body["error"]["message"]


def test_a_full_server_and_a_failure_in_mid_stream_are_raised_by_the_client():
    engine = ScriptedEngine([], error=BusyError("the server is full; try again"))
    with serving_client(engine) as server:
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.client.messages.create(**ASK, stream=True)
        engine.steps = [([], "Half")]
        engine.error = EdgespecError("the daemon has gone; try again")
        with server.client.messages.stream(**ASK) as stream:
            assert next(stream.text_stream) == "Half"
            with pytest.raises(anthropic.APIStatusError, match="the daemon has gone"):
                stream.until_done()


def test_the_api_key_is_a_token_from_pair(tmp_path):
    credentials = Credentials(tmp_path)
    token = credentials.issue("ada")
    with serving_http(ScriptedEngine([([], "Hi")]), credentials=credentials, public_url="https://chat.test") as server:
        with client_of(server, token) as client:
            assert client.messages.create(**ASK).content[0].text == "Hi"
        with client_of(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError, match="authentication"):
            client.messages.count_tokens(model="any", messages=ESSAY)
