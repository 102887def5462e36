"""Ollama's API, through the real `ollama` package, and with the requests that apps for Ollama send."""

import json
from datetime import datetime

import jsonschema
import ollama
import pytest

from edgespec.core.errors import EdgespecError
from edgespec.core.messages import Commit
from edgespec.core.prompt import ToolCall
from edgespec.core.sampling import Sampling
from tests.app.raw_http import get, request
from tests.app.scripted_engine import ScriptedEngine, serving_http

ESSAY = [{"role": "user", "content": "Write a long essay about rivers."}]
SHORT = {"seed": 5, "temperature": 1, "num_predict": 8}
SIZE = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}},
    "required": ["size"],
    "additionalProperties": False,
}
THINKS_AND_CALLS = [
    Commit(7, (0,), "", reasoning="Ask ", cached_tokens=5),
    Commit(8, (0,), "I will look.", reasoning="for both."),
    Commit(9, (0,), ""),
    Commit(
        10,
        (0,),
        "",
        finish_reason="tool_calls",
        tool_calls=(ToolCall("a", "weather", '{"city": "Bern"}'), ToolCall("b", "weather", '{"city": 8001}')),
    ),
]


def client_of(server):
    return ollama.Client(server.address, trust_env=False)


@pytest.fixture
def client(tiny_daemon):
    with client_of(tiny_daemon.http) as client:
        yield client


@pytest.fixture(scope="module")
def scripted():
    """Yields a server whose replies think and call a tool. `last_request()` is what its engine was last given."""
    engine = ScriptedEngine(THINKS_AND_CALLS)
    with serving_http(engine) as server, client_of(server) as client:
        server.client = client
        server.last_request = lambda: engine.replies[-1].request
        yield server


def openai_text(server, messages):
    body = {"messages": messages, "seed": 5, "temperature": 1, "max_tokens": 8}
    return json.load(request(server, body=body))["choices"][0]["message"]["content"]


def test_chat_and_generate_give_the_text_of_openais_api_whole_and_streamed(client, tiny_daemon):
    expected = openai_text(tiny_daemon.http, ESSAY)
    whole = client.chat("any", ESSAY, options=SHORT)
    assert (whole.message.role, whole.message.content) == ("assistant", expected)
    assert client.generate("any", ESSAY[0]["content"], options=SHORT).response == expected
    parts = list(client.generate("any", ESSAY[0]["content"], options=SHORT, stream=True))
    assert "".join(part.response for part in parts) == expected
    *parts, last = client.chat("any", ESSAY, options=SHORT, stream=True)
    assert "".join(part.message.content for part in parts) == expected
    assert not any(part.done for part in parts)
    for end in (whole, last):
        # The template's 30 tokens, and the message's 7.
        assert (end.done, end.done_reason, end.prompt_eval_count, end.eval_count) == (True, "length", 37, 8)
        assert 0 < end.eval_duration < end.total_duration
        assert datetime.fromisoformat(end.created_at).tzinfo


def test_a_raw_prompt_and_a_prefill_are_the_chat_that_they_spell_out(client):
    raw = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = client.generate("any", raw, raw=True, options=SHORT).response
    assert client.generate("any", "Hi", system="Be brief.", options=SHORT).response == expected
    assert client.chat("any", [*chat, {"role": "assistant", "content": ""}], options=SHORT).message.content == expected
    continued = client.chat("any", [*chat, {"role": "assistant", "content": "Well,"}], options=SHORT)
    assert continued.message.content == client.generate("any", f"{raw}Well,", raw=True, options=SHORT).response


def test_a_format_is_followed(client):
    jsonschema.validate(json.loads(client.chat("any", ESSAY, format=SIZE).message.content), SIZE)
    assert client.generate("any", "Hi", format="json", options=SHORT).response.startswith("{")


def test_logprobs_spell_the_text(client):
    reply = client.generate("any", "Hi", format=SIZE, logprobs=True, top_logprobs=2)
    assert "".join(entry.token for entry in reply.logprobs).startswith(reply.response)
    assert all(entry.logprob <= 0 and len(entry.top_logprobs) <= 2 for entry in reply.logprobs)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_refused_and_not_cut(client, stream):
    with pytest.raises(ollama.ResponseError, match="context") as refusal:
        list(client.generate("any", "word " * 600, options={"num_ctx": 8192}, stream=stream))
    assert refusal.value.status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(scripted, stream):
    def weather(city: str | int):
        """The forecast"""

    reply = scripted.client.chat("any", ESSAY, tools=[weather], think=True, stream=stream)
    parts = list(reply) if stream else [reply]
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    thinking = "".join(part.message.thinking or "" for part in parts)
    text = "".join(part.message.content for part in parts)
    assert (thinking, text, parts[-1].done_reason) == ("Ask for both.", "I will look.", "stop")
    assert [call.function.arguments for call in calls] == [{"city": "Bern"}, {"city": 8001}]
    (tool,) = scripted.last_request().tools
    assert (tool.name, tool.description) == ("weather", "The forecast")
    assert json.loads(tool.parameters)["properties"]["city"]["type"] == ["integer", "string"]

    said = ollama.Message(role="assistant", content=text, thinking=thinking, tool_calls=calls[:1])
    scripted.client.chat("any", [*ESSAY, said, {"role": "tool", "tool_name": "weather", "content": "Rain"}])
    _, assistant, result = scripted.last_request().prompt.messages
    assert (assistant.text, assistant.reasoning) == (text, thinking)
    assert [(call.name, call.arguments) for call in assistant.tool_calls] == [("weather", '{"city": "Bern"}')]
    assert (result.role, result.name, result.text) == ("tool", "weather", "Rain")


@pytest.mark.parametrize(
    ("think", "variables"),
    [(None, {}), (False, {"enable_thinking": False}), ("low", {"enable_thinking": True, "reasoning_effort": "low"})],
)
def test_think_reaches_the_template(scripted, think, variables):
    scripted.client.generate("any", "Hi", think=think)
    assert json.loads(scripted.last_request().prompt.template_variables or "{}") == variables


def test_the_options_that_reins_always_sends_are_taken_and_a_stream_is_the_default(scripted):
    options = {"temperature": 0.8, "seed": 0, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "repeat_penalty": 1.1}
    options |= {"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5.0, "num_ctx": 2048, "repeat_last_n": 64}
    options |= {"tfs_z": 1.0}
    body = {"messages": [ESSAY[0] | {"images": None}], "options": options, "keep_alive": "5m"}
    response = request(scripted, "/api/chat", body)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in response] == [False, False, False, True]
    assert scripted.last_request().sampling == Sampling(0, 0.8, top_k=40, top_p=0.9, repetition_penalty=1.1)


def test_ollamas_values_for_off_and_random_are_understood(scripted):
    seeds = set()
    for limit in (-1, -2):
        options = {"seed": -1, "num_predict": limit, "top_k": -1, "repeat_last_n": 0, "repeat_penalty": 1.5}
        scripted.client.generate("any", "Hi", options=options)
        asked = scripted.last_request()
        assert (asked.max_tokens, asked.sampling.top_k, asked.sampling.repetition_penalty) == (None, 0, 1)
        seeds.add(asked.sampling.seed)
    assert len(seeds) == 2


def test_a_load_request_is_answered_with_no_reply():
    engine = ScriptedEngine([])
    with serving_http(engine) as server, client_of(server) as client:
        answers = [client.generate("any"), client.chat("any", keep_alive=-1), *client.generate("any", stream=True)]
    assert [(answer.done, answer.done_reason) for answer in answers] == [(True, "load")] * 3
    assert engine.replies == []


def test_the_model_is_described_with_every_field_that_apps_require(scripted):
    client = scripted.client
    assert [model.model for model in client.list().models] == ["scripted:latest"]
    assert [model.context_length for model in client.ps().models] == [4096]
    info = client.show("scripted:latest").modelinfo
    assert info[f"{info['general.architecture']}.context_length"] == 4096

    # Enchanted and Reins first ask for the root, and cannot decode a list that lacks any of these fields.
    assert request(scripted, "/", method="HEAD").status == get(scripted, "/").status == 200
    (model,) = json.load(get(scripted, "/api/tags"))["models"]
    types = {"name": str, "model": str, "digest": str, "size": int, "modified_at": str, "details": dict}
    assert {name: type(model[name]) for name in types} == types
    assert model["details"].keys() >= {"parent_model", "format"}
    # Open WebUI compares versions as numbers.
    assert all(part.isdigit() for part in json.load(get(scripted, "/api/version"))["version"].split("."))


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("chat", {"messages": [{"role": "user", "content": "What is this?", "images": ["AAAA"]}]}, 400, "images"),
        ("chat", {"messages": ESSAY, "options": {"mirostat": 2}}, 400, "options.mirostat"),
        ("chat", {"messages": ESSAY, "options": "hot"}, 400, "options"),
        ("chat", {"messages": ESSAY, "format": "yaml"}, 400, "format"),
        ("chat", {"messages": ESSAY, "think": "hard"}, 400, "think"),
        ("chat", {"messages": "Hi"}, 400, "messages"),
        ("chat", {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, 400, "content"),
        ("generate", {"images": ["AAAA"]}, 400, "images"),
        ("generate", {"prompt": "Hi", "suffix": "Bye"}, 400, "suffix"),
        ("generate", {"prompt": "Hi", "context": [1, 2]}, 400, "context"),
        ("generate", {"prompt": "Hi", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "Be brief."}, 400, "system"),
        ("embed", {"input": "Hi"}, 404, "no embeddings"),
        ("embeddings", {"prompt": "Hi"}, 404, "no embeddings"),
        ("pull", {"model": "llama3"}, 403, "operator"),
    ],
)
def test_a_refusal_names_its_cause_in_ollamas_shape(scripted, path, body, status, named):
    response = request(scripted, f"/api/{path}", body)
    assert response.status == status
    assert named in json.load(response)["error"]


def test_a_failure_in_mid_stream_is_raised_by_the_client():
    engine = ScriptedEngine([([], "Half")], error=EdgespecError("the daemon has gone; try again"))
    with serving_http(engine) as server, client_of(server) as client:
        parts = client.chat("any", ESSAY, stream=True)
        assert next(parts).message.content == "Half"
        with pytest.raises(ollama.ResponseError, match="the daemon has gone"):
            next(parts)
